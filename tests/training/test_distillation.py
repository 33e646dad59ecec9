"""A teacher, alone and beside rewards."""

import copy
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from learner.cli.check import findings
from learner.core.forward.policy import FAST, PLAIN, Policy
from learner.core.objective.losses import Objective
from learner.core.update import RankBatch
from learner.plan.memory_estimate import LearnerMemory
from learner.plan.plan import Plan
from rewards.base.errors import InputError
from tests import tiny
from tests.folders import END, EOS, save_tiny_model, tiny_tokenizer
from tests.runs import KEYS, ROWS, tiny_config, weights

ALONE = {"rewards": [], "num_generations": 1, "prompts_per_iteration": 10, "reward_workers": 2}
PLAIN_TEMPLATE = "{% for m in messages %}{{ m.content }}\n{% endfor %}"


def save_teacher(folder, architecture="qwen3", **overrides):
    """It is far surer of itself than the student."""
    save_tiny_model(folder, architecture, tie_word_embeddings=False, **overrides)
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.model.embed_tokens.weight.data[:, 0] = 1
    model.lm_head.weight.data[10:20, 0] = 0.7
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_teacher(tmp_path_factory.mktemp("teacher"), vocab_size=tiny.VOCABULARY + 40)


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize(("path", "max_tokens"), [(FAST, 1000), (PLAIN, 40)])
def test_the_mean_gradient_is_that_of_each_tokens_exact_reverse_kl(path, max_tokens, level):
    """The mean is over every completion that there is, each weighed by its probability."""
    words, length, prompt, temperature, weight = 5, 3, [1, 2], 0.8, 0.7
    sizes = {"vocab_size": words, "initializer_range": 0.1}
    student, teacher = tiny.tiny_model(**sizes), tiny.tiny_model("qwen3", seed=1, **sizes)
    ids = torch.tensor([[*prompt, *ending] for ending in product(range(words), repeat=length)])
    own, theirs = (
        (model(input_ids=ids).logits[:, len(prompt) - 1 : -1] / temperature).log_softmax(-1)
        for model in (student, teacher)
    )
    chances = own.detach().gather(2, ids[:, len(prompt) :, None]).sum((1, 2)).exp()
    exact = (chances * (own.exp() * (own - theirs.detach())).sum((1, 2))).sum()
    (weight * exact).backward()
    expected = tiny.gradient(student)

    pairs = zip(ids.tolist(), chances.tolist(), strict=True)
    samples = [tiny.sample(one, len(prompt), weight=chance) for one, chance in pairs]
    policy, frozen = (Policy(copy.deepcopy(model), temperature) for model in (student, teacher))
    policy.use(FAST)
    frozen.use(path)
    objective = Objective(sampler_cap=None, teacher_weight=weight, sequence_ratio=level != "token")
    recorder, options = tiny.Recorder(policy), {"max_tokens": max_tokens, "grad_clip": None}
    work = RankBatch([samples], [0.0])
    report = tiny.run_update(policy, recorder, work, objective, teacher=frozen, **options)
    assert tiny.relative_error(recorder.gradients[0], expected) < 1e-4
    assert report["loss"] == pytest.approx(weight * exact.item(), rel=1e-4)


@pytest.mark.cluster
@pytest.mark.parametrize("keys", [{"lr": 3e-3}, {"lora_rank": 8, "lr": 2e-2}], ids=["full", "lora"])
def test_a_teacher_alone_lowers_the_held_out_kl(build, teacher, keys, said):
    held_out = [{"question": f"What is {n}?"} for n in range(40)]
    algorithm = build(teacher_model_id=teacher, eval_dataset=held_out, **ALONE, **keys)
    before = algorithm.evaluate()["teacher_kl"]
    results = [algorithm.train() for _ in range(30)]
    assert results[0]["teacher_kl"] == pytest.approx(before, rel=0.3)
    assert algorithm.evaluate()["teacher_kl"] < (0.9 if "lora_rank" in keys else 0.6) * before
    assert "reward" not in results[0] and not [line for line in said() if "reward" in line]


def test_a_teacher_adds_to_the_rewards_and_changes_nothing_when_it_agrees(
    build, teacher, model_folder
):
    keys = {"temperature": 0.7, "grad_clip": None, "adam_beta1": 0.0}

    def gradient(**own):
        algorithm = build(**keys, **own)
        result, state = algorithm.train(), weights(algorithm, "state")
        moments = [t.flatten() for name, t in state.items() if name.startswith("exp_avg/")]
        return torch.cat(moments), result

    plain, _ = gradient()
    itself, result = gradient(teacher_model_id=model_folder)
    assert abs(result["teacher_kl"]) < 1e-6 and tiny.relative_error(itself, plain) < 1e-4
    alone, _ = gradient(teacher_model_id=teacher, rewards=[])
    both, _ = gradient(teacher_model_id=teacher, teacher_weight=0.25)
    assert tiny.relative_error(both, plain + 0.25 * alone) < 1e-4


def test_in_bf16_a_model_that_teaches_itself_has_nothing_to_learn(build, model_folder):
    result = build(teacher_model_id=model_folder, precision="bf16", **ALONE).train()
    assert result["teacher_kl"] == result["grad_norm"] == 0


def save_stopper(folder, token, stops):
    """It often samples `token`. Two of these differ in nothing else."""
    save_tiny_model(folder, template=PLAIN_TEMPLATE, tie_word_embeddings=False)
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.model.embed_tokens.weight.data[:, 0] = 100
    head, scale = model.lm_head.weight.data, model.config.hidden_size**-0.5
    head[[EOS, END]] = head[:, 0] = 0
    head[[EOS, END], 0] = -10 * scale
    head[token, 0] = 6 * scale
    model.generation_config.eos_token_id = stops
    model.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("stops", "keys"),
    [
        ([EOS], {}),
        ([EOS, END], {"minibatch_size": 5, "lr": 1e-9}),
        ([EOS], {"precision": "bf16", "top_p": 0.9, "share_prefixes": False}),
    ],
    ids=["its own", "both", "bf16 under top_p"],
)
def test_stopping_is_not_punished_for_the_choice_of_token(build, tmp_path, stops, keys):
    student = save_stopper(tmp_path / "student", EOS, stops)
    teacher = save_stopper(tmp_path / "teacher", END, [EOS, END])
    algorithm = build(model_id=student, teacher_model_id=teacher, eval_dataset=ROWS, **ALONE | keys)
    held_out, result = algorithm.evaluate(), algorithm.train()
    assert result["completions/clipped_ratio"] < 0.5
    assert (held_out["teacher_kl"], result["teacher_kl"]) == pytest.approx((0, 0), abs=1e-3)


def test_a_student_is_not_taught_a_stop_token_that_does_not_stop_it(build, tmp_path):
    student = save_stopper(tmp_path / "student", END, [EOS])
    teacher = save_stopper(tmp_path / "teacher", END, [EOS, END])
    assert build(model_id=student, teacher_model_id=teacher, **ALONE).train()["teacher_kl"] > 2


def test_engines_that_share_a_gpu_wake_again_after_the_teacher_has_evaluated(build, teacher):
    keys = {"teacher_model_id": teacher, "eval_dataset": ROWS[:2]}
    plain, sharing = build(**keys), build(**keys)
    sharing._workers.placement = replace(sharing._workers.placement, shared=True)
    asleep, learners = [], sharing.learner_group
    compare, engine = learners.teacher_kl, sharing.env_runner.engine
    learners.teacher_kl = lambda: asleep.append(engine._asleep) or compare()
    assert sharing.evaluate()["teacher_kl"] > 0 and asleep == [True]
    assert sharing.train()["grad_norm"] == plain.train()["grad_norm"]


def test_a_teacher_with_less_padding_punishes_the_ids_that_it_lacks(build, tmp_path):
    short = save_teacher(tmp_path, vocab_size=len(tiny_tokenizer()))
    result = build(teacher_model_id=short, **ALONE).train()
    lacking = 1 - len(tiny_tokenizer()) / tiny.VOCABULARY  # of the student's even odds
    assert 10 * lacking < result["teacher_kl"] < 20 and np.isfinite(result["grad_norm"])
    assert result["sampling/importance_sampling_ratio/non_finite"] == 0


def test_a_teacher_sees_the_images(build, vlm_folder, teacher):
    from tests.episodes.test_envs import NO_DATA, Gallery

    keys = {
        "model_id": (own := vlm_folder("qwen2_5_vl")),
        "env": Gallery,
        "max_turns": 2,
        **NO_DATA,
    }
    assert abs(build(teacher_model_id=own, **keys).train()["teacher_kl"]) < 1e-5
    with pytest.raises(InputError, match="doesn't take images as model_id does"):
        build(teacher_model_id=teacher, **keys)


@pytest.mark.cluster
def test_a_teacher_is_sharded_with_its_learners(build, teacher):
    keys = {"teacher_model_id": teacher, "eval_dataset": ROWS[:3], "max_tokens_per_microbatch": 60}
    one, two = build(**keys), build(num_learners=2, parallelism="fsdp", **keys)
    for key in ("teacher_kl", "grad_norm"):
        assert two.train()[key] == pytest.approx(one.train()[key], rel=1e-3)
    assert two.evaluate()["teacher_kl"] == pytest.approx(one.evaluate()["teacher_kl"], rel=1e-3)

    def held(learner):
        return sum(p.to_local().numel() for p in learner.own_module.teacher.parameters())

    whole = sum(p.numel() for p in one.get_module().teacher.parameters())
    assert [answer.get() for answer in two.learner_group.foreach_learner(held)] == [whole / 2] * 2


def test_the_memory_estimate_counts_the_teacher(model_folder, teacher):
    plain, taught = (
        Plan.of(tiny_config(model_id=model_folder, teacher_model_id=own).settings())
        for own in (None, teacher)
    )
    size = sum(p.numel() for p in AutoModelForCausalLM.from_pretrained(teacher).parameters())
    for shards in (1, 4):
        without, counted = (
            LearnerMemory(plan.workload, 2, True, shards) for plan in (plain, taught)
        )
        assert counted.state - without.state == 2 * size / shards


def test_a_teacher_with_other_tokens_is_refused_before_any_weights_are_read(
    model_folder, tmp_path, said
):
    def checked(teacher_tokens, student_tokens):
        for name, tokens in {"teacher": teacher_tokens, "student": student_tokens}.items():
            save_tiny_model(tmp_path / name)
            (tmp_path / name / "model.safetensors").write_text("These aren't read.")
            (tokenizer := tiny_tokenizer()).add_tokens(tokens)
            tokenizer.save_pretrained(tmp_path / name)
        keys = {"model_id": f"{tmp_path}/student", "teacher_model_id": f"{tmp_path}/teacher"}
        return "\n".join(findings(KEYS | ALONE | keys | {"dataset": ROWS}))

    with pytest.raises(InputError, match="id 261 is '<b>' there and '<a>' in model_id"):
        checked(["<b>", "<a>"], ["<a>", "<b>"])
    assert "Teacher: " in checked(["<a>", "<b>"], ["<a>"]) and not said()
    checked([], ["<think>"])
    assert said() == ["The teacher lacks 1 of the model's tokens, and will punish them: '<think>'."]
    with pytest.raises(InputError, match=r"^teacher_model_id: there is no folder"):
        Plan.of(tiny_config(model_id=model_folder, teacher_model_id="/nowhere").settings())
