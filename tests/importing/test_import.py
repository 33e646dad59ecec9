import json
import random
from dataclasses import fields
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from learner import GRPOConfig
from learner.cli.check import findings
from learner.cli.importing import trl
from learner.cli.importing.command import imported
from learner.settings import yaml_text
from learner.settings.key_hints import RENAMED
from learner.settings.validation import KEYS, Settings
from learner.storage.configs import read_config
from rewards.base.errors import InputError
from tests import learner_assignments, tiny
from tests.folders import save_tiny_model, tiny_tokenizer
from tests.runs import REWARD_FILE, cohort, lines, reward_function, weights

HERE = Path(__file__).parent
PROBLEMS = [
    {"question": f"Ann has {n} pens and buys 2. How many now?", "answer": f"{n} + 2.\n#### {n + 2}"}
    for n in range(9)
]
VERL = "algorithm.adv_estimator=grpo actor_rollout_ref.rollout.n=4 "
ON_A_CPU = {"engine": "transformers", "total_gpus": 0, "reward_workers": 1}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """GSM8K's layout, as the Hub has it and as verl prepares it."""
    monkeypatch.chdir(tmp_path)
    Path("gsm8k").mkdir()
    Path("scoring.py").write_text(REWARD_FILE)
    for name, rows in (("train", PROBLEMS[:7]), ("test", PROBLEMS[7:])):
        Path(f"gsm8k/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    prepared = [
        {
            "data_source": "openai/gsm8k",
            "prompt": [{"role": "user", "content": row["question"]}],
            "reward_model": {"style": "rule", "ground_truth": row["answer"].split()[-1]},
        }
        for row in PROBLEMS
    ]
    Path("data/gsm8k").mkdir(parents=True)
    for name, rows in (
        ("train-0", prepared[:5]),
        ("train-1", prepared[5:]),
        ("test", prepared[:2]),
    ):
        pq.write_table(pa.Table.from_pylist(rows), f"data/gsm8k/{name}.parquet")


def converted(text, name="config.yaml", *arguments):
    Path(name).write_text(text)
    output = imported(Path(name), arguments)
    comments = " ".join(line.strip("# ") for line in output.splitlines() if line.startswith("#"))
    return yaml_text.load(output), comments


def checked(text):
    Path("run.yaml").write_text(text)
    assert list(findings(read_config("run.yaml")))[-1] == "No mistakes found."
    return GRPOConfig.from_yaml("run.yaml").training(**ON_A_CPU)


def train_to_the_end(config):
    algorithm = config.build_algo()
    try:
        return [algorithm.train() for _ in range(algorithm.iterations)]
    finally:
        algorithm.stop()


def test_verls_gsm8k_script_imports_checks_and_trains(model_folder, local_ray):
    ran = cohort("import", HERE / "verl_gsm8k.sh", f"MODEL={model_folder}", "DATA_DIR=data")
    assert (ran.returncode, ran.stderr, Path("it-ran").exists()) == (0, "", False)
    assert {"eval_on_start": Settings().eval_on_start} | yaml_text.load(ran.stdout) == {
        "model_id": model_folder,
        "dataset": ["data/gsm8k/train-0.parquet", "data/gsm8k/train-1.parquet"],
        "eval_dataset": "data/gsm8k/test.parquet",
        "rewards": [{"fn": "math_answer"}],
        **{"prompts_per_iteration": 4, "num_generations": 4, "minibatch_size": 8},
        **{"max_prompt_length": 400, "max_completion_length": 8, "iterations": 4},
        **{"warmup_steps": 2, "weight_decay": 0.01, "epsilon_high": 0.28, "beta": 0.001},
        **{"sampler_correction": False, "total_gpus": 2, "checkpoint_interval": 20},
        **{"evaluation_interval": 5, "eval_on_start": True, "eval_temperature": 0},
        **{"save_total_limit": None, "lr": 1e-6},
    }
    for name in ("experiment_name", "param_offload", "micro_batch_size_per_gpu", "clip_ratio_c"):
        assert name in ran.stdout.partition("# Left out:")[2]
    train_to_the_end(checked(ran.stdout).training(output_dir="out"))
    metrics = lines("out/metrics.jsonl")
    assert [m["training_iteration"] for m in metrics if "evaluation/reward" in m] == [0, 4]
    assert read_config("out/config.yaml")["dataset"][1].endswith("train-1.parquet")


def test_trls_gsm8k_config_imports_checks_and_trains(model_folder, local_ray):
    text = imported(HERE / "trl_gsm8k.yaml", [f"model_name_or_path={model_folder}"])
    results = train_to_the_end(checked(text))
    assert ["evaluation" in result for result in results] == [False, False, True] * 2
    assert sorted(path.name for path in Path("out/checkpoints").iterdir()) == ["000003", "000006"]
    assert [r["learning_rate"] for r in results][::3] == pytest.approx([1e-5, 5e-6])


@pytest.mark.cluster  # Two trainers take seconds.
@pytest.mark.parametrize("changes", [{}, {"loss_type": "dapo", "scale_rewards": "batch"}], ids=str)
def test_an_imported_configs_first_step_is_trls(tmp_path, local_ray, changes):
    """TRL's own training loop takes the step, on what Cohort sampled."""
    import trl
    from datasets import Dataset
    from transformers import TrainerCallback

    from rewards import math_answer

    model_folder = save_tiny_model(tmp_path / "model", attention_dropout=0.0)  # TRL would use it.
    theirs = yaml_text.load((HERE / "trl_gsm8k.yaml").read_text()) | changes
    given = [f"{key}={value}" for key, value in changes.items()]
    text = imported(HERE / "trl_gsm8k.yaml", [f"model_name_or_path={model_folder}", *given])
    algorithm = checked(text).build_algo()
    try:
        algorithm._driver.update(batch := algorithm._driver.sample())
        state = weights(algorithm, "state")
    finally:
        algorithm.stop()
    groups = {
        group.task.row.columns["question"]: group for group in learner_assignments.groups_of(batch)
    }

    def replay(prompts, trainer):
        episodes = {question: iter(group.episodes) for question, group in groups.items()}
        paths = [next(episodes[prompt[0]["content"]]).paths[0] for prompt in prompts]
        return {
            "prompt_ids": [path.ids[: path.sampled[0]].tolist() for path in paths],
            "completion_ids": [path.ids[path.sampled].tolist() for path in paths],
            "logprobs": [path.logprobs.tolist() for path in paths],
        }

    class FirstStep(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            self.gradients = {name: p.grad.clone() for name, p in model.named_parameters()}
            control.should_training_stop = True

    known = {field.name for field in fields(trl.GRPOConfig)}
    quiet = {"output_dir": "trl", "use_cpu": True, "eval_strategy": "no", "log_completions": False}
    config = trl.GRPOConfig(**{key: theirs[key] for key in theirs.keys() & known} | quiet)
    rows = [{"prompt": g.prompt, "answer": g.task.row.columns["answer"]} for g in groups.values()]
    trl.GRPOTrainer(
        model_folder,
        [math_answer, reward_function()],
        config,
        Dataset.from_list(rows),
        processing_class=tiny_tokenizer(),
        rollout_func=replay,
        callbacks=[first := FirstStep()],
    ).train()
    # After one step, Adam's first moment is a tenth of the clipped gradient.
    actual = torch.cat([10 * state[f"exp_avg/{name}"].flatten() for name in first.gradients])
    expected = torch.cat([gradient.flatten() for gradient in first.gradients.values()])
    print("relative error:", error := tiny.relative_error(actual, expected))
    assert expected.norm() > 0.01
    assert error < 1e-4


def test_what_is_carried_over_from_trl_has_its_default(tmp_path):
    from trl import GRPOConfig as Theirs

    ours = GRPOConfig().update_from_dict(converted("model_name_or_path: m")[0]).settings()
    defaults = {field.name: field.default for field in fields(Theirs)}
    others = [*trl.SAMPLING, *trl.SYNONYMS, "max_grad_norm", "lr_scheduler_type", "loss_type"]
    for name in {*trl.COPIED.split(), *others} & {*defaults}:
        assert (getattr(ours, RENAMED.get(name, name)) or None) == (defaults[name] or None), name
    assert set(RENAMED.values()) <= set(KEYS)


@pytest.mark.parametrize("seed", range(30))
def test_batches_are_as_large_as_trls(seed):
    from trl import GRPOConfig as Theirs

    rng = random.Random(seed)
    accumulated, size = rng.choice([1, 2, 4]), rng.choice([2, 4])
    given = {"per_device_train_batch_size": rng.choice([4, 8, 12]), "num_generations": size}
    given |= {"gradient_accumulation_steps": accumulated, "num_iterations": rng.randint(1, 3)}
    given |= {"steps_per_generation": rng.choice([None, 2 * accumulated]), "max_steps": 120}
    theirs = Theirs(output_dir="out", use_cpu=True, bf16=False, **given)
    ours = GRPOConfig().update_from_dict(converted(yaml_text.dump(given))[0]).settings()
    assert ours.prompts_per_iteration * size == theirs.generation_batch_size
    assert ours.prompts_per_step * size == theirs.train_batch_size * accumulated
    steps = ours.num_epochs * ours.prompts_per_iteration // ours.prompts_per_step
    assert (ours.iterations * steps, ours.num_epochs) == (120, theirs.num_iterations)


@pytest.mark.parametrize(
    ("text", "expected", "comment"),
    [
        ("num_processes: 4", {"prompts_per_iteration": 4, "total_gpus": 4}, "Set model_id"),
        (
            "steps_per_generation: 1\ngradient_accumulation_steps: 4",
            {"prompts_per_iteration": 4},
            "",
        ),
        ("use_peft: true", {"lora_rank": 16, "lora_alpha": 32}, "lora_dropout: dropout is always"),
        ("use_vllm: true", {"sampler_correction_mode": "sequence_mask"}, ""),
        ("top_p: 0.9", {"top_p": 0.9, "sampler_correction": None}, ""),
        ("max_steps: 50\nwarmup_ratio: 0.1", {"iterations": 50, "warmup_steps": 5}, ""),
        ("optim: lion_8bit", {"optim": None}, "optim: Cohort has no 'lion_8bit'"),
        ("delta: 2", {}, "delta: write it as your own loss_type"),
        ("dataset_name: absent.csv", {}, "set iterations to 3 * rows / 1"),
        ('"a\\nlr: 5\\u2028beta: 5": 1', {"lr": 1e-6, "beta": None}, "a lr: 5 beta: 5"),
    ],
)
def test_trls_settings_keep_their_meaning(text, expected, comment):
    keys, comments = converted(text)
    assert {key: keys.get(key) for key in expected} == expected
    assert comment in comments


@pytest.mark.parametrize(
    ("text", "expected", "comment"),
    [
        ("", {"prompts_per_iteration": 1024, "minibatch_size": 1024, "total_gpus": 8}, "30 * rows"),
        ("actor.clip_ratio=0.3", {"epsilon": None}, "verl goes by clip_ratio_low"),
        ("actor.ulysses_sequence_parallel_size=4", {"context_parallel_size": 4}, ""),
        ("actor.ulysses_sequence_parallel_size=1", {"context_parallel_size": None}, ""),
        ("actor.kl_loss_coef=0.1 critic.optim.lr=1", {"beta": None, "lr": 1e-6}, "no critic"),
        ("actor.loss_agg_mode=seq-mean-token-mean", {"loss_type": "grpo"}, ""),
        ("actor.policy_loss.loss_mode=cispo actor.clip_ratio_high=4", {"epsilon_high": 5}, ""),
        ("algorithm.norm_adv_by_std_in_grpo=False", {"scale_rewards": "none"}, ""),
        ("algorithm.use_kl_in_reward=True", {"beta": None}, "use_kl_in_reward: the KL goes"),
        ("+data.apply_chat_template_kwargs.a=False", {"chat_template_kwargs": {"a": False}}, ""),
        (
            "custom_reward_function.path=r.py",
            {"rewards": [{"fn": "r.py:compute_score", "format": "verl"}]},
            "",
        ),
        ("\nif x; then n=1; else n=2; fi; trainer.nnodes=$n", {"total_gpus": 8}, "Check n"),
    ],
)
def test_verls_settings_keep_their_meaning(text, expected, comment):
    keys, comments = converted(VERL + text, "run.sh")
    assert {key: keys.get(key) for key in expected} == expected
    assert comment in comments


def test_a_script_saved_on_windows_and_verls_own_yaml_read_alike():
    script = (HERE / "verl_gsm8k.sh").read_text()
    Path("windows.sh").write_bytes(script.replace("\n", "\r\n").encode("utf-8-sig"))
    assert yaml_text.load(imported(Path("windows.sh"), [])) == converted(script, "run.sh")[0]
    nested = "algorithm: {adv_estimator: grpo}\nactor_rollout_ref: {rollout: {n: 4}}"
    assert converted(nested)[0] == converted(VERL, "run.sh")[0]


@pytest.mark.parametrize(
    "text",
    [
        "top_p: <1>\ntop_k: <0>\nmin_p: <0.0>",
        "top_p: <0.9>",
        "max_grad_norm: <0>",
        "use_vllm: <true>\nvllm_importance_sampling_correction: <false>",
        "use_peft: <true>\nlora_dropout: <0.0>",
        "algorithm: {adv_estimator: grpo}\n"
        "actor_rollout_ref: {rollout: {n: <4>}, actor: {clip_ratio: <0.2>}}",
        "algorithm: {adv_estimator: grpo}\ndata: {val_files: gsm8k/test.jsonl}\n"
        "actor_rollout_ref: {rollout: {n: 4, val_kwargs: {do_sample: <false>, temperature: 1}}}",
    ],
)
def test_a_value_in_quotes_means_what_it_does_without(text):
    def read(quote):
        keys, comments = converted(text.replace("<", quote).replace(">", quote))
        return GRPOConfig().update_from_dict(keys).settings(), comments

    assert read('"') == read("")


def test_nothing_that_a_file_names_is_run():
    Path("rows.py").write_text("open('it-ran', 'w')")
    text = "data.train_files=rows.py:rows data.seed=$(touch it-ran) trainer.nnodes=`touch it-ran`"
    _, comments = converted(VERL + text + " a.b=$((open('it-ran', 'w')))", "run.sh")
    assert "a.b: its value comes from running" in comments
    assert "data.seed, trainer.nnodes: its value comes from running" in comments
    assert not Path("it-ran").exists()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.sh", "echo hello", "Give a verl script"),
        ("a.sh", "actor_rollout_ref.rollout.n=4", "adv_estimator is 'gae'"),
        ("a.sh", VERL + "data.train_batch_size=many", "data.train_batch_size is 'many'"),
        ("a.sh", "a=xx\n" + "a=$a$a\n" * 60, "65,536 characters long at most"),
        ("a.yaml", "num_generations: 16", "add num_processes=N"),
        ("a.yaml", "reward_funcs: [a.b]\nreward_weights: [1, 2]", "2 weights for 1 rewards"),
    ],
)
def test_mistakes_are_named(name, text, message):
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        converted(text, name)


def test_trls_best_metric_loses_its_prefix():
    text = "model_name_or_path: m\ndataset_name: gsm8k\neval_strategy: steps\neval_steps: 5\n"
    Path("trl.yaml").write_text(text + "metric_for_best_model: eval_reward\n")
    assert "\nmetric_for_best_model: reward\n" in imported(Path("trl.yaml"), ())


SFT_YAML = """
model_name_or_path: {model}
dataset_name: chats
learning_rate: 1e-3
num_train_epochs: 2
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
warmup_steps: 0.25
save_strategy: epoch
max_length: 400
packing: true
eval_strategy: steps
bf16: false
"""


def test_an_sft_config_becomes_a_run_on_demonstrations(local_ray, model_folder):
    Path("chats").mkdir()
    rows = [{"prompt": row["question"], "completion": row["answer"]} for row in PROBLEMS]
    Path("chats/train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("theirs.yaml").write_text(SFT_YAML.format(model=model_folder))
    Path("ours.yaml").write_text(text := imported(Path("theirs.yaml"), []))
    assert "TRL's SFTTrainer" in text and "packing: a batch counts rows" in text
    assert "eval_strategy: evaluation samples" in text
    config = GRPOConfig.from_yaml("ours.yaml")
    assert config.max_prompt_length + config.max_completion_length == 400
    assert (config.checkpoint_interval, config.seed, config.precision) == (3, 42, "fp32")
    algorithm = config.training(total_gpus=0).build_algo()
    try:
        rates = [algorithm.train()["learning_rate"] for _ in range(algorithm.iterations)]
    finally:
        algorithm.stop()
    assert rates == pytest.approx([5e-4, 1e-3, 1e-3, 7.5e-4, 5e-4, 2.5e-4])
    assert "demonstration_epochs: 1.333333\n" in imported(Path("theirs.yaml"), ["max_steps=4"])


def test_a_config_that_either_trainer_could_have_goes_by_its_name():
    for name, extra, is_sft in (("sft", "", True), ("run", "", False), ("sft", "beta: 1", False)):
        Path(f"{name}.yaml").write_text(f"model_name_or_path: a/b\n{extra}")
        assert ("iterations: 0" in imported(Path(f"{name}.yaml"), [])) == is_sft
