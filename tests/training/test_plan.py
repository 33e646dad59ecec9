"""What is refused, or settled, before a model loads."""

import json
import shutil
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from env_runners.prompts.chat import Turn
from learner.driver.advantages import AdvantageEstimator
from learner.driver.lr_schedule import learning_rates
from learner.plan.plan import Plan
from rewards.base.errors import InputError
from tests.folders import save_tiny_model
from tests.runs import ROWS, tiny_config


@pytest.fixture
def plan(model_folder):
    return lambda **keys: Plan.of(tiny_config(**{"model_id": model_folder} | keys).settings())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_id": None}, "model_id isn't set"),
        ({"model_id": "./nowhere"}, "model_id: there is no folder .*nowhere"),
        ({"model_id": "not a/valid/id"}, "model_id: can't use"),
        ({"dataset": None}, "dataset isn't set"),
        ({"dataset": "nowhere.jsonl"}, "dataset: .*nowhere.jsonl"),
        ({"dataset": [{"prompt": "x"}], "rewards": ["math_answer"]}, "requires 'answer'"),
        ({"rewards": []}, "rewards is empty"),
        ({"rewards": ["nowhere.py:f"]}, "no file .*nowhere.py"),
        ({"max_completion_length": 512}, "context of 512"),
        ({"max_prompt_length": 510}, "context of 512"),
        ({"max_prompt_length": 3}, "no prompt fits max_prompt_length"),
        ({"chat_template": "{% broken"}, "dataset: .*chat template"),
        ({"chat_template": "nowhere.jinja"}, "chat_template must be"),
        ({"lora_rank": 2, "lora_target_modules": ["qproj"]}, "Did you mean 'q_proj'"),
        ({"lora_rank": 2, "lora_target_modules": ["lm_head"]}, "'lm_head' isn't one of"),
        ({"lora_alpha": 2}, "need lora_rank"),
        ({"loss_type": "dr_gpro"}, "Did you mean 'dr_grpo'"),
        ({"loss_type": lambda ratio, **_: ratio.sum()}, r"loss_type returned shape \[\]"),
        ({"loss_type": lambda advantages, **_: advantages}, "no gradient"),
        ({"advantage_fn": lambda rewards: rewards / 0}, "NaN or infinity"),
        ({"advantage_fn": lambda rewards: rewards.nope}, "(?s)advantage_fn failed.*nope"),
        ({"pass_reward": "low_id"}, "Did you mean 'low_ids'"),
    ],
)
def test_mistakes_are_named(plan, keys, message):
    with pytest.raises(InputError, match=message):
        AdvantageEstimator.of(plan(**keys))


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("*.safetensors", "no weights"), ("tokenizer*", "tokenizer"), ("config.json", "config.json")],
)
def test_an_incomplete_model_folder_is_named(plan, model_folder, tmp_path, pattern, message):
    shutil.copytree(model_folder, tmp_path / "m", ignore=shutil.ignore_patterns(pattern))
    with pytest.raises(InputError, match=f"model_id: can't use .*{message}"):
        plan(model_id=tmp_path / "m")


def test_a_quantised_base_is_refused_by_name(plan, tmp_path):
    save_tiny_model(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "gptq", "bits": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"quantised \(gptq\)"):
        plan(model_id=tmp_path, lora_rank=4)


@pytest.mark.parametrize("key", ["top_k", "min_p"])
def test_a_filter_that_leaves_one_token_is_refused(plan, key):
    with pytest.raises(InputError, match=f"{key} is 1, which leaves one token"):
        plan(**{key: 1})


def test_by_default_a_run_is_one_shuffled_pass(plan):
    made = plan(iterations=None, prompts_per_iteration=4)
    answers = [
        int(task.row.columns["answer"]) for task in islice(made.parts["main"].training.tasks(), 20)
    ]
    assert made.iterations == 3
    assert sorted(answers[:10]) == sorted(answers[10:]) == list(range(1, 11))
    assert answers[:10] != answers[10:]
    assert list(islice(made.parts["main"].training.tasks(7), 5)) == list(
        islice(made.parts["main"].training.tasks(), 7, 12)
    )


def test_three_layouts_give_the_same_ids(plan, tmp_path):
    chats = [[{"role": "user", "content": row["question"]}] for row in ROWS]
    parts = [{"type": "text", "text": "x", "image": None}]
    verl = [
        {
            "prompt": [{"role": "user", "content": [parts[0] | {"text": row["question"]}]}],
            "reward_model": {"ground_truth": row["answer"]},
        }
        for row in ROWS
    ]
    pq.write_table(pa.Table.from_pylist(verl), tmp_path / "verl.parquet")
    trl = [{"prompt": chat, "answer": row["answer"]} for chat, row in zip(chats, ROWS, strict=True)]
    for name, rows in {"trl.jsonl": trl, "gsm8k.jsonl": ROWS}.items():
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))

    def ids_and_answers(path):
        made = plan(dataset=path)
        rows = [task.row for task in islice(made.parts["main"].training.tasks(), 10)]
        return [
            (made.model.chat.begin(Turn(row.prompt)).ids, row.columns["answer"]) for row in rows
        ]

    first, *others = map(ids_and_answers, sorted(tmp_path.iterdir()))
    assert others == [first, first]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [1, 1, 1, 1, 1, 1]),
        ({"lr_scheduler_type": "linear", "warmup_steps": 2}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"lr_scheduler_type": "cosine"}, [1, 0.933, 0.75, 0.5, 0.25, 0.067]),
    ],
)
def test_schedules_count_optimizer_steps(plan, keys, expected):
    settings = plan(lr=1, iterations=3, num_epochs=2, **keys).settings
    rates = [rate for iteration in range(3) for rate in learning_rates(settings, iteration, 3)]
    assert rates == pytest.approx(expected, abs=1e-3)
