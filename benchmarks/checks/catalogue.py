"""Every check, in the order in which they run: kernels, memory, whole runs, and then speed."""

from collections.abc import Iterator, Sequence
from typing import Any, get_args

from benchmarks.checks.records import Check
from learner.settings.keys import Keys

PRECISIONS = ("bf16", "fp32")
ATTENTIONS: dict[str, dict[str, Any]] = {
    "grouped-heads": {},
    "window": {"window": 200},
    "soft-cap": {"softcap": 2.0, "head_size": 256},  # as in Gemma 2
    "sinks": {"has_sinks": True, "window": 128, "head_size": 64},  # as in gpt-oss
}
UPDATES = ("short", "long-prompt", "long-completion", "16k")  # the names of `update.CASES`
VLLM = ("vllm",)


def layout(
    runners: int = 1, width: int = 1, learners: int = 1, shared: bool = True
) -> dict[str, Any]:
    """The scale keys of a run on GPUs. `width` is the number that each engine spans."""
    return {
        "num_env_runners": runners,
        "num_gpus_per_env_runner": width,
        "num_learners": learners,
        "num_gpus_per_learner": 1,
        "share_gpus": shared,
        "total_gpus": runners * width + (0 if shared else learners),
    }


def _run(name: str, function: str, keys: dict[str, Any], **needs: Any) -> Check:
    """A check of a whole run, by default on one shared GPU."""
    keys = layout() | keys
    needs = {"cpu_form": "slow", "packages": VLLM if keys["engine"] == "vllm" else ()} | needs
    function = f"benchmarks.checks.training:{function}"
    return Check(name, function, {"keys": keys}, keys["total_gpus"], **needs)


def _kernels() -> Iterator[Check]:
    module = "benchmarks.checks.kernels"
    for precision in PRECISIONS:
        own, bf16 = {"precision": precision}, precision == "bf16"
        for name, options in ATTENTIONS.items():
            arguments = options | own
            yield Check(f"attention-{name}-{precision}", f"{module}:attend", arguments, bf16=bf16)
        yield Check(f"compiled-layers-{precision}", f"{module}:compiled_layers", own, bf16=bf16)
    for name, has_beta in (("delta-rule", True), ("mamba2", False)):
        needs: dict[str, Any] = {"bf16": True, "gpu_packages": ("fla",)}
        yield Check(f"recurrence-{name}", f"{module}:recur", {"has_beta": has_beta}, **needs)


def _memory() -> Iterator[Check]:
    module, bitsandbytes = "benchmarks.checks.memory", ("bitsandbytes",)
    yield Check("offload-optimizer", f"{module}:offload_optimizer")
    yield Check("offload-frozen-weights", f"{module}:offload_frozen_weights")
    yield Check("adam-8bit", f"{module}:adam_in_8_bits", packages=bitsandbytes)
    yield Check("4bit-layer", f"{module}:nf4_layer", bf16=True, packages=bitsandbytes)


def _transports() -> Iterator[Check]:
    # The object store is checked with vLLM by `vllm-sleep`, and so it is without it here.
    particular: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
        "object_store": ({"engine": "transformers"}, {"cpu_form": "quick"}),
        "nccl": (layout(shared=False), {}),
    }
    for name in get_args(Keys.model_fields["weight_transport"].annotation):
        if name != "auto":  # which picks one of the others
            keys, needs = particular.get(name, ({}, {}))
            keys = {"engine": "vllm", "weight_transport": name} | keys
            yield _run(f"transport-{name}", "weight_sync", keys, **{"cpu_form": None} | needs)


def _runs() -> Iterator[Check]:
    vllm = {"engine": "vllm", "weight_transport": "object_store"}
    lora = {"lora_rank": 8, "lora_alpha": 64}  # Its update then moves as much as a full one does.
    yield from _transports()
    yield _run("vllm-sleep-full", "sleep", vllm)
    yield _run("vllm-sleep-lora", "sleep", vllm | lora, bf16=True)
    four_bit, plugin = lora | {"load_in_4bit": True}, (*VLLM, "bitsandbytes", "vllm_bnb_plugin")
    yield _run("4bit-vllm", "weight_sync", vllm | four_bit, bf16=True, packages=plugin)
    for name, parallelism in (("replicated", "ddp"), ("fsdp", "fsdp")):
        keys = layout(runners=2, learners=2) | {"parallelism": parallelism}
        yield _run(f"two-learners-{name}", "two_learners", keys | {"engine": "transformers"})
    keys = layout(runners=2, learners=2) | {"parallelism": "fsdp", "context_parallel_size": 2}
    yield _run("two-learners-context", "two_learners", keys | {"engine": "transformers"})
    wide = {"engine": "vllm"} | layout(width=2, learners=2)
    yield _run("tensor-parallel", "weight_sync", wide, cpu_form=None)


def _speeds() -> Iterator[Check]:
    module = "benchmarks.checks.speed"
    for index, name in enumerate(UPDATES):
        check = Check(f"speed-update-{name}", f"{module}:update_alone", {"case": index}, bf16=True)
        yield check._replace(cpu_form="slow") if index else check
    yield Check("speed-hybrid", f"{module}:hybrid", bf16=True, cpu_form="slow")
    yield Check("speed-loop", f"{module}:loop")


CHECKS = (*_kernels(), *_memory(), *_runs(), *_speeds())


def select(names: Sequence[str]) -> list[Check]:
    """The checks that have one of `names` in theirs. With no names, all."""
    for name in names:
        if not any(name in check.name for check in CHECKS):
            known = ", ".join(check.name for check in CHECKS)
            raise ValueError(f"no check has {name!r} in its name. They are: {known}.")
    return [check for check in CHECKS if not names or any(name in check.name for name in names)]
