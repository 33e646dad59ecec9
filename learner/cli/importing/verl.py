"""Converts verl's `ppo_trainer` config, under the names of any of its releases."""

from typing import Any

from learner.cli.importing.converter import Converter
from learner.settings.keys import Count, Float, Int, Natural, NonNegative, Several
from rewards.base.errors import InputError

COPIED = """
    model.path model.trust_remote_code model.custom_chat_template data.max_prompt_length
    data.max_response_length data.seed rollout.temperature rollout.top_p actor.optim.lr
    actor.optim.weight_decay actor.entropy_coeff actor.freeze_vision_tower
    trainer.default_local_dir trainer.max_actor_ckpt_to_keep
"""
DEFAULTS = {
    **{"lr": 1e-6, "weight_decay": 0.01, "save_total_limit": None},
    **{"max_prompt_length": 512, "max_completion_length": 512},
}
# Their keys end as the policy's do, and mean something else.
OTHER_MODELS = {
    "critic": "GRPO has no critic",
    "ref": "the reference model is placed and batched with the learner",
    "hydra": "it is Hydra's own",
    "reward.reward_model reward_model.model reward_model.rollout reward_model.strategy"
    " reward_model.nnodes reward_model.n_gpus_per_node": (
        "the reward_model reward takes only the args in docs/rewards.md"
    ),
    "distillation": "a teacher takes only teacher_model_id and teacher_weight",
}
OPTIMIZERS = {"AdamW": "adamw", "adam": "adamw", "AdamW8bit": "adamw_8bit"}
AGGREGATIONS = {
    "token-mean": "dapo",
    "seq-mean-token-mean": "grpo",
    "seq-mean-token-sum-norm": "dr_grpo",
    "seq-mean-token-sum": "dr_grpo",  # but for a constant factor, which Adam doesn't see
}
LOSS_MODES: dict[str, dict[str, Any]] = {
    "vanilla": {},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence"},
    "cispo": {"loss_type": "cispo"},
    "sapo": {"loss_type": "sapo"},
}
MEGATRON_LAYERS = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc2": ["down_proj"],
}
CUSTOM_REWARD = ("custom_reward_function", "reward.custom_reward_function")
REWARD_MODEL = ("reward_model", "reward.reward_model")
OVERLONG = (
    *("custom_reward_function.overlong_buffer", "reward_model.overlong_buffer"),
    *("reward.overlong_buffer", "reward_model.reward_kwargs.overlong_buffer_cfg"),
    "reward.reward_kwargs.overlong_buffer_cfg",
)
CONTEXT_SIZES = (
    "actor.ulysses_sequence_parallel_size",
    "actor.fsdp_config.ulysses_sequence_parallel_size",
    "actor.megatron.context_parallel_size",
)
CORRECTION = ("algorithm", "algorithm.rollout_correction")


def convert(config: Converter) -> None:
    estimator, keys = config.take("algorithm.adv_estimator", "gae"), config.keys
    if estimator == "gdpo":
        keys["multi_objective_aggregation"] = "normalize_then_sum"
        config.notes.append("GDPO normalises each entry of rewards. Give each score a function.")
    elif estimator not in ("grpo", "grpo_vectorized"):
        raise InputError(
            f"algorithm.adv_estimator is {estimator!r:.60}, and Cohort's is GRPO. To convert the "
            "rest, add algorithm.adv_estimator=grpo. advantage_fn then takes another estimator."
        )
    config.copy(*COPIED.split(), **DEFAULTS)
    keys["top_k"] = max(0, config.take("rollout.top_k", -1, Int))
    keys["chat_template_kwargs"] = config.take_all("data.apply_chat_template_kwargs")
    keys["processor_kwargs"] = config.take_all("data.mm_processor_kwargs")
    keys["optim"] = config.choose("actor.optim.optimizer", "AdamW", OPTIMIZERS)
    keys["grad_clip"] = config.take("actor.grad_clip actor.optim.clip_grad", 1.0)
    keys["adam_beta1"], keys["adam_beta2"] = config.take(
        "actor.optim.betas", (0.9, 0.999), tuple[float, float]
    )
    nodes = config.take("trainer.nnodes", 1, Count)
    keys["total_gpus"] = nodes * config.take("trainer.n_gpus_per_node", 8, Count)
    if (size := max(config.take(name, 1, Count) for name in CONTEXT_SIZES)) > 1:
        keys["context_parallel_size"] = size
    config.report_to("trainer.logger", ["wandb"])
    _lora(config)
    steps = _batches(config)
    _loss(config, steps)
    _sampler_correction(config)
    _rewards(config)
    _dynamic_sampling(config)
    _data(config)
    _schedule(config, steps)
    for sections, reason in OTHER_MODELS.items():
        config.leave_out(sections, reason)


def _in(sections: tuple[str, ...], name: str) -> str:
    """A setting's names in each of the sections."""
    return " ".join(f"{section}.{name}" for section in sections)


def _lora(config: Converter) -> None:
    keys = config.keys
    names = "model.lora model.lora_rank model.lora_alpha model.target_modules"
    if adapter := config.take("model.lora_adapter_path model.lora.adapter_path"):
        keys["model_id"] = adapter
        config.notes.append("model_id is the adapter, which names its base in place of model.path.")
        config.leave_out(names, "the adapter has its own")
    elif rank := config.take("model.lora_rank", 0, Natural):
        keys |= {"lora_rank": rank, "lora_alpha": config.take("model.lora_alpha", 16)}
        config.copy("model.target_modules")
        config.leave_out("model.lora", "the settings beside model.lora_rank count")
    elif rank := config.take("model.lora.rank", 0, Natural):
        keys |= {"lora_rank": rank, "lora_alpha": config.take("model.lora.alpha", 32)}
        targets = config.take("model.lora.target_modules", [], Several[str])
        layers = [target.rpartition(".")[2] for target in targets]
        if layers and set(layers) != MEGATRON_LAYERS.keys():
            ours = (name for layer in layers for name in MEGATRON_LAYERS.get(layer, [layer]))
            keys["lora_target_modules"] = list(dict.fromkeys(ours))
        if layers != targets:
            config.notes.append("Of each pattern in lora.target_modules, only the layer is kept.")
        config.leave_out("model.lora_alpha model.target_modules", "those in model.lora count")
    else:
        config.leave_out(names, "the rank is 0, so all weights are trained")


def _batches(config: Converter) -> int:
    """Sets the batch sizes, and returns the optimizer steps in an iteration."""
    size = config.take("rollout.n", 1, Count)  # verl's batch sizes count prompts.
    prompts = config.take("data.train_batch_size", 1024, Count)
    if (per_step := config.take("actor.ppo_mini_batch_size", 256, Count)) > prompts:
        config.leave_out(
            "actor.ppo_mini_batch_size", "a step has the whole batch, which is smaller"
        )
        per_step = prompts
    passes = config.take("actor.ppo_epochs", 1, Count)
    config.keys |= {"prompts_per_iteration": prompts, "num_generations": size, "num_epochs": passes}
    if per_step < prompts:
        config.keys["minibatch_size"] = per_step * size
    return int(passes * prompts // per_step)


def _loss(config: Converter, steps: int) -> None:
    keys = config.keys
    keys["loss_type"] = aggregation = config.choose(
        "actor.loss_agg_mode", "token-mean", AGGREGATIONS
    )
    keys |= (mode := config.choose("actor.policy_loss.loss_mode", "vanilla", LOSS_MODES))
    if mode.get("loss_type", aggregation) != aggregation:
        config.leave_out("actor.loss_agg_mode", "this loss has its own divisor (docs/losses.md)")
    low, high = (
        config.take(f"actor.clip_ratio_{end}", 0.2, NonNegative) for end in ("low", "high")
    )
    if keys["loss_type"] == "cispo":
        keys["epsilon_high"] = 1 + high
        config.leave_out("actor.clip_ratio_low", "cispo has no lower clip here")
    elif keys["loss_type"] == "sapo":
        config.leave_out("actor.clip_ratio_low actor.clip_ratio_high", "sapo doesn't clip")
    else:
        keys |= {"epsilon": low, "epsilon_high": high if high != low else None}
    if config.take("actor.clip_ratio", low, Float) != low:
        config.leave_out("actor.clip_ratio", "verl goes by clip_ratio_low and clip_ratio_high")
    if config.take("actor.clip_ratio_c") or (steps > 1 and not mode):
        config.left_out["clip_ratio_c"] = "there is no second clip under a negative advantage"
    if not config.take("algorithm.norm_adv_by_std_in_grpo", True, bool):
        keys["scale_rewards"] = "none"

    if config.take("actor.use_kl_loss", False, bool):
        keys["beta"] = config.take("actor.kl_loss_coef", 0.001)
        config.notes.append(
            "The KL is k3 times the policy ratio, whose gradient is that of the KL itself. verl's "
            f"kl_loss_type was {config.take('actor.kl_loss_type', 'k3')!r:.60}, without the ratio."
        )
    else:
        config.leave_out("actor.kl_loss_coef actor.kl_loss_type", "use_kl_loss is off")
    if config.take("algorithm.use_kl_in_reward", False, bool):
        config.leave_out("algorithm.use_kl_in_reward", "the KL goes into the loss, with beta")


def _sampler_correction(config: Converter) -> None:
    level, keys = config.take(_in(CORRECTION, "rollout_is")), config.keys
    threshold = _in(CORRECTION, "rollout_is_threshold")
    if level is True:
        level = config.take("algorithm.rollout_is_level", "token")
    if level:
        mode = config.take("algorithm.rollout_is_mode", "truncate")
        keys["sampler_correction_mode"] = f"{level}_{mode}"
        keys["sampler_correction_cap"] = config.take(threshold, 2.0)
    elif (cap := config.take("actor.tis_imp_ratio_cap", -1, Float)) > 0:
        keys["sampler_correction_cap"] = cap
    else:
        keys["sampler_correction"] = False
        config.leave_out(threshold, "rollout_is is off")


def _rewards(config: Converter) -> None:
    keys = config.keys
    if config.take("distillation.enabled", False, bool):
        keys["teacher_model_id"] = config.take(
            "distillation.teacher_model.model_path "
            "distillation.teacher_models.teacher_model.model_path"
        )
        if keys["teacher_model_id"] is None:
            config.notes.append("distillation.enabled is on. Set teacher_model_id, to one model.")
        if not config.take("distillation.distillation_loss.use_task_rewards", True, bool):
            config.leave_out(" ".join(CUSTOM_REWARD + OVERLONG), "use_task_rewards is off")
            return
        keys["teacher_weight"] = config.take(
            "distillation.distillation_loss.distillation_loss_coef", 1.0
        )
    keys["rewards"] = [_main_reward(config)]
    if not config.take(_in(OVERLONG, "enable"), False, bool):
        config.leave_out(" ".join(OVERLONG), "the overlong buffer is off")
        return
    options = {"buffer": config.take(_in(OVERLONG, "len"), None, Count)}
    limit = keys["max_completion_length"]
    length = config.take(
        _in(("reward_model", "reward"), "reward_kwargs.max_resp_len"), limit, Count
    )
    options |= {"max_length": length} if length != limit else {}
    weight = config.take(_in(OVERLONG, "penalty_factor"), 1.0, Float)
    keys["rewards"].append({"fn": "soft_length_penalty", "weight": weight, "args": options})


def _main_reward(config: Converter) -> dict[str, Any]:
    has_model = config.take(_in(REWARD_MODEL, "enable"), False, bool)
    if path := config.take(_in(CUSTOM_REWARD, "path")):
        if has_model:
            config.leave_out(
                _in(REWARD_MODEL, "enable"),
                "your function scores. To add a model's score, list reward_model or judge",
            )
        name = config.take(_in(CUSTOM_REWARD, "name"), "compute_score")
        options = config.take_all(_in(CUSTOM_REWARD, "reward_kwargs"))
        return {"fn": f"{path}:{name}", "format": "verl"} | ({"args": options} if options else {})
    if has_model:
        options = {
            "model_id": config.take("reward_model.model.path reward.reward_model.model_path")
        }
        if options["model_id"] is None:
            config.notes.append("Set reward_model's model_id: the file doesn't name that model.")
        if config.take("reward_model.model.trust_remote_code", False, bool):
            options["trust_remote_code"] = True
        return {"fn": "reward_model", "args": options}
    config.notes.append(
        "verl picks a built-in reward by data_source. math_answer stands in for those of GSM8K "
        "and MATH, and also accepts an answer that has no #### or \\boxed{}."
    )
    return {"fn": "math_answer"}


def _dynamic_sampling(config: Converter) -> None:
    keys = config.keys
    if not config.take("algorithm.filter_groups.enable", False, bool):
        config.leave_out("algorithm.filter_groups.metric", "filter_groups is off")
        config.leave_out("algorithm.filter_groups.max_num_gen_batches", "filter_groups is off")
        return
    batches = config.take("algorithm.filter_groups.max_num_gen_batches", 0, Int)
    keys["dynamic_sampling_rounds"] = batches - 1 if batches > 0 else 100
    metric = config.take("algorithm.filter_groups.metric", "seq_reward", str)
    if metric not in ("seq_reward", "seq_final_reward") and keys.get("rewards"):
        name = keys["rewards"][0]["fn"].rpartition(":")[2]
        keys["dynamic_sampling_reward"] = name
        config.notes.append(f"{name}'s score stands in for filter_groups.metric, {metric:.60}.")


def _data(config: Converter) -> None:
    keys = config.keys
    columns = {
        ours: column
        for ours, name in (("prompt", "prompt"), ("images", "image"), ("data_source", "reward_fn"))
        if (column := config.take(f"data.{name}_key", ours)) != ours
    }
    for key, name in (("dataset", "data.train_files"), ("eval_dataset", "data.val_files")):
        if files := config.take(name, None, Several[str]):
            source = files if len(files) > 1 else files[0]
            keys[key] = {"source": source, "columns": dict(columns)} if columns else source
    if "dataset" not in keys and columns:
        config.leave_out(
            "data.prompt_key data.image_key data.reward_fn_key", "give it in dataset's columns"
        )
    if "eval_dataset" not in keys:
        config.leave_out(
            "trainer.val_before_train trainer.test_freq rollout.val_kwargs data.val_max_samples",
            "data.val_files isn't set",
        )
        return
    config.copy("trainer.val_before_train", "rollout.val_kwargs.n", eval_on_start=True)
    keys["evaluation_interval"] = max(0, config.take("trainer.test_freq", -1, Int))
    keys["max_eval_prompts"] = max(0, config.take("data.val_max_samples", -1, Int)) or None
    keys["eval_temperature"] = config.take("rollout.val_kwargs.temperature", 0)
    if not config.take("rollout.val_kwargs.do_sample", False, bool):
        keys["eval_temperature"] = 0
        config.leave_out("rollout.val_kwargs.temperature", "val_kwargs.do_sample is off")


def _schedule(config: Converter, steps: int) -> None:
    """Sets the run's length and schedule. A step of verl's is one iteration."""
    keys, rows = config.keys, config.rows()
    epochs = config.take("trainer.total_epochs", 30, Count)
    limit = config.take("trainer.total_training_steps", None, Count)
    if limit and (
        rows is None or limit <= epochs * config.epoch_length(rows)
    ):  # whichever ends first
        keys["iterations"] = limit
        config.leave_out("trainer.total_epochs", "total_training_steps ends the run")
    else:
        config.set_length("trainer.total_epochs", epochs, rows)
        config.leave_out("trainer.total_training_steps", "total_epochs ends the run")
    keys["checkpoint_interval"] = max(0, config.take("trainer.save_freq", -1, Int))
    keys["lr_scheduler_type"] = config.choose(
        "actor.optim.lr_scheduler_type actor.optim.warmup_style actor.optim.lr_decay_style",
        "constant",
        {name: name for name in ("constant", "linear", "cosine")},
    )
    ratio = config.take(share := "actor.optim.lr_warmup_steps_ratio", 0, NonNegative)
    if (warmup := config.take("actor.optim.lr_warmup_steps", -1, Int)) >= 0:
        config.leave_out(share, "lr_warmup_steps is set")
    else:
        warmup = int(ratio * keys.get("iterations", 0))
        if ratio and "iterations" not in keys:
            config.leave_out(share, "the run's length isn't known, so set warmup_steps")
    keys["warmup_steps"] = warmup * steps
