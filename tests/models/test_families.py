"""Each family of models through all of a run. docs/models.md has the same table."""

import copy
import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from peft import PeftModel
from transformers import MambaConfig

from env_runners.models import experts
from env_runners.models.families import FAMILIES
from env_runners.models.introspection import parts_beside_text
from env_runners.models.loading import ModelSpec
from learner.cli.check import findings
from learner.core.forward.policy import PLAIN, ComputePath, Policy
from learner.core.forward.startup_probe import choose_path
from rewards.base.errors import InputError
from tests import tiny
from tests.engines.driving import Rig
from tests.folders import save_tiny_model
from tests.runs import KEYS, ROWS
from tests.vision import models as vision

GAP = "sampling/sampling_logp_difference"
TRITON = "needs Triton"


class Row(NamedTuple):
    shares: bool = True
    # Why vLLM's CPU build refuses it: always, and with LoRA.
    not_on_vllm: str | None = None
    no_lora_on_vllm: str | None = None
    vllm_precision: str = "fp32"


WITH_EXPERTS = Row(no_lora_on_vllm=TRITON)
DELTA_NET = Row(vllm_precision="bf16")
DELTA_NET_WITH_EXPERTS = WITH_EXPERTS._replace(vllm_precision="bf16")
TABLE = {
    "llama": Row(),
    "qwen3": Row(),
    "mistral": Row(),
    "gemma2": Row(),
    "gemma3_text": Row(),
    "granite": Row(),
    "phi": Row(not_on_vllm="a process to itself"),
    "gpt2": Row(no_lora_on_vllm="no LoRA"),
    "qwen3_moe": WITH_EXPERTS,
    "gemma4_text": WITH_EXPERTS,
    "gpt_oss": WITH_EXPERTS,
    "llama4_text": Row(no_lora_on_vllm="a gate twice"),
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET_WITH_EXPERTS,
    "qwen3_next": DELTA_NET_WITH_EXPERTS,
    "lfm2": Row(),
    "granitemoehybrid": WITH_EXPERTS,
    "nemotron_h": Row(not_on_vllm="without a gate", no_lora_on_vllm=TRITON),
    "falcon_h1": Row(shares=False),
    # The classes of published checkpoints, which have a vision tower.
    "qwen3_5": DELTA_NET,
    "qwen3_5_moe": DELTA_NET_WITH_EXPERTS,
    "gemma4": Row(),
}


def assert_the_learner_computes_the_models_own(folder, shares):
    model, samples = ModelSpec(folder).load(torch.float32), tiny.random_samples(0, vocabulary=260)
    for part in parts_beside_text(model):  # No sample has an image.
        getattr(model.base_model, part).requires_grad_(False)
    policy = Policy(copy.deepcopy(model))
    choose_path(policy)
    assert policy.path == ComputePath(tree=shares, tiled_head=True)
    tiny.assert_matches(policy, model, samples)


def cases():
    """With LoRA, CI takes one family for each kind of layer."""
    kinds = ("llama", "gpt2", "qwen3_moe", "qwen3_5", "gemma4_text", "falcon_h1")
    for name in TABLE:
        yield pytest.param(name, False, id=f"{name}-full")
        marks = () if name in kinds else pytest.mark.thorough
        yield pytest.param(name, True, id=f"{name}-lora", marks=marks)


@pytest.mark.cluster  # A whole run for each family takes seconds.
@pytest.mark.parametrize(("name", "lora"), [*cases()])
def test_a_family_trains_agrees_with_its_sampler_and_exports(
    build, said, vlm_folder, tmp_path, engine_name, name, lora
):
    row, run, is_vllm = TABLE[name], tmp_path / "run", engine_name == "vllm"
    folder = vlm_folder(name) if name in vision.MAKERS else save_tiny_model(tmp_path / "m", name)
    if not is_vllm and not lora:
        assert_the_learner_computes_the_models_own(folder, row.shares)
    precision = row.vllm_precision if is_vllm else "fp32"
    keys = {"model_id": folder, "engine": engine_name, "precision": precision, "output_dir": run}
    keys |= {"iterations": 3, "lr": 0.02} | ({"lora_rank": 4, "lora_alpha": 16} if lora else {})
    if is_vllm and (refusal := (lora and row.no_lora_on_vllm) or row.not_on_vllm):
        with pytest.raises(InputError, match=f"{refusal}.*engine: transformers"):
            build(**keys)
        return
    algorithm = build(**keys)
    results = [algorithm.train() for _ in range(3)]
    metric, limit = (f"{GAP}/max", 2e-3) if precision == "fp32" else (f"{GAP}/mean", 0.05)
    assert max(result[metric] for result in results) < limit

    policy = algorithm.learner_group._learner.own_module.policy
    assert policy.path.tree == row.shares
    if experts.blocks(policy.model):
        assert ("sampling/routing_difference" in results[-1]) != is_vllm
        assert any("Routing isn't replayed" in line for line in said()) == is_vllm
    policy.use(PLAIN)
    ids, trained = list(range(5, 45)), list(range(1, 40))
    untrained = ModelSpec(folder).load(torch.float32)
    before = tiny.own_logprobs(untrained, ids, trained)
    exported = tiny.own_logprobs(ModelSpec(str(run / "model")).load(torch.float32), ids, trained)
    assert (exported - before).abs().mean() > 0.1  # The update was large.
    if lora:  # peft's own layers are the twin of ours.
        adapted = PeftModel.from_pretrained(untrained, run / "adapter")
        own = tiny.own_logprobs(adapted, ids, trained)
        assert (own - exported).abs().mean() < limit
    if precision == "fp32":
        own = tiny.own_logprobs(policy.model, ids, trained)
        torch.testing.assert_close(exported, own, rtol=0, atol=1e-3)


@pytest.mark.vllm
def test_experts_that_vllm_takes_and_then_loses_are_an_error(tmp_path, monkeypatch):
    monkeypatch.delitem(FAMILIES, "gpt_oss")
    rig = Rig("vllm", save_tiny_model(tmp_path, "gpt_oss"))
    try:
        with pytest.raises(
            RuntimeError, match=r"no new weights for model\.layers\.0\.mlp\.experts"
        ):
            rig.send()
    finally:
        rig.engine.close()


@pytest.mark.parametrize(
    ("name", "keys", "path"),
    [
        ("qwen3_5_text", {}, "Path: shared prefixes.*flash-linear-attention"),
        ("gpt_oss", {"lora_rank": 4}, "Path: shared prefixes.*routing is replayed"),
        ("falcon_h1", {}, "Path: padded batches, since it has hybrid layers"),
        ("llama", {"share_prefixes": False}, "Path: padded batches, since share_prefixes is false"),
    ],
)
def test_check_says_which_path_a_model_takes(tmp_path, name, keys, path):
    own = {"model_id": save_tiny_model(tmp_path, name), "dataset": ROWS, "rewards": ["math_answer"]}
    assert re.search(path, "\n".join(findings(KEYS | own | keys)))


def test_a_model_without_attention_is_refused(build, tmp_path):
    MambaConfig().save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"model_id: .*no attention layers"):
        build(model_id=tmp_path)


def test_the_docs_list_each_family_with_its_path():
    page = Path(__file__).parents[2].joinpath("docs/models.md").read_text()
    rows = [line.split("|") for line in page.splitlines() if re.match(r"\|[^|]*\| `", line)]
    listed = {name: row[3].strip() for row in rows for name in re.findall(r"`(\w+)`", row[2])}
    for name, row in TABLE.items():
        assert listed[name].startswith("Tree" if row.shares else "Padded")
