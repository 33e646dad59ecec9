"""Which model a run began with: a Hub repository's commit, or a sample of a folder's weights."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from transformers.utils import cached_file

from rewards.base.errors import InputError

SAMPLED = 256  # values of each tensor


class Commits(dict[str, str]):
    """By `repository@revision`. Each is looked up once, and a resumed run brings its own."""

    def __init__(self, known: Mapping[str, str] | None = None) -> None:
        self._known = known or {}

    def of(self, model_id: str, revision: str | None) -> str | None:
        """None for a folder."""
        if Path(model_id).is_dir():
            return None
        key = f"{model_id}@{revision or 'main'}"
        self[key] = self.get(key) or self._known.get(key) or _look_up(model_id, revision)
        return self[key]


def _look_up(model_id: str, revision: str | None) -> str:
    """From where the Hub's cache puts a file, which works offline too."""
    options = {"revision": revision, "_raise_exceptions_for_missing_entries": False}
    for name in ("config.json", "adapter_config.json"):
        if path := cached_file(model_id, name, **options):
            return Path(path).parent.name
    raise InputError("it has no config.json")


def fingerprint(model_id: str, commit: str | None) -> str:
    """The same after a folder is moved, or saved again in other shards."""
    if commit is not None:
        return f"commit {commit}"
    digest = hashlib.sha256()
    for name, values in sorted(_samples(Path(model_id))):
        digest.update(name.encode() + values)
    return f"weights {digest.hexdigest()[:32]}"


def _samples(folder: Path) -> Iterator[tuple[str, bytes]]:
    def start(tensor: torch.Tensor) -> bytes:
        return tensor.flatten()[:SAMPLED].float().numpy().tobytes()

    for path in (files := list(folder.glob("*.safetensors"))):
        try:
            with safe_open(path, "pt") as file:  # Tensors are mapped, so little is read.
                yield from ((name, start(file.get_tensor(name))) for name in file.offset_keys())
        except SafetensorError as error:
            raise InputError(f"model_id: {path} is damaged: {error}.") from None
    for path in () if files else folder.glob("pytorch_model*.bin"):
        yield from ((name, start(t)) for name, t in torch.load(path, "cpu", mmap=True).items())


def differ(stored: str, ours: str) -> bool:
    """A commit can't be compared with a folder, which may be a copy of it."""
    return stored.partition(" ")[0] == ours.partition(" ")[0] and stored != ours
