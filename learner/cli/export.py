"""`cohort export`: writes a checkpoint as a Hugging Face folder, with no cluster or GPU."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from env_runners.models import nf4
from env_runners.models.introspection import stored_tensors
from env_runners.weight_sync.chunks import chunked
from learner.core.parallel.data_parallel import DataParallel
from learner.models import lora, tensor_streams
from learner.models.identity import Commits
from learner.models.model_info import inspect_model
from learner.models.stochastic_rounding import Precisions
from learner.models.tensor_streams import Named
from learner.settings.keys import Trait
from learner.settings.validation import Settings, keys_with
from learner.storage import model_folder
from learner.storage.checkpoints import MANIFEST, Checkpoint, CheckpointSeries
from learner.storage.configs import read_config
from learner.storage.folder import Folder
from learner.storage.run_files import CONFIG, is_run, read_record
from learner.storage.run_folder import checkpoint_folder
from rewards.base.errors import InputError

MODEL_KEYS = tuple(keys_with(Trait.EXPORTED))


def export(run: str, address: str | Path, as_adapter: bool, keys: Mapping[str, Any]) -> Checkpoint:
    """Exports a run's last checkpoint. `keys` replace stored ones, as for a base that has moved."""
    if others := sorted(keys.keys() - MODEL_KEYS):
        raise InputError(f"{others[0]} doesn't affect an export, which takes {MODEL_KEYS}.")
    destination = model_folder.vacant(address)
    if (checkpoint := last_checkpoint(run)) is None:
        raise InputError(
            f"{run} holds no checkpoint. Name a run's output_dir, or a folder with a {MANIFEST}."
        )
    stored = {key: value for key, value in checkpoint.settings.items() if key in MODEL_KEYS}
    if isinstance(template := checkpoint.contents.get("chat_template"), str):
        stored["chat_template"] = template
    settings = Settings.parse(stored | dict(keys))
    precisions = Precisions.of(_precision(checkpoint, keys), settings.save_precision)
    source = inspect_model(settings, Commits(checkpoint.commits))
    if not set(checkpoint.eos_token_ids) <= source.chat.eos_ids:  # from a mixture's templates
        source.generation_config.eos_token_id = checkpoint.eos_token_ids
    if as_adapter and not source.spec.lora:
        raise InputError(f"{run} trained all weights, so it has no adapter. Leave out --adapter.")

    model = source.spec.load("auto")  # It stays mapped from disk.
    if source.spec.lora:
        lora.attach(model, source.spec, with_reference=False)
    ours = tensor_streams.shapes(model)
    # A vision tower may have been frozen, and then the checkpoint doesn't hold it.
    checkpoint.check_shapes({name: ours[name] for name in checkpoint.shapes if name in ours})
    needs_base = any(name not in checkpoint.shapes for name, _ in model.named_parameters())
    if source.spec.lora or needs_base:
        checkpoint.check_base(source.base)
    if source.spec.lora:
        for name, tensor in _weights(checkpoint):
            model.get_parameter(name).data = tensor
    if as_adapter:
        tensors = tensor_streams.adapter(model, precisions.policy)
        model_folder.write_adapter(destination, source, chunked(tensors))
        return checkpoint
    if source.spec.four_bit:  # The adapter was trained on these numbers.
        nf4.quantise(model, torch.device("cpu"))
    trained = None if source.spec.lora else _overlaid(model, checkpoint)
    chunks = chunked(tensor_streams.merged(model, DataParallel(), precisions, trained))
    iteration = checkpoint.progress.iteration
    model_folder.write_model(destination, source, chunks, precisions, iteration=iteration)
    return checkpoint


def _precision(checkpoint: Checkpoint, keys: Mapping[str, Any]) -> str:
    """Returns the policy's precision. Before format 3, it may have to be given in `keys`."""
    given = None if keys.get("precision") == "auto" else keys.get("precision")
    if given and not checkpoint.precision_inferred and given != checkpoint.precision:
        raise InputError(
            f"precision is {given}, but the run computed in {checkpoint.precision}. To choose what "
            "is written, set save_precision."
        )
    if (precision := given or checkpoint.precision) is None:
        raise InputError(
            f"{checkpoint.origin} doesn't say what precision: auto meant on its machine. Add "
            "precision=bf16 for a GPU from the A100 on, an Intel CPU with AMX or an AMD one with "
            "AVX-512, and else precision=fp32."
        )
    return str(precision)


def last_checkpoint(run: str) -> Checkpoint | None:
    """Opens `run` if it is a checkpoint, or else the last of a folder or an `output_dir`."""
    folder = Folder.at(run)
    if folder.has(MANIFEST):
        return Checkpoint.open(folder)
    if is_run(path := Path(run)):
        elsewhere = read_config(path / CONFIG).get("checkpoint_dir")
        folder = checkpoint_folder(path, elsewhere, read_record(path).get("trial"))
    return None if path.is_file() else CheckpointSeries(folder, None).latest()


def _weights(checkpoint: Checkpoint) -> Named:
    for chunk in checkpoint.chunks():
        for key, tensor in chunk.items():
            if key.startswith("weights/"):
                yield key.removeprefix("weights/"), tensor


def _overlaid(model: Any, checkpoint: Checkpoint) -> Named:
    """Yields the base's tensors, with the checkpoint's in their place where it has them."""
    # Both come in the same order, so little is held at once.
    trained, held = _weights(checkpoint), dict[str, torch.Tensor]()
    for name, own in stored_tensors(model).items():
        while name in checkpoint.shapes and name not in held:
            held.update([next(trained)])
        yield name, held.pop(name, own.detach())
