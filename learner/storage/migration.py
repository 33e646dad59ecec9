"""Brings what an earlier release stored up to today's format, as it is read.

Imports nothing heavy, since commands and reports read their configs through it.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from learner.settings.config_files import FORMAT_VERSION
from learner.storage.run_files import CHECKPOINTS, is_run, read_metrics
from rewards.base.errors import InputError

if TYPE_CHECKING:
    from learner.records import Shapes
    from learner.storage.snapshot import Snapshot

EXPERT_ADAPTER = re.compile(r"\.experts\.(base_layer\.)?lora_")
GAP = "sampling/fresh_logp_difference/mean"
# Between the mean log-prob gaps that rounding leaves in fp32 and in bf16.
GAP_OF_BF16 = 5e-4


def upgrade_config(values: dict[str, Any], path: Path) -> dict[str, Any]:
    """Returns a config's keys. A user's own has no format_version, and is of today's format."""
    return _upgrade_keys(values, _checked(values.pop("format_version", FORMAT_VERSION), path))


def _checked(version: Any, where: object) -> int:
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{where} has format_version {version!r}, and this Cohort reads up to "
            f"{FORMAT_VERSION}. Upgrade Cohort."
        )
    return int(version)


def _upgrade_keys(values: dict[str, Any], version: int) -> dict[str, Any]:
    if version < 3 and values.get("save_precision") == "fp32":  # which was the default
        values = values | {"save_precision": "auto"}
    if version < 3 and (metric := values.get("metric_for_best_model")):
        values = values | {"metric_for_best_model": re.sub("^eval(_|uation/)", "", metric)}
    return values


def upgrade_manifest(fields: dict[str, Any], folder: str) -> dict[str, Any]:
    """Returns the fields of a checkpoint's manifest, with those that its format lacks."""
    version = _checked(fields.pop("format_version"), folder)  # first: a later one has other fields
    settings = fields["settings"] = _upgrade_keys(fields["settings"], version)
    if version < 2:
        fields["files"] = [{"name": n, "sha256": None, "part": (0, 1)} for n in fields["files"]]
    if version < 3:
        fields["precision_inferred"] = inferred = settings["precision"] == "auto"
        fields["precision"] = _precision(folder, settings) if inferred else settings["precision"]
    since_2: dict[str, Any] = {"commits": {}, "base": "", "unwritten_metrics": []}
    since_3: dict[str, Any] = {
        "precision": None,
        "precision_inferred": False,
        "contents": {"demonstrations": None},
        "measures": {},
        "eos_token_ids": [],
        "untrained_rows": {},
        "evaluation_due": False,
        "row_records": None,
    }
    return since_2 | since_3 | fields


def _precision(folder: str, settings: dict[str, Any]) -> str | None:
    """Infers what `precision: auto` meant from the log-prob gaps in the run's metrics."""
    if settings["top_k"] or settings["min_p"] or settings["top_p"] < 1:
        return None  # Before format 3, a filter opened a gap of its own.
    series = Path(folder).parent
    homes = series.parent if series.name == CHECKPOINTS else None, settings["output_dir"]
    run = next((Path(home) for home in homes if home and is_run(Path(home))), None)
    gaps = [line[GAP] for line in (read_metrics(run) if run else ()) if GAP in line]
    return ("bf16" if max(gaps) > GAP_OF_BF16 else "fp32") if gaps else None


def upgrade_adapters(snapshot: "Snapshot", shapes: "Shapes") -> "Snapshot":
    """Adds the experts' adapters in `shapes` to a state from before LoRA reached experts."""
    import torch

    from env_runners.weight_sync.chunks import Chunk

    added = {name: shape for name, shape in shapes.items() if EXPERT_ADAPTER.search(name)}
    if not added or any(map(EXPERT_ADAPTER.search, snapshot.shapes)):
        return snapshot
    # With B at 0 they change nothing yet. A scalar fills whichever rows a rank holds.
    zeros = Chunk((f"weights/{name}", torch.zeros(())) for name in added if ".lora_B." in name)
    return replace(
        snapshot,
        shapes=snapshot.shapes | added,
        chunks=lambda *part: chain(snapshot.chunks(*part), [zeros]),
    )


def holds_policy(stamp: Mapping[str, Any]) -> bool:
    """Whether a saved model is the policy. Before format 3 it held the master weights."""
    return "precision" in stamp
