import asyncio
import logging
import pickle
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from env_runners.records import Sampling
from env_runners.weight_sync import ipc
from env_runners.weight_sync.chunks import Chunk, chunked
from tests import tiny
from tests.engines.driving import Rig, random_prompts
from tests.folders import save_tiny_model

# One of them spans several blocks of vLLM's prefix cache, on any device.
PROMPTS = random_prompts(3, 20, 300) * 2


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"tie_word_embeddings": False}),
        ("gpt_oss", {}),
    ],
)
def test_large_updates_reach_the_engine(engine_name, architecture, overrides, tmp_path):
    rig = Rig(engine_name, save_tiny_model(tmp_path, architecture, **overrides))
    try:
        rig.send()
        for seed in range(3):
            assert rig.gap(PROMPTS) < 1e-3
            rig.scramble(seed)
    finally:
        rig.engine.close()


@pytest.mark.parametrize("keys", [{}, {"lora_rank": 4}, {"precision": "bf16"}])
def test_either_cpu_library_decodes_a_common_prefix_with_the_latest_weights(
    keys, tmp_path, cpu_library
):
    if "precision" in keys and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN has no bf16 on this CPU.")
    rig = Rig("transformers", save_tiny_model(tmp_path, attention_bias=True), **keys)
    prompts = [PROMPTS[1] + own for own in random_prompts(1, 9, 30) for _ in range(3)]
    for seed in range(2):
        rig.scramble(seed)
        assert rig.gap(prompts) < (0.1 if "precision" in keys else 1e-3)


@pytest.mark.parametrize("architecture", ["gemma2", "qwen3_5_text", "nemotron_h", "llama4_text"])
def test_the_transformers_engine_is_right_on_unusual_models(architecture, tmp_path):
    rig = Rig("transformers", save_tiny_model(tmp_path, architecture))
    rig.send()
    assert rig.gap(PROMPTS) < 1e-3
    assert rig.gap([PROMPTS[1] + prompt for prompt in PROMPTS]) < 1e-3


@pytest.mark.parametrize("left_out", ["lm_head.weight", "model.layers.1.self_attn.k_proj.weight"])
def test_a_tensor_that_does_not_arrive_is_an_error(rig, left_out):
    tensors = rig.tensors()
    del tensors[left_out]
    with pytest.raises(
        RuntimeError, match=r"no new weights for (lm_head|model.layers.1.self_attn)"
    ):
        rig.send(tensors)
    assert rig.engine.version is None


def test_a_tensor_with_no_place_is_an_error_and_the_next_update_is_whole(rig):
    tensors = list(rig.tensors().items())
    tensors.insert(3, ("model.layers.0.surplus.weight", torch.ones(2)))
    with pytest.raises((RuntimeError, ValueError), match="surplus"):
        rig.send(dict(tensors))
    rig.scramble(5)
    assert rig.gap(PROMPTS) < 1e-3


@pytest.mark.vllm
def test_a_sound_update_draws_no_warning_from_vllm(tmp_path, caplog, monkeypatch):
    rig = Rig("vllm", save_tiny_model(tmp_path, tie_word_embeddings=True), precision="bf16")
    try:
        monkeypatch.setattr(logging.getLogger("vllm"), "handlers", [caplog.handler])
        caplog.clear()
        rig.scramble(0)
        assert caplog.messages == []
    finally:
        rig.engine.close()


def test_the_newest_adapter_is_used(engine_name, model_folder):
    rig = Rig(engine_name, model_folder, lora_rank=4, lora_alpha=12)
    try:
        assert all(".lora_" in name for name in rig.tensors())
        for seed in range(3):
            rig.scramble(seed)
            assert rig.gap(PROMPTS) < 1e-3
    finally:
        rig.engine.close()


def test_each_token_knows_which_weights_sampled_it(rig):
    (prompt,), models = random_prompts(150), {}

    async def run():
        reply = asyncio.create_task(rig.engine.generate(prompt, Sampling(12), seed=1))
        for seed in range(3):
            rig.scramble(seed)
            models[rig.version] = pickle.loads(pickle.dumps(rig.model))
            for _ in range(3):
                await asyncio.sleep(0)
        return await reply

    rig.engine.pause()
    reply = asyncio.run(run())
    assert sorted(set(reply.versions)) == list(models)
    for index, version in enumerate(reply.versions):
        own = tiny.own_logprobs(models[version], prompt + reply.ids, [len(prompt) + index])
        assert reply.logprobs[index] == pytest.approx(own.item(), abs=1e-3)


def test_nothing_is_sampled_asleep_or_from_half_an_update(rig):
    async def run():
        rig.scramble(0)
        rig.engine.sleep()
        reply = asyncio.create_task(rig.engine.generate([1, 5], Sampling(2), seed=0))
        rig.engine.begin_weights()
        chunks = list(chunked(rig.tensors().items(), limit=20_000))
        for chunk in chunks:
            rig.engine.load_weights(chunk)
            await asyncio.sleep(0)
        assert len(chunks) > 5
        assert not reply.done()
        rig.engine.finish_weights(77)
        return await reply

    assert set(asyncio.run(run()).versions) == {77}


def test_chunks_are_bounded_and_survive_pickling():
    tensors = {
        "bf16": torch.randn(8, 4).bfloat16().T,
        "scalar": torch.tensor(3.0),
        "large": torch.randn(100),
        "ints": torch.arange(4),
    }
    chunks = [pickle.loads(pickle.dumps(chunk)) for chunk in chunked(tensors.items(), limit=100)]
    assert [list(chunk) for chunk in chunks] == [["bf16", "scalar"], ["large"], ["ints"]]
    assert all(type(chunk) is Chunk for chunk in chunks)
    torch.testing.assert_close({k: v for chunk in chunks for k, v in chunk.items()}, tensors)


@pytest.mark.vllm
def test_any_mix_of_tensors_comes_through_vllms_ipc_receiver_as_copies(monkeypatch):
    chunk = Chunk(
        flags=torch.tensor([True, False, True]),
        odd=torch.randn(3, 5).bfloat16().T,
        scalar=torch.tensor(3.0),
        strided=torch.arange(10)[::2],
    )
    gpu, cpu = SimpleNamespace(uuid="GPU-0"), torch.device("cpu")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu)
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda: None)
    monkeypatch.setattr(ipc, "reduce_tensor", lambda buffer: (None, (None,) * 7))
    buffer, handle = ipc.export(chunk, cpu, with_checksums=True)
    monkeypatch.setattr(torch.multiprocessing.reductions, "rebuild_cuda_tensor", lambda *_: buffer)
    received = ipc.receive(handle, mock.Mock(), cpu)
    buffer.zero_()
    assert list(received) == list(chunk)
    torch.testing.assert_close(received, chunk, rtol=0, atol=0)
    assert ipc.corrupted(received, handle) == []


def test_a_checksum_notices_any_changed_byte_and_any_swap_of_blocks(monkeypatch):
    monkeypatch.setattr(ipc, "CHECKSUM_BLOCK", 16)
    data = torch.randint(256, (40,), dtype=torch.uint8, generator=torch.manual_seed(0))
    changed = [data ^ row for row in torch.eye(40, dtype=torch.uint8)]
    changed.append(torch.cat([data[16:32], data[:16], data[32:]]))
    sums = ipc.checksums(Chunk((str(n), one.view(torch.bfloat16)) for n, one in enumerate(changed)))
    assert ipc.checksums(Chunk(same=data))["same"] not in sums.values()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["transformers", "vllm"])
@pytest.mark.parametrize("keys", [{}, {"lora_rank": 8}])
def test_on_a_gpu_sleep_frees_memory_and_waking_loses_nothing(name, keys, tmp_path):
    folder = save_tiny_model(tmp_path, vocab_size=200_000, head_dim=64)
    rig = Rig(name, folder, gpus=1, precision="bf16", **keys)
    try:
        for seed in range(2):
            rig.scramble(seed)
            assert rig.gap(PROMPTS) < 0.25
            before = torch.cuda.mem_get_info()[0]
            rig.engine.sleep()
            assert torch.cuda.mem_get_info()[0] > before + 20_000_000
    finally:
        rig.engine.close()
