"""Runs with demonstrations: alone, as a warm-up, and in the mix afterwards."""

import json
import math
import os
import re
import signal
import subprocess
import time

import pytest
import torch
from datasets import Dataset
from ray import tune
from safetensors.torch import load_file

from learner import GRPO
from learner.cli.check import findings
from learner.cli.export import export
from learner.driver.faults import Interrupted
from learner.plan import layout_search
from learner.plan.plan import Plan
from learner.report.before_and_after import before_and_after
from rewards.base.errors import InputError
from tests import tiny
from tests.episodes.test_demonstration_ids import reply, user
from tests.folders import save_tiny_model, tiny_tokenizer
from tests.runs import (
    KEYS,
    ROWS,
    assert_equal,
    cohort,
    command,
    lines,
    reward_function,
    rollouts,
    tiny_config,
    weights,
    write_project,
)
from tests.vision.models import noise

WORKED = [
    {"question": f"What is {n} + 3?", "completion": f"It is {n + 3}" + "!" * n} for n in range(7)
]
HELD_OUT = [{"question": f"What is {n} + 2?", "answer": str(n + 2)} for n in range(3)]
# A warm-up of four steps, the second and fourth with a short batch.
WARM = {"demonstrations": WORKED, "demonstration_batch_size": 4, "demonstration_epochs": 2}
WARM |= {"demonstration_lr": 1e-2, "max_completion_length": 16}
ALONE = {"iterations": 0, "dataset": None, "rewards": [], "lr": "auto"}
GRADIENT = {"grad_clip": None, "adam_beta1": 0.0}  # Adam's first moment is then the gradient.
MARKED = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|end|>{% endgeneration %}{% else %}{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
TURNS = [[user(f"Say {n}"), reply("abc" * n + ".")] for n in range(1, 6)]
LAYOUTS = {
    "plain": [{"prompt": f"Count to {n}:", "completion": " 123456"[: n + 1]} for n in range(1, 6)],
    "one turn": [{"prompt": TURNS[0] + turn[:1], "completion": turn[1:]} for turn in TURNS],
    "one row": [{"messages": TURNS[2]}],
    "several turns": [{"messages": sum(TURNS[:n], [])} for n in (1, 2, 3, 5)],  # noqa: RUF017
}


def gradient_of(algorithm):
    state = weights(algorithm, "state")
    return {n.removeprefix("exp_avg/"): t for n, t in state.items() if "exp_avg/" in n}


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


def trl_step(rows, model_folder, folder):
    from trl import SFTConfig, SFTTrainer

    config = SFTConfig(
        output_dir=folder,
        per_device_train_batch_size=len(rows),
        assistant_only_loss="messages" in rows[0],
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
    )
    dataset, tokenizer = Dataset.from_list(rows), tiny_tokenizer(MARKED)
    trainer = SFTTrainer(model_folder, config, train_dataset=dataset, processing_class=tokenizer)
    loss = trainer.compute_loss(trainer.model.eval(), next(iter(trainer.get_train_dataloader())))
    loss.backward()
    return loss.item(), {name: p.grad for name, p in trainer.model.named_parameters()}


FSDP = {"num_learners": 2, "parallelism": "fsdp"}


@pytest.mark.parametrize(
    ("layout", "keys"),
    [
        *((layout, {}) for layout in LAYOUTS),
        ("several turns", {"max_tokens_per_microbatch": 30, "temperature": 0.5, "top_k": 2}),
        pytest.param("one turn", FSDP, marks=pytest.mark.cluster),
        pytest.param("one row", FSDP, marks=pytest.mark.cluster),
        pytest.param("one row", {"num_learners": 2}, marks=pytest.mark.cluster),
        pytest.param("several turns", FSDP, marks=pytest.mark.cluster),
    ],
)
def test_loss_and_gradient_are_those_of_trls_sft_trainer(
    build, layout, keys, model_folder, tmp_path
):
    algorithm = build(demonstrations=LAYOUTS[layout], **ALONE, **GRADIENT, **keys)
    result, gradient = algorithm.train(), gradient_of(algorithm)
    loss, expected = trl_step(LAYOUTS[layout], model_folder, tmp_path)
    assert result["demonstrations/loss"] == pytest.approx(loss, rel=1e-5)
    assert result["loss"] == pytest.approx(loss, rel=1e-5)
    torch.testing.assert_close(gradient, expected, rtol=1e-4, atol=1e-6)


def test_in_bf16_the_gradient_is_within_rounding_of_fp32s(build):
    found = []
    for precision in ("fp32", "bf16"):
        algorithm = build(demonstrations=WORKED, precision=precision, **ALONE, **GRADIENT)
        algorithm.train()
        found.append(flat(gradient_of(algorithm)))
    assert 0 < tiny.relative_error(found[1], found[0]) < 0.05


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl"])
def test_images_in_any_turn_reach_the_loss(build, vlm_folder, family):
    def showing(seed, text):
        return user([{"type": "image", "image": noise(seed)}, {"type": "text", "text": text}])

    def loss(*seeds):
        chat = [showing(seeds[0], "This?"), reply("One."), showing(seeds[1], "And?"), reply("Two.")]
        keys = {"model_id": vlm_folder(family), "demonstrations": [{"messages": chat}]}
        return build(**keys, **ALONE).train()["demonstrations/loss"]

    assert len({loss(0, 1), loss(2, 1), loss(0, 2)}) == 3


def test_fine_tuning_alone_needs_no_engine_and_saves_what_it_learned(build, tmp_path, monkeypatch):
    monkeypatch.setattr("env_runners.runner.ENGINES", {})
    keys = WARM | {"demonstration_epochs": 10, "lr_scheduler_type": "linear"}
    algorithm = build(output_dir=tmp_path / "run", **keys, **ALONE)
    results = [algorithm.train() for _ in range(algorithm.iterations)]
    assert [result["done"] for result in results] == [False] * 19 + [True]
    assert results[-1]["demonstrations/loss"] < results[0]["demonstrations/loss"] / 3
    assert [r["learning_rate"] for r in results] == pytest.approx(
        [n / 2000 for n in range(20, 0, -1)]
    )
    tokens = sum(len(row["completion"]) + 1 for row in WORKED)
    assert sum(result["demonstrations/tokens"] for result in results) == 10 * tokens
    assert_equal(load_file(tmp_path / "run/model/model.safetensors"), weights(algorithm))
    with pytest.raises(InputError, match="nothing is left to do"):
        algorithm.train()


def test_fine_tuning_alone_gives_every_gpu_to_the_learners(model_folder):
    keys = {"num_gpus_per_learner": "auto", "num_gpus_per_env_runner": "auto", "num_learners": 4}
    settings = tiny_config(model_id=model_folder, **WARM, **ALONE, **keys).settings()
    placement = layout_search.lay_out(Plan.of(settings).workload, 4, [{"CPU": 8, "GPU": 4}], None)
    assert str(placement) == "no engine, 4 learner actors, each on 1 GPU"


@pytest.mark.parametrize(
    "keys",
    [{}, {"lora_rank": 4}, {"precision": "bf16"}, {"lora_rank": 4, "architecture": "qwen3_moe"}],
    ids=["full", "lora", "bf16", "experts"],
)
def test_the_policy_starts_from_the_warmed_reference_with_fresh_adam(build, keys, tmp_path):
    keys = dict(keys, model_id=save_tiny_model(tmp_path, keys.get("architecture", "llama")))
    keys.pop("architecture", None)
    algorithm = build(beta=0.1, **WARM, **keys)
    warm_up = [algorithm.train() for _ in range(4)]
    assert not any("reward" in result or "kl" in result for result in warm_up)
    first, state, second = algorithm.train(), weights(algorithm, "state"), algorithm.train()
    assert abs(first["kl"]) < 1e-7 and second["kl"] > 1e-6
    assert first["sampling/fresh_logp_difference/mean"] < (0.1 if "precision" in keys else 1e-4)
    assert {step.item() for name, step in state.items() if name.startswith("step/")} == {1}
    assert "demonstrations/loss" not in first and first["learning_rate"] == KEYS["lr"]


def test_demonstration_weight_adds_their_gradient_to_each_update(build):
    def gradient(**keys):
        algorithm = build(**GRADIENT, temperature=0.7, top_p=0.9, **keys)
        return algorithm.train(), flat(gradient_of(algorithm))

    (plain, of_policy), (alone, of_rows) = gradient(), gradient(demonstrations=WORKED, **ALONE)
    both, mixed = gradient(demonstrations=WORKED, demonstration_epochs=0, demonstration_weight=0.3)
    assert tiny.relative_error(mixed, of_policy + 0.3 * of_rows) < 1e-5
    assert both["demonstrations/loss"] == pytest.approx(alone["demonstrations/loss"])
    assert both["entropy"] == pytest.approx(plain["entropy"])


@pytest.mark.parametrize(
    "keys", [{}, {"lora_rank": 4}, pytest.param(FSDP, marks=pytest.mark.cluster)], ids=str
)
def test_a_run_resumes_in_the_warm_up_at_its_end_and_after_it(build, keys, tmp_path):
    keys = keys | WARM | {"beta": 0.5, "demonstration_weight": 0.2, "minibatch_size": 4}
    keys |= {"iterations": 3, "lr_scheduler_type": "cosine", "save_total_limit": None}
    unbroken = build(output_dir=tmp_path / "run", checkpoint_interval=1, **keys)
    while not unbroken.train()["done"]:
        pass
    expected, state = weights(unbroken, "state"), unbroken.get_state()
    unbroken.stop()
    resumed = build(**keys)
    for iteration in (2, 4, 5):
        resumed.restore_from_path(tmp_path / "run" / "checkpoints" / f"{iteration:06}")
        while not resumed.train()["done"]:
            pass
        assert_equal(weights(resumed, "state"), expected)
    resumed.restore_from_path(tmp_path / "run" / "checkpoints" / "000002")
    resumed.set_state(state)
    assert_equal(weights(resumed, "state"), expected)
    export(str(tmp_path / "run"), tmp_path / "exported", False, {})
    assert_equal(
        *(load_file(tmp_path / m / "model.safetensors") for m in ("exported", "run/model"))
    )


@pytest.mark.cluster
def test_kills_in_the_warm_up_at_its_end_and_after_it_change_no_weight(model_folder, tmp_path):
    (tmp_path / "worked.jsonl").write_text("".join(json.dumps(row) + "\n" for row in WORKED))
    keys = WARM | {"demonstrations": "worked.jsonl", "demonstration_epochs": 15, "beta": 0.5}
    keys |= {"iterations": 20, "checkpoint_interval": 4, "eval_dataset": "rows.jsonl"}
    config = write_project(tmp_path, model_folder, **keys)
    assert cohort("train", config, f"output_dir={tmp_path}/unbroken").returncode == 0
    for iteration in (9, 30, 37):
        with subprocess.Popen(
            command("train", config), stdout=subprocess.DEVNULL, start_new_session=True
        ) as process:
            while process.poll() is None and _last_iteration(tmp_path / "out") < iteration:
                time.sleep(0.002)
            os.killpg(process.pid, signal.SIGKILL)
        assert iteration <= _last_iteration(tmp_path / "out") < iteration + 7
    printed = cohort("train", config).stdout
    assert "Finished 50 iterations" in printed
    runs = tmp_path / "out", tmp_path / "unbroken"
    assert_equal(*(load_file(run / "model/model.safetensors") for run in runs))
    kept = [
        [(m.get("loss"), m.get("evaluation/reward")) for m in lines(r / "metrics.jsonl")]
        for r in runs
    ]
    assert kept[0] == kept[1]
    evaluated = cohort("eval", runs[0])
    assert json.loads(evaluated.stdout)["reward"] == pytest.approx(kept[0][-1][1])
    assert "no effect" not in evaluated.stderr


def _last_iteration(run):
    text = (run / "metrics.jsonl").read_text() if (run / "metrics.jsonl").exists() else ""
    return max(map(int, re.findall(r'"training_iteration": (\d+),', text)), default=0)


def test_other_demonstrations_make_another_run(build, tmp_path):
    for name, before, now in (("a", WORKED, WORKED[1:]), ("b", WORKED, None), ("c", None, WORKED)):
        (first := build(output_dir=tmp_path / name, demonstrations=before)).train()
        first.stop()
        with pytest.raises(InputError, match=r"another run, which differs in demonstrations"):
            build(output_dir=tmp_path / name, demonstrations=now)


def test_a_checkpoint_without_the_warmed_reference_is_refused_where_a_kl_needs_it(build, tmp_path):
    plain = build(demonstrations=WORKED)
    plain.train(), plain.train()
    with pytest.raises(InputError, match="the model that its warm-up ended with"):
        build(demonstrations=WORKED, beta=0.1).restore_from_path(plain.save_to_path(tmp_path))


def test_an_interrupt_stops_the_warm_up(build):
    (algorithm := build(**WARM, **ALONE)).interrupt()
    with pytest.raises(Interrupted):
        algorithm.train()


def test_the_phases_are_evaluated_and_compared_apart(build, tmp_path, engine_name):
    def progress(completions, trainer_state):
        steps = trainer_state.global_step + trainer_state.max_steps / 10
        return [steps] * len(completions)

    keys = {"eval_dataset": HELD_OUT, "iterations": 2, "rewards": [progress], "engine": engine_name}
    algorithm = build(output_dir=tmp_path, **WARM, **keys)
    while not algorithm.train()["done"]:
        pass
    stored = {line["training_iteration"]: line for line in lines(tmp_path / "metrics.jsonl")}
    scores = {
        n: line["evaluation/reward"] for n, line in stored.items() if "evaluation/reward" in line
    }
    assert scores == pytest.approx({0: 0.2, 4: 0.2, 6: 2.2})
    assert [stored[n]["reward"] for n in (5, 6)] == pytest.approx([0.2, 1.2])
    assert len(rollouts(tmp_path)) == 2 and (tmp_path / "checkpoints" / "000004").exists()
    phases = [(one["phase"], one["iterations"]) for one in before_and_after(tmp_path, 10, 4)]
    assert phases == [("warm-up", [0, 4]), ("GRPO", [4, 6])]


def test_a_runs_passing_rollouts_start_another_run(build, tmp_path):
    keys = WARM | {"demonstration_epochs": 30, "temperature": 0.2, "pass_threshold": 0}
    earlier = build(output_dir=tmp_path, iterations=2, **keys)
    while not earlier.train()["done"]:
        pass
    groups = [group for iteration in rollouts(tmp_path) for group in iteration]
    whole = {
        (group["task"], one["messages"][0]["content"]): one["length"]
        for group in groups
        for one in group["completions"]
        if not one["cut"]
    }
    later = build(demonstrations=tmp_path, demonstration_batch_size=100, **ALONE)
    assert later.train()["demonstrations/tokens"] == sum(whole.values()) > 0


@pytest.mark.cluster
def test_stale_sampling_begins_with_the_warmed_weights(build):
    keys = {"num_env_runners": 1, "num_learners": 1, "max_staleness": 2, "evaluation_interval": 3}
    algorithm = build(eval_dataset=HELD_OUT, iterations=4, **WARM, **keys)
    results = [algorithm.train() for _ in range(algorithm.iterations)]
    assert [n for n, result in enumerate(results, 1) if result.get("evaluation")] == [3, 4, 6, 8]
    assert all(r["staleness/max"] <= min(2, n) for n, r in enumerate(results[4:]))


@pytest.mark.cluster
def test_a_sweep_may_go_by_the_reward_that_a_warm_up_lacks(local_ray, model_folder, tmp_path):
    config = tiny_config(model_id=model_folder, demonstrations=WORKED, iterations=1)
    options = tune.TuneConfig(metric="reward", mode="max")
    where = tune.RunConfig(storage_path=str(tmp_path), verbose=0)
    (result,) = tune.Tuner(GRPO, param_space=config, tune_config=options, run_config=where).fit()
    assert result.metrics["training_iteration"] == 2 and not math.isnan(result.metrics["reward"])


def test_long_and_held_out_demonstrations_are_counted_and_passed_over(build, said):
    long = {"question": "Why?", "completion": "So. " * 200}
    leaked = {"messages": [{"role": "system", "content": "Hi"}, user("What is 0 + 2?"), reply("2")]}
    keys = {"system_prompt": "Hi", "eval_dataset": HELD_OUT, "eval_on_start": False}
    result = build(demonstrations=[long, leaked, *WORKED], **keys).train()
    assert result["demonstrations/tokens"] == sum(len(row["completion"]) + 1 for row in WORKED)
    assert result["demonstrations/too_long"] == 1
    printed = "\n".join(said())
    assert re.search(r"1 of 9 have over 512 tokens, and are passed over, such as demon", printed)
    assert "1 have a prompt of eval_dataset" in printed
    assert "7 of 7 have a reply of over max_completion_length (6)" in printed


@pytest.fixture
def check(model_folder):
    return lambda **keys: "\n".join(findings(KEYS | {"model_id": model_folder} | ALONE | keys))


def test_check_marks_the_trained_tokens(check):
    report = check(demonstrations=LAYOUTS["several turns"][1:2])
    turns = "user:Say 1<|end|>assistant:⟦abc.<|end|>⟧user:Say 2<|end|>assistant:⟦abcabc.<|end|>⟧"
    assert f"<s>{turns}\n" in report and report.endswith("No mistakes found.")
    assert "a warm-up of 1 steps, then 0 iterations" in report and "no engine" in report


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"demonstrations": None}, "iterations is 0, but demonstrations isn't set"),
        ({"iterations": None}, "dataset isn't set"),
        ({"demonstration_epochs": 0}, "would never be trained on"),
        ({"demonstration_lr": 0}, "demonstration_lr is 0"),
        ({"eval_dataset": ROWS}, "nothing can score eval_dataset"),
        ({"max_prompt_length": 2}, "none fits in 8 tokens"),
        (
            {"eval_dataset": WORKED, "rewards": [reward_function()]},
            "all of their prompts are in eval_dataset",
        ),
        ({"demonstrations": [*WORKED, {"question": "?", "completion": " "}]}, r"\w+ [78]: .*empty"),
    ],
)
def test_a_mistake_is_refused_before_the_model_loads(check, keys, message):
    with pytest.raises(InputError, match=message):
        check(**{"demonstrations": WORKED} | keys)
