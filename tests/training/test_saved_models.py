"""A saved model is the policy that sampled, in every precision and for every loader."""

import asyncio
import json
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from env_runners.records import Sampling
from learner.cli.export import export
from learner.worker.weight_streaming import weights_in
from rewards.base.errors import InputError
from tests.runs import ROWS, assert_equal, weights

FORMAT_2 = Path(__file__).parents[1] / "stored/2/full/checkpoints/000002/checkpoint.json"
# In full training each step is far below bf16's, as in a real run.
WAYS = {
    "full": {"lr": 4e-5},
    "lora": {"lora_rank": 8, "lr": 2e-3},
    "four_bit": {"lora_rank": 8, "lr": 2e-3, "load_in_4bit": True},
}
BETWEEN_ENGINES = 0.02  # in bf16, where two engines differ by 0.007 on the very same weights
IN_VLLM = """
import json, sys, vllm

quick = dict(enforce_eager=True, kv_cache_memory_bytes=1 << 26, max_model_len=256)
kept = []  # One that is collected takes the others' process group with it.
for folder, options, sequences in json.load(sys.stdin):
    kept.append(llm := vllm.LLM(folder, **quick, **options))
    prompts = [{"prompt_token_ids": ids} for ids in sequences]
    outputs = llm.generate(prompts, vllm.SamplingParams(max_tokens=1, prompt_logprobs=0))
    pairs = (zip(one.prompt_token_ids[1:], one.prompt_logprobs[1:]) for one in outputs)
    print(json.dumps([[scores[token].logprob for token, scores in own] for own in pairs]))
"""


def rounding(precision, way):
    """The mean gap between two ways to compute one model. Merging in bf16 rounds weights too."""
    return 1e-5 if precision == "fp32" else 0.006 if way == "full" else 0.015


@pytest.fixture(scope="module")
def base(model_folder, tmp_path_factory):
    """In bf16, as published models are."""
    folder = shutil.copytree(model_folder, tmp_path_factory.mktemp("bf16") / "base")
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)


def sample(algorithm):
    """Sequences from the engine as it stands, the place where each reply starts, and log-probs."""
    engine = algorithm.env_runner.engine
    messages = [{"role": "user", "content": ROWS[0]["question"]}]
    prompt = engine.spec.chat.tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )

    async def run():
        return await asyncio.gather(*(engine.generate(prompt, Sampling(6), n) for n in range(64)))

    replies = asyncio.run_coroutine_threadsafe(run(), algorithm.env_runner._loop).result()
    logprobs = torch.tensor([value for reply in replies for value in reply.logprobs])
    return [prompt + reply.ids for reply in replies], len(prompt), logprobs


@torch.no_grad()
def in_transformers(folder, sequences, start):
    model = AutoModelForCausalLM.from_pretrained(folder)
    ids = pad_sequence([*map(torch.tensor, sequences)], batch_first=True)  # on the right
    logprobs = model(input_ids=ids).logits[:, start - 1 : -1].float().log_softmax(-1)
    chosen = logprobs.gather(2, ids[:, start:, None])[..., 0]
    return torch.cat([own[: len(one) - start] for own, one in zip(chosen, sequences, strict=True)])


def in_vllm(cases):
    """For each folder, options and sequences, the log-probs of all tokens but the first."""
    result = subprocess.run(
        [sys.executable, "-c", IN_VLLM], input=json.dumps(cases), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines() if line.startswith("[[")]


def trained(build, base, run, precision, way, **keys):
    keys = WAYS[way] | {"precision": precision, "iterations": 3, "output_dir": run} | keys
    algorithm = build(model_id=base, **keys)
    algorithm.save_model(run.parent / "untrained")
    for _ in range(3):
        algorithm.train()
    return algorithm


def gap(first, second):
    return (first - second).abs().mean().item()


def tensors(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_transformers_loads_the_last_samplers_policy(build, base, tmp_path, precision, way):
    keys = {"eval_dataset": [{"question": "?"}], "eval_on_start": False}
    run, keys = tmp_path / "run", keys | {"metric_for_best_model": "reward"}
    algorithm = trained(build, base, run, precision, way, **keys)
    sequences, start, sampled = sample(algorithm)
    saved, untrained = (
        gap(in_transformers(folder, sequences, start), sampled)
        for folder in (run / "model", tmp_path / "untrained")
    )
    assert saved < rounding(precision, way) < untrained

    algorithm.save_model(tmp_path / "saved")
    export(str(run), tmp_path / "exported", False, {})
    for folder in (run / "best", tmp_path / "saved", tmp_path / "exported"):
        assert_equal(tensors(folder), tensors(run / "model"))


@pytest.mark.vllm
def test_vllm_loads_the_last_samplers_policy(build, base, tmp_path, monkeypatch):
    """Unless it is told otherwise, vLLM computes in bf16 whatever the folder says."""
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    cases, expected = [], []
    for precision, way in product(["bf16", "fp32"], WAYS):
        run = tmp_path / f"{precision}-{way}" / "run"
        algorithm = trained(build, base, run, precision, way, lr=1e-3 if way == "full" else 3e-3)
        sequences, start, sampled = sample(algorithm)
        algorithm.stop()
        untrained = in_transformers(run.parent / "untrained", sequences, start)
        assert gap(untrained, sampled) > 2 * BETWEEN_ENGINES
        cases.append((str(run / "model"), {}, sequences))
        expected.append((sampled, BETWEEN_ENGINES))
        if precision == "fp32":
            cases.append((str(run / "model"), {"dtype": "float32"}, sequences))
            expected.append((sampled, rounding("fp32", way)))
    for case, scores, (sampled, limit) in zip(cases, in_vllm(cases), expected, strict=True):
        loaded = torch.tensor([value for own in scores for value in own[start - 1 :]])
        assert gap(loaded, sampled) < limit, case[:2]


@pytest.mark.parametrize(
    ("precision", "way", "lr"), [("bf16", "lora", 1e-4), ("fp32", "full", 5e-6)]
)
def test_a_change_below_bf16s_step_survives_being_saved_in_bf16(
    build, base, tmp_path, precision, way, lr
):
    keys = {"lr": lr, "save_precision": "bf16"}
    masters = weights(trained(build, base, tmp_path / "run", precision, way, **keys))
    start, saved = tensors(Path(base)), tensors(tmp_path / "run" / "model")
    learned, kept, nearest = (
        torch.cat([(own[name].float() - start[name]).flatten() for name in start])
        for own in (masters, saved, {name: t.bfloat16() for name, t in masters.items()})
    )
    assert kept @ learned / (learned @ learned) == pytest.approx(1, abs=0.1)
    assert nearest @ learned / (learned @ learned) < 0.5


def test_an_engine_that_keeps_vectors_in_fp32_gets_the_saved_ones(build, base, tmp_path):
    learners = trained(build, base, run := tmp_path / "run", "bf16", "full").learner_group
    chunks = learners.fetch(learners.stream(weights_in(torch.bfloat16, disk_names=True)))
    sent = {name: tensor for chunk in chunks for name, tensor in chunk.items()}
    torch.testing.assert_close(sent, tensors(run / "model"), rtol=0, atol=0, check_dtype=False)


def test_a_bf16_policy_saved_in_fp32_has_the_same_values(build, base, tmp_path):
    trained(build, base, run := tmp_path / "run", "bf16", "full")
    export(str(run), tmp_path / "wide", False, {"save_precision": "fp32"})
    widened = {name: tensor.float() for name, tensor in tensors(run / "model").items()}
    assert_equal(tensors(tmp_path / "wide"), widened)


def test_resuming_in_fp32_keeps_the_policy_that_bf16_scored(build, base, tmp_path, said):
    first = trained(build, base, run := tmp_path / "run", "bf16", "full")
    sequences, start, sampled = sample(first)
    first.stop()
    second = build(model_id=base, output_dir=run, precision="fp32", iterations=4)
    second.save_model(tmp_path / "resumed")
    resumed = in_transformers(tmp_path / "resumed", sequences, start)
    assert gap(resumed, sampled) < rounding("bf16", "full")
    assert any("trained in bf16, and this run computes in fp32" in line for line in said())


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_a_format_2_run_under_precision_auto_exports_its_policy(build, base, tmp_path, precision):
    trained(build, base, run := tmp_path / "run", precision, "full").stop()
    manifest = run / "checkpoints" / "000003" / "checkpoint.json"
    fields = json.loads(manifest.read_text())
    fields = {key: fields[key] for key in json.loads(FORMAT_2.read_text())}
    fields["settings"] |= {"precision": "auto", "save_precision": "fp32"}
    manifest.write_text(json.dumps(fields | {"format_version": 2}))
    export(str(run), tmp_path / "told_by_metrics", False, {})
    assert_equal(tensors(tmp_path / "told_by_metrics"), tensors(run / "model"))

    (run / "metrics.jsonl").unlink()
    with pytest.raises(InputError, match="Add precision=bf16"):
        export(str(run), tmp_path / "told", False, {})
    export(str(run), tmp_path / "told", False, {"precision": precision})
    assert_equal(tensors(tmp_path / "told"), tensors(run / "model"))
