"""A dataset's `tools` and `chat_template_kwargs` columns, in whole runs."""

import gymnasium as gym
import pytest

from learner.cli.check import findings
from learner.plan.plan import Plan
from learner.settings.validation import Settings
from rewards.base.errors import InputError
from tests.data.test_chat_template_columns import PRICE, WEATHER, WITH_TOOLS
from tests.folders import save_tiny_model, tiny_tokenizer
from tests.runs import KEYS, reward_function

PLAIN, TOOLED = {"question": "Go"}, {"question": "Go", "tools": [WEATHER]}


class Asks(gym.Env):
    def reset(self, *, seed=None, options=None):
        return "First", {}

    def step(self, action):
        return "Second", 0.0, False, False, {}


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    save_tiny_model(folder, template=WITH_TOOLS)
    return KEYS | {"model_id": str(folder), "rewards": [reward_function()]}


def test_check_shows_a_rows_tools(keys):
    lines = findings(keys | {"dataset": [TOOLED]})
    assert "Gives the weather." in next(line for line in lines if "as the model sees it" in line)


def test_a_rows_tools_count_towards_the_length_of_its_prompt(keys):
    rows = [*[PLAIN] * 9, TOOLED]
    plan = Plan.of(Settings.parse(keys | {"dataset": rows, "max_prompt_length": 100}))
    (source,) = plan.training.sources.values()
    tasks = source.first_epoch(None)
    assert len(tasks) == 9 and not any(task.row.template_kwargs for task in tasks)


def test_a_rare_row_whose_tools_the_template_ignores_is_refused_at_the_start(
    keys, model_folder, monkeypatch
):
    monkeypatch.setattr("learner.plan.task_parts.ROWS_TRIED_AT_START", 1)
    given = {"model_id": model_folder, "dataset": [*[PLAIN] * 50, TOOLED]}
    with pytest.raises(InputError, match=r"row 51: .*doesn't describe tools"):
        Plan.of(Settings.parse(keys | given)).training  # noqa: B018


def test_a_rows_columns_hold_in_every_turn_of_an_env(build, keys, monkeypatch):
    from env_runners.engines.transformers_engine import TransformersEngine

    prompts, generate = [], TransformersEngine.generate

    def recording(self, ids, *args, **kwargs):
        prompts.append(ids)
        return generate(self, ids, *args, **kwargs)

    monkeypatch.setattr(TransformersEngine, "generate", recording)
    row = {"tools": [PRICE], "chat_template_kwargs": {"enable_thinking": True}}
    build(model_id=keys["model_id"], env=Asks, max_turns=2, dataset=[row]).train()
    texts = tiny_tokenizer().batch_decode(prompts)
    assert any("Second" in text for text in texts)
    assert all("Gives the price." in text and text.endswith("<think>") for text in texts)
