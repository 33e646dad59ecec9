"""Works out what checkpoints of formats 1 and 2 don't say."""

from pathlib import Path
from typing import Any

from learner.core.metrics import FRESH_GAP
from learner.storage.folder import Folder
from learner.storage.run_files import CHECKPOINTS, is_run, read_metrics

# Between the mean log-prob gaps that rounding leaves in fp32 and in bf16.
GAP_OF_BF16 = 5e-4


def old_precision(folder: Folder, settings: dict[str, Any]) -> str | None:
    """What a checkpoint's policy computed in. Under `auto`, only its run's metrics can tell."""
    if settings["precision"] != "auto":
        return str(settings["precision"])
    if settings["top_k"] or settings["min_p"] or settings["top_p"] < 1:
        return None  # In those formats a filter opened a gap of its own.
    series = Path(folder.path).parent
    homes = series.parent if series.name == CHECKPOINTS else None, settings["output_dir"]
    run = next((Path(home) for home in homes if home and is_run(Path(home))), None)
    key = f"{FRESH_GAP}/mean"
    gaps = [line[key] for line in (read_metrics(run) if run else ()) if key in line]
    return ("bf16" if max(gaps) > GAP_OF_BF16 else "fp32") if gaps else None
