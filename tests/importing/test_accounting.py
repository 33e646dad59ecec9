"""Each setting is carried over or named, and what Cohort has is never said to be missing."""

import json
import random
import re
from pathlib import Path

import pytest

from learner.data.rows import load_rows
from learner.settings import yaml_text
from rewards import regex_match
from rewards.base.errors import InputError
from tests.importing.test_import import VERL, converted

ROW = {"problem": "1 + 1?", "solution": "2", "answer": "two"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text((json.dumps(ROW) + "\n") * 64)


def verl(text):
    return converted(VERL + text.replace("@", "actor_rollout_ref."), "run.sh")


@pytest.mark.parametrize(
    "section",
    [
        "+reward_model.reward_kwargs.overlong_buffer_cfg",
        "+reward.reward_kwargs.overlong_buffer_cfg",
        "reward_model.overlong_buffer",
    ],
)
def test_an_overlong_buffer_is_a_soft_length_penalty(section):
    text = " ".join(f"{section}.{one}" for one in ("enable=True", "len=64", "penalty_factor=0.5"))
    penalty = {"fn": "soft_length_penalty", "weight": 0.5, "args": {"buffer": 64}}
    assert verl(text)[0]["rewards"] == [{"fn": "math_answer"}, penalty]
    limited = verl(f"{text} +reward_model.reward_kwargs.max_resp_len=256")[0]
    assert limited["rewards"][1]["args"] == {"buffer": 64, "max_length": 256}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("@model.lora.rank=16", {"lora_rank": 16, "lora_alpha": 32, "lr": 1e-6}),
        (
            "@model.lora.rank=8 @model.lora.alpha=4 @model.lora.target_modules=[linear_qkv]",
            {"lora_alpha": 4, "lora_target_modules": ["q_proj", "k_proj", "v_proj"]},
        ),
        ("@model.lora_rank=8 @actor.optim.lr=1e-6", {"lora_alpha": 16, "lr": 1e-6}),
        (
            "reward.reward_model.enable=True reward.reward_model.model_path=rm @model.path=m",
            {"model_id": "m", "rewards": [{"fn": "reward_model", "args": {"model_id": "rm"}}]},
        ),
        (
            "reward_model.enable=True reward_model.model.path=rm",
            {"model_id": None, "rewards": [{"fn": "reward_model", "args": {"model_id": "rm"}}]},
        ),
        (
            "distillation.enabled=True distillation.teacher_models.teacher_model.model_path=t "
            "distillation.distillation_loss.use_task_rewards=False "
            "distillation.distillation_loss.clip_ratio_high=0.5",
            {"teacher_model_id": "t", "rewards": None, "epsilon_high": None},
        ),
        (
            "algorithm.filter_groups.enable=True algorithm.filter_groups.metric=acc",
            {"dynamic_sampling_reward": "math_answer"},
        ),
        ("data.val_files=rows.jsonl data.val_max_samples=5", {"max_eval_prompts": 5}),
        ("+data.mm_processor_kwargs.max_pixels=9", {"processor_kwargs": {"max_pixels": 9}}),
        ("@actor.optim.optimizer=AdamW8bit", {"optim": "adamw_8bit"}),
        ("@actor.optim.lr_decay_style=cosine", {"lr_scheduler_type": "cosine"}),
        ("@actor.tis_imp_ratio_cap=5", {"sampler_correction": None, "sampler_correction_cap": 5}),
        ("algorithm.adv_estimator=gdpo", {"multi_objective_aggregation": "normalize_then_sum"}),
    ],
)
def test_what_cohort_has_is_carried_over_from_verl(text, expected):
    keys, _ = verl(text)
    assert {key: keys.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("use_peft: true", {"lr": 1e-6}),
        ("scale_rewards: false", {"scale_rewards": "none"}),
        ("use_peft: true\nuse_rslora: true", {"lora_alpha": 128}),
        ("generation_kwargs: {top_k: 5, stop: [x]}\ntop_k: 9", {"top_k": 5, "stop": ["x"]}),
        ("model_init_kwargs: {revision: v2}", {"model_revision": "v2"}),
        (
            "reward_funcs: [trl.rewards.think_format_reward, soft_overlong_punishment]\n"
            "max_completion_len: 90\nsoft_punish_cache: 9",
            {
                "rewards": [
                    {"fn": "think_format"},
                    {"fn": "soft_length_penalty", "args": {"max_length": 90, "buffer": 9}},
                ]
            },
        ),
    ],
)
def test_what_cohort_has_is_carried_over_from_trl(text, expected):
    keys, _ = converted(text)
    assert {key: keys.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("row", "setting"),
    [
        (ROW, "dataset_prompt_column: problem"),
        (ROW | {"prompt": "old", "question": "older"}, "dataset_prompt_column: problem"),
        (ROW | {"question": "older"}, "dataset_prompt_column: problem"),
        ({"prompt": "1 + 1?", "solution": "2"}, "dataset_prompt_column: prompt"),
        ({"prompt": "1 + 1?", "solution": "2"}, "system_prompt: Think."),
    ],
)
def test_open_r1s_prompt_column_gives_chats_and_its_rewards_are_built_in(row, setting):
    Path("rows.jsonl").write_text(json.dumps(row))
    keys, comments = converted(
        f"dataset_name: rows.jsonl\n{setting}\nreward_funcs: [accuracy, format, tag_count]"
    )
    first = load_rows(keys["dataset"])[0]
    assert first.prompt == [{"role": "user", "content": "1 + 1?"}]
    assert first.columns["answer"] == first.columns["solution"] == "2"
    accuracy, form, _ = keys["rewards"]
    right = "<think>\nSo.\n</think>\n<answer>\n2\n</answer>"
    assert (accuracy["fn"], form["fn"]) == ("math_answer", "regex_match")
    assert regex_match([right, f"Well, {right}", "2"], **form["args"]) == [1, 0, 0]
    assert "Put the reward tag_count in my_rewards.py" in comments


@pytest.mark.parametrize(
    ("name", "ours"),
    [
        ("@rollout.multi_turn.enable", "tools"),
        ("@rollout.agent.default_agent_loop", "agent"),
        ("@rollout.engine_kwargs.vllm.kv_cache_dtype", "engine_args"),
        ("@rollout.enforce_eager", "engine_args"),
        ("@rollout.stop", "stop"),
        ("@rollout.checkpoint_engine.backend", "weight_transport"),
        ("@actor.fsdp_config.model_dtype", "precision"),
        ("async_training.staleness_threshold", "max_staleness"),
        ("algorithm.rollout_correction.rollout_rs", "sampler_correction_mode"),
        ("trainer.default_hdfs_dir", "checkpoint_dir"),
        ("trainer.val_only", "cohort eval"),
        ("a.fork.has.this", "docs/config.md"),
    ],
)
def test_a_setting_that_isnt_carried_points_to_what_cohort_has(name, ours):
    _, comments = verl(f"{name}=1")
    assert re.search(rf"{name.lstrip('@')}: [^:]*{ours}", comments)


# Each setting's values. Any may be absent too.
VERLS = """
    data.train_files: [rows.jsonl]
    data.val_files: [rows.jsonl]
    data.train_batch_size: [8, 16]
    data.prompt_key: [problem, solution]
    data.val_max_samples: [3, 4]
    trainer.total_epochs: [1, 2]
    trainer.total_training_steps: [3, 300, 400]
    trainer.test_freq: [2, 3]
    trainer.val_before_train: [true, false]
    algorithm.filter_groups.enable: [true, false]
    algorithm.filter_groups.max_num_gen_batches: [3, 4]
    algorithm.rollout_correction.rollout_is: [token, sequence]
    algorithm.rollout_correction.rollout_is_threshold: [4, 5]
    reward_model.overlong_buffer.enable: [true]
    reward_model.overlong_buffer.penalty_factor: [0.5, 2]
    custom_reward_function.path: [a.py, b.py]
    custom_reward_function.name: [f, g]
    model.lora_rank: [8, 16]
    model.lora_alpha: [3, 4]
    model.lora.rank: [4, 32]
    model.lora.alpha: [5, 6]
    actor.ppo_mini_batch_size: [4, 32, 64]
    actor.use_kl_loss: [true, false]
    actor.kl_loss_coef: [0.1, 0.2]
    actor.loss_agg_mode: [token-mean, seq-mean-token-mean]
    actor.policy_loss.loss_mode: [gspo, cispo, sapo, gpg]
    actor.clip_ratio_low: [0.1, 0.3]
    actor.clip_ratio_high: [0.4, 0.5]
    actor.grad_clip: [2, 3]
    actor.optim.clip_grad: [4, 5]
    actor.optim.lr_warmup_steps: [1, 2]
    actor.optim.lr_warmup_steps_ratio: [0.4, 0.9]
    rollout.val_kwargs.do_sample: [true]
    rollout.val_kwargs.temperature: [0.5, 0.6]
"""
TRLS = """
    dataset_name: [rows.jsonl]
    dataset_train_split: [train]
    dataset_prompt_column: [problem, solution]
    max_steps: [40, 80]
    num_train_epochs: [1, 2]
    lr_scheduler_type: [constant, cosine, cosine_with_min_lr, polynomial]
    warmup_steps: [3, 4]
    warmup_ratio: [0.2, 0.6]
    save_strategy: [steps, epoch, best, "no"]
    save_steps: [8, 16]
    eval_strategy: [steps, epoch, "no"]
    eval_steps: [8, 16]
    logging_steps: [4, 12]
    steps_per_generation: [2, 4]
    generation_batch_size: [16, 32]
    max_completion_length: [null, 512, 64]
    bf16: [true, false]
    fp16: [true]
    use_peft: [true, false]
    lora_r: [4, 8]
    use_vllm: [true]
    vllm_importance_sampling_correction: [true, false]
    vllm_importance_sampling_cap: [4, 5]
    vllm_importance_sampling_clip_max: [6, 7]
"""


@pytest.mark.parametrize(
    ("settings", "base"),
    [(VERLS, {"algorithm.adv_estimator": "grpo", "rollout.n": 4}), (TRLS, {"seed": 1})],
    ids=["verl", "trl"],
)
def test_a_setting_either_changes_the_result_or_is_named(settings, base):
    settings, rng = yaml_text.load(settings), random.Random(0)

    def result(values):
        try:
            return converted(json.dumps(base | values))
        except InputError as error:
            return str(error), ""

    for _ in range(8):
        given = {key: rng.choice(values) for key, values in settings.items() if rng.random() < 0.6}
        keys, comments = result(given)
        assert comments or "minibatch_size" in keys, keys
        for key, value in given.items() if comments else ():
            for other in (other for other in settings[key] if other != value):
                changed, said = result(given | {key: other})
                assert changed != keys or key in comments + said, (key, other, given)
