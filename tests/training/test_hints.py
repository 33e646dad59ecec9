"""A teacher that reads a column which the student doesn't."""

import gymnasium as gym
import pytest
import torch
from transformers import AutoModelForCausalLM

from learner.cli.check import findings
from learner.worker.learner_assignment import rank_batch_of
from rewards.base.errors import InputError
from tests import tiny
from tests.agents.test_training import AGENTS as HELPERS
from tests.runs import KEYS, ROWS, reward_function, rollouts
from tests.training.test_distillation import save_teacher
from tests.vision.models import noise

HINTED = [row | {"Solution": f"SECRET {row['answer']}"} for row in ROWS]
ALONE = {"dataset": HINTED, "teacher_hint": "Solution", "rewards": [], "num_generations": 1}
AGENTS = f"""{HELPERS}
def twice_and_afresh(base_url, api_key, row):
    ask(base_url, api_key, row["question"], ask(base_url, api_key, row["question"]), "Sure?")
    ask(base_url, api_key, "Anew")
    return 1.0
"""


class AsksTwice(gym.Env):
    def __init__(self, pictured=False):
        self.pictures = [noise(0), noise(1, 32, 64)] if pictured else []

    def reset(self, seed=None, options=None):
        self.asked = False
        return [*self.pictures[:1], options["question"]], {}

    def step(self, action):
        done, self.asked = self.asked, True
        return [*self.pictures[1:], "Sure?"], 0.0, done, False, {}


@pytest.fixture
def trained(monkeypatch):
    """The samples that the learner gets."""
    samples = []

    def recording(*arguments):
        batch = rank_batch_of(*arguments)
        samples.extend(batch.minibatches[0])
        return batch

    monkeypatch.setattr("learner.worker.learner.rank_batch_of", recording)
    return samples


@pytest.mark.parametrize("kind", ["dataset", "plain", "env", "agent", "another teacher"])
def test_the_teacher_scores_the_students_tokens_after_the_hint(
    build, kind, trained, model_folder, tmp_path
):
    (tmp_path / "mine.py").write_text(AGENTS)
    teacher = save_teacher(tmp_path / "teacher") if kind == "another teacher" else None
    keys = {
        "plain": {"dataset": [{"prompt": "Go:", "solution": row["Solution"]} for row in HINTED]},
        "env": {"env": AsksTwice},
        "agent": {"agent": f"{tmp_path}/mine.py:twice_and_afresh"},
        "another teacher": {"teacher_model_id": teacher},
    }.get(kind, {})
    algorithm = build(output_dir=tmp_path / "run", temperature=0.8, **ALONE | keys)
    result, tokenizer = algorithm.train(), algorithm._plan.model.chat.tokenizer
    models = [model_folder, keys.get("teacher_model_id", model_folder)]
    student, scorer = (AutoModelForCausalLM.from_pretrained(folder) for folder in models)
    gaps = []
    for sample in trained:
        own, hinted = tokenizer.decode(sample.ids), tokenizer.decode(sample.hinted.ids)
        hint = hinted[hinted.index("SECRET") :].partition("<")[0].partition("\n")[0]
        assert own == hinted.replace(f"{hint}\n\n" if kind == "plain" else f"\n\n{hint}", "")
        assert "SECRET" not in own
        assert list(sample.hinted.ids[sample.hinted.trained]) == list(sample.ids[sample.trained])
        pairs = (student, sample), (scorer, sample.hinted)
        ours, theirs = (tiny.own_logprobs(m, s.ids.tolist(), s.trained, 0.8) for m, s in pairs)
        gaps.append((ours - theirs).clamp(-20, 20))
    assert len(trained) == (4 if kind == "agent" else 2)
    assert result["teacher_kl"] == pytest.approx(torch.cat(gaps).mean().item(), abs=1e-4)
    assert abs(result["teacher_kl"]) > 1e-3 and result["grad_norm"] > 0
    assert "SECRET" not in str(rollouts(tmp_path / "run"))


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl"])
def test_a_hint_moves_the_images_that_follow_it(build, vlm_folder, family, trained):
    keys = {"env": AsksTwice, "env_config": {"pictured": True}, "max_completion_length": 2}
    assert build(model_id=vlm_folder(family), **ALONE, **keys).train()["grad_norm"] > 0
    twice = [sample for sample in trained if len(sample.visual.starts) == 2]
    assert twice
    for sample in twice:
        (first, second), shift = sample.visual.starts, len(sample.hinted.ids) - len(sample.ids)
        assert shift > 0 and sample.hinted.visual.starts == (first, second + shift)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_row_without_a_hint_has_nothing_to_learn_from_itself(build, precision, trained):
    rows = [row | {"Solution": None} for row in ROWS[:1]] + HINTED[1:]
    algorithm = build(
        **ALONE | {"dataset": rows}, precision=precision, prompts_per_iteration=1, lr=0
    )
    results = [algorithm.train() for _ in rows]
    learned = [result["grad_norm"] > 1e-3 for result in results]
    assert learned == [sample.hinted is not None for sample in trained] and sum(learned) == 9


@pytest.mark.parametrize("keys", [{}, {"lora_rank": 4}], ids=str)
def test_a_model_teaches_itself_with_the_weights_that_it_started_with(build, model_folder, keys):
    def third(**own):
        algorithm = build(**ALONE, **keys, **own, lr=1e-2)
        return [algorithm.train() for _ in range(3)][-1]["teacher_kl"]

    assert third() == pytest.approx(third(teacher_model_id=model_folder), abs=1e-5)


def test_after_a_warm_up_the_warmed_model_teaches(build):
    rows, worked = ROWS[:1] * 3 + HINTED[1:2], [{"question": "?", "completion": "Yes."}]
    algorithm = build(
        **ALONE | {"dataset": rows},
        prompts_per_iteration=1,
        lr=0,
        demonstrations=worked,
        demonstration_lr=0.1,
    )
    gaps = [algorithm.train().get("teacher_kl") for _ in range(5)][1:]
    assert sum(abs(gap) < 1e-5 for gap in gaps) == 3


def test_a_hint_that_overflows_the_context_passes_its_row_over(build):
    rows = [HINTED[0] | {"Solution": "long " * 200}, *HINTED[1:3]]
    algorithm = build(**ALONE | {"dataset": rows}, prompts_per_iteration=3, max_prompt_length=40)
    assert algorithm.train()["prompts/too_long"] >= 1


def test_evaluation_shows_no_hint(build):
    keys = {"eval_dataset": [{"question": "Long?", "Solution": "long " * 200}]}
    keys |= {"rewards": [reward_function()], "num_generations": 2}
    hinted = build(**ALONE | keys).evaluate()
    assert hinted == build(**keys).evaluate() and hinted["prompts/too_long"] == 0


@pytest.fixture
def check(model_folder):
    return lambda **keys: "\n".join(findings(KEYS | {"model_id": model_folder} | ALONE | keys))


def test_check_shows_both_prompts(check):
    student, teachers = check().split("As the teacher sees it:")
    assert "SECRET" not in student and "?\n\nSECRET" in teachers
    assert teachers.endswith("No mistakes found.")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"teacher_hint": "soluton"}, "the columns of dataset are .*solution"),
        ({"teacher_hint": "question"}, "which the student sees too"),
        ({"dataset": [row | {"solution": " "} for row in ROWS]}, "empty in every row"),
        ({"dataset": [*HINTED, ROWS[0] | {"Solution": [1]}]}, r"\w+ 1[01]: solution is \[1\]"),
        ({"eval_dataset": ROWS}, "nothing can score eval_dataset"),
        ({"teacher_weight": 0}, "Nothing can be learned"),
    ],
)
def test_a_mistake_is_refused_before_the_model_loads(check, keys, message):
    with pytest.raises(InputError, match=message):
        check(**keys)
