"""Identifies a model by its Hub commit, or by a sample of its folder's weights."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from transformers.utils import cached_file

from rewards.base.errors import InputError

SAMPLED = 256  # values of each tensor


class Commits(dict[str, str]):
    """Hub commits by `repository@revision`, each looked up once. A resumed run has `known`."""

    def __init__(self, known: Mapping[str, str] | None = None) -> None:
        self._known = known or {}

    def of(self, model_id: str, revision: str | None) -> str | None:
        """Returns a Hub model's commit, or None for a folder."""
        if Path(model_id).is_dir():
            return None
        key = f"{model_id}@{revision or 'main'}"
        self[key] = self.get(key) or self._known.get(key) or _look_up(model_id, revision)
        return self[key]


def _look_up(model_id: str, revision: str | None) -> str:
    """Reads the commit from a file's path in the Hub's cache, which works offline too."""
    options = {"revision": revision, "_raise_exceptions_for_missing_entries": False}
    for name in ("config.json", "adapter_config.json"):
        if path := cached_file(model_id, name, **options):
            return Path(path).parent.name
    raise InputError("it has no config.json")


def fingerprint(model_id: str, commit: str | None) -> str:
    """Returns text that identifies the weights, even once they are moved or sharded anew."""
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
    """Whether two fingerprints are of different models. A commit and a folder may be the same."""
    return stored.partition(" ")[0] == ours.partition(" ")[0] and stored != ours
