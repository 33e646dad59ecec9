"""`cohort export`: a checkpoint as a Hugging Face folder. Needs no cluster and no GPU."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from env_runners.weights import quantised
from env_runners.weights.anatomy import stored_tensors
from env_runners.weights.chunks import chunked
from learner.core.ranks import Ranks
from learner.models import lora, tensor_streams
from learner.models.identity import Commits
from learner.models.source import inspect_model
from learner.models.tensor_streams import Named
from learner.settings import config_files
from learner.settings.keys import Trait
from learner.settings.validation import Settings, keys_with
from learner.storage import model_folder
from learner.storage.checkpoints import MANIFEST, Checkpoint, Series
from learner.storage.folder import Folder
from learner.storage.run_files import CONFIG, is_run
from learner.storage.run_folder import checkpoint_folder, read_record
from rewards.errors import InputError

MODEL_KEYS = tuple(keys_with(Trait.EXPORTED))


def export(run: str, address: str | Path, as_adapter: bool, keys: Mapping[str, Any]) -> Checkpoint:
    """`keys` replace stored ones, for a base model or a template that has moved."""
    if others := sorted(keys.keys() - MODEL_KEYS):
        raise InputError(f"{others[0]} doesn't affect an export, which takes {MODEL_KEYS}.")
    destination = model_folder.vacant(address)
    checkpoint = _find(run)
    stored = {key: value for key, value in checkpoint.settings.items() if key in MODEL_KEYS}
    settings = Settings.parse(stored | dict(keys))
    source = inspect_model(settings, Commits(checkpoint.commits))
    if source.spec.lora:
        checkpoint.check_base(source.base)
    if as_adapter and not source.spec.lora:
        raise InputError(f"{run} trained all weights, so it has no adapter. Leave out --adapter.")

    model = source.spec.load("auto")  # It stays mapped from disk.
    if source.spec.lora:
        lora.attach(model, source.spec, with_reference=False)
    ours = tensor_streams.shapes(model)
    # A vision tower may have been frozen, and then the checkpoint doesn't hold it.
    checkpoint.check_shapes({name: ours[name] for name in checkpoint.shapes if name in ours})
    if not source.spec.lora:
        tensors = tensor_streams.as_on_disk(model, _overlaid(model, checkpoint))
    else:
        for name, tensor in _weights(checkpoint):
            model.get_parameter(name).data = tensor
        if source.spec.four_bit and not as_adapter:  # The adapter was trained on these numbers.
            quantised.quantise(model, torch.device("cpu"))
        tensors = tensor_streams.merged(model, Ranks())
    if as_adapter:
        model_folder.write_adapter(destination, source, chunked(tensor_streams.adapter(model)))
    else:
        model_folder.write_model(destination, source, chunked(tensors), settings.save_precision)
    return checkpoint


def _find(run: str) -> Checkpoint:
    """`run` is a checkpoint, a folder of them, or an `output_dir`."""
    folder = Folder.at(run)
    if folder.has(MANIFEST):
        return Checkpoint.open(folder)
    if is_run(path := Path(run)):
        elsewhere = config_files.read_file(path / CONFIG).get("checkpoint_dir")
        folder = checkpoint_folder(path, elsewhere, read_record(path).get("trial"))
    if Path(run).is_file() or (latest := Series(folder, None).latest()) is None:
        raise InputError(
            f"{folder} holds no checkpoint. Name a run's output_dir, or a folder with a {MANIFEST}."
        )
    return latest


def _weights(checkpoint: Checkpoint) -> Named:
    for chunk in checkpoint.chunks():
        for key, tensor in chunk.items():
            if key.startswith("weights/"):
                yield key.removeprefix("weights/"), tensor


def _overlaid(model: Any, checkpoint: Checkpoint) -> Named:
    """Both come in the same order, so little is held at once."""
    trained, held = _weights(checkpoint), dict[str, torch.Tensor]()
    for name, own in stored_tensors(model).items():
        while name in checkpoint.shapes and name not in held:
            held.update([next(trained)])
        yield name, held.pop(name, own.detach())
