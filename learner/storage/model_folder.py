"""Writes a Hugging Face model folder from a stream of tensors."""

import copy
import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from env_runners.weights.chunks import Chunk, chunked
from env_runners.weights.models import DTYPES
from learner.models.source import GENERATION, ModelSource
from learner.storage.checkpoints import serialise
from rewards.errors import InputError

SHARD_BYTES = 2 << 30


def refuse_occupied(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} isn't an empty folder. Choose a new one for the model.")


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Yields a folder that takes `path`'s place once it is complete."""
    path = path.resolve()
    partial, old = (path.with_name(f".{path.name}.{stage}") for stage in ("partial", "old"))
    for leftover in (partial, old):
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        if path.exists():
            path.rename(old)
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    shutil.rmtree(old, ignore_errors=True)


def _tensors(chunks: Iterable[Chunk], dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
    for chunk in chunks:
        for name, tensor in chunk.items():
            own = dtype if tensor.is_floating_point() else tensor.dtype
            yield name, tensor.to("cpu", own, copy=True)  # so that the object store can let go


def write_model(path: Path, source: ModelSource, chunks: Iterable[Chunk], precision: str) -> None:
    dtype = DTYPES[precision]
    with _replacing(path) as folder:
        files: dict[str, str] = {}
        size = 0
        for index, shard in enumerate(chunked(_tensors(chunks, dtype), SHARD_BYTES)):
            name = f"model-{index + 1:05}.safetensors"
            (folder / name).write_bytes(serialise(shard))
            files |= dict.fromkeys(shard, name)
            size += sum(tensor.nbytes for tensor in shard.values())
        if len(set(files.values())) == 1:
            (folder / name).rename(folder / "model.safetensors")
        else:
            listing = {"metadata": {"total_size": size}, "weight_map": files}
            (folder / "model.safetensors.index.json").write_text(json.dumps(listing, indent=1))
        config = copy.deepcopy(source.config)
        config.dtype = dtype
        config.save_pretrained(folder)
        _save_processor(source, folder)


def write_adapter(path: Path, source: ModelSource, chunks: Iterable[Chunk]) -> None:
    assert source.spec.lora is not None
    with _replacing(path) as folder:
        (folder / "adapter_model.safetensors").write_bytes(
            serialise(Chunk(_tensors(chunks, torch.float32)))
        )
        config = source.spec.lora | {"base_model_name_or_path": source.spec.model_id}
        (folder / "adapter_config.json").write_text(json.dumps(config, indent=1))
        _save_processor(source, folder)


def _save_processor(source: ModelSource, folder: Path) -> None:
    # Its own `save_pretrained` refuses settings that many published models have.
    source.generation_config.to_json_file(folder / GENERATION)
    chat = source.chat
    (chat.vision.processor if chat.vision else chat.tokenizer).save_pretrained(folder)
