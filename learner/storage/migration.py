"""Brings what an earlier release stored up to today's format, as it is read."""

from pathlib import Path
from typing import Any

from learner.settings.config_files import check_version, migrated
from learner.storage.run_files import CHECKPOINTS, is_run, read_metrics

GAP = "sampling/fresh_logp_difference/mean"
# Between the mean log-prob gaps that rounding leaves in fp32 and in bf16.
GAP_OF_BF16 = 5e-4


def upgrade_manifest(fields: dict[str, Any], folder: str) -> dict[str, Any]:
    """Returns the fields of a checkpoint's manifest, with those that its format lacks."""
    check_version(version := fields.pop("format_version"), folder)
    settings = fields["settings"] = migrated(fields["settings"], version)
    if version < 2:
        fields["files"] = [{"name": n, "sha256": None, "part": (0, 1)} for n in fields["files"]]
    if version < 3:
        fields["precision_inferred"] = inferred = settings["precision"] == "auto"
        fields["precision"] = _precision(folder, settings) if inferred else settings["precision"]
    since_2: dict[str, Any] = {"commits": {}, "base": "", "unwritten_metrics": []}
    since_3: dict[str, Any] = {
        "precision": None,
        "precision_inferred": False,
        "contents": {},
        "measures": {},
        "eos_token_ids": [],
        "untrained_rows": {},
        "evaluation_due": False,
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
