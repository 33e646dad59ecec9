"""Writes a Hugging Face model folder from a stream of tensors."""

import copy
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from env_runners.weight_sync.chunks import Chunk, chunked
from learner.models.model_info import GENERATION, ModelSource
from learner.models.stochastic_rounding import Precisions, precision_name
from learner.settings.config_files import FORMAT_VERSION
from learner.storage.folder import Folder
from learner.storage.run_files import STAMP, json_line, read_stamp
from rewards.base.errors import InputError

SHARD_BYTES = 2 << 30
CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
WEIGHTS = re.compile(r"model(-\d{5})?\.safetensors(\.index\.json)?")  # as `write_model` names them


def vacant(address: str | os.PathLike[str]) -> Folder:
    """Returns the folder at an address, and refuses one that isn't empty."""
    folder = Folder.at(address)
    try:
        if folder.system.get_file_info(folder.path).is_file or folder.names():
            raise InputError(f"{address} isn't an empty folder. Choose a new one for the model.")
    except OSError as error:
        raise InputError(f"Can't write a model to {address}: {error}") from None
    return folder


@contextmanager
def _writing(folder: Folder, source: ModelSource) -> Iterator[tuple[Folder, Path]]:
    """Yields where the weights go, and a local folder for the other files."""
    if folder.system.type_name == "local":
        with _replacing(Path(folder.path)) as path:
            yield Folder.at(path), path
            _save_processor(source, path)
        return
    # An object store can't rename a folder. Without its config, which comes last, none loads.
    with tempfile.TemporaryDirectory() as name:
        yield folder, (path := Path(name))
        _save_processor(source, path)
        files = (file.relative_to(path) for file in path.rglob("*") if file.is_file())
        for file in sorted(files, key=lambda file: file.name in (CONFIG, ADAPTER_CONFIG)):
            folder.write(file.as_posix(), (path / file).read_bytes())


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Yields a folder that takes `path`'s folder once it is complete."""
    path = path.resolve()
    finish_replacing(path)
    shutil.rmtree(partial := _hidden_sibling(path, "partial"), ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        if path.exists():
            path.rename(_hidden_sibling(path, "old"))
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        finish_replacing(path)


def _hidden_sibling(path: Path, stage: str) -> Path:
    return path.with_name(f".{path.name}.{stage}")


def finish_replacing(path: Path) -> None:
    """Moves the user's own files from a replaced model to the new one, and deletes the rest.

    After a crash that came before the new one was in folder, this brings back the old one.
    """
    if not (old := _hidden_sibling(path := path.resolve(), "old")).exists():
        return
    if not path.exists():
        old.rename(path)
        return
    _move_user_files(old, path)
    shutil.rmtree(old)


def _move_user_files(old: Path, new: Path) -> None:
    for entry in old.iterdir():
        if (twin := new / entry.name).is_dir() and entry.is_dir():
            _move_user_files(entry, twin)
        elif not twin.exists() and not WEIGHTS.fullmatch(entry.name):
            entry.rename(twin)


def set_aside(path: Path) -> Path:
    """Renames a run's model after its iteration, so that another can have its name."""
    name = f"{path.name}-{read_stamp(path)['iteration']:06}"
    names = chain([name], (f"{name}-{number}" for number in count(2)))
    return path.rename(next(free for free in map(path.with_name, names) if not free.exists()))


def _host_copies(chunks: Iterable[Chunk]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields a copy of each tensor, so that Ray's object store can free the chunk."""
    return ((name, t.to("cpu", copy=True)) for chunk in chunks for name, t in chunk.items())


def _serialise(chunk: Chunk) -> bytes:
    return safetensors.torch.save({n: t.contiguous() for n, t in chunk.items()}, {"format": "pt"})


def write_model(
    folder: Folder,
    source: ModelSource,
    chunks: Iterable[Chunk],
    precisions: Precisions,
    **stamp: Any,
) -> None:
    """Writes a whole model, with `stamp` in its cohort.json."""
    stamp = {
        "format_version": FORMAT_VERSION,
        "precision": precision_name(precisions.policy),
        **stamp,
    }
    with _writing(folder, source) as (weights, others):
        files: dict[str, str] = {}
        size = 0
        for index, shard in enumerate(chunked(_host_copies(chunks), SHARD_BYTES)):
            weights.write(name := f"model-{index + 1:05}.safetensors", _serialise(shard))
            files |= dict.fromkeys(shard, name)
            size += sum(tensor.nbytes for tensor in shard.values())
        if len(set(files.values())) == 1:
            weights.system.move((weights / name).path, (weights / "model.safetensors").path)
        else:
            listing = {"metadata": {"total_size": size}, "weight_map": files}
            (others / "model.safetensors.index.json").write_text(json.dumps(listing, indent=1))
        config = copy.deepcopy(source.config)
        _set_dtype(config, precisions.saved)
        config.save_pretrained(others)
        (others / STAMP).write_bytes(json_line(stamp))


def _set_dtype(config: Any, dtype: torch.dtype) -> None:
    """Sets the dtype of a config and of those inside it, such as a vision tower's."""
    config.dtype = dtype
    for part in filter(None, (getattr(config, name, None) for name in config.sub_configs)):
        _set_dtype(part, dtype)


def write_adapter(folder: Folder, source: ModelSource, chunks: Iterable[Chunk]) -> None:
    spec = source.spec
    assert spec.lora is not None
    with _writing(folder, source) as (weights, others):
        adapter = Chunk(_host_copies(chunks))
        weights.write("adapter_model.safetensors", _serialise(adapter))
        base = {"base_model_name_or_path": spec.model_id, "revision": spec.revision}
        (others / ADAPTER_CONFIG).write_text(json.dumps(spec.lora | base, indent=1))


def _save_processor(source: ModelSource, folder: Path) -> None:
    # Its own `save_pretrained` refuses settings that many published models have.
    source.generation_config.to_json_file(folder / GENERATION)
    chat = source.chat
    (chat.vision.processor if chat.vision else chat.tokenizer).save_pretrained(folder)
