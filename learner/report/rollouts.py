"""Samples the stored groups that a report shows, spread evenly over each run."""

import base64
import json
import re
from collections import deque
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from learner.storage.run_files import ROLLOUTS, parse_group

MAX_FILES = {"": 40, "-evaluation": 10}  # for each run
MAX_GROUPS = 2000
MAX_CHARACTERS = 20_000  # for each text
MAX_IMAGE_BYTES = 300_000
IMAGE_TYPES = {b"\xff\xd8\xff": "jpeg", b"\x89PN": "png"}


class Cursor(NamedTuple):
    run: int
    path: Path
    offset: int = 0
    line: int = 1


def encode(data: Any) -> str:
    """JSON that can't end the script element which holds it."""
    return json.dumps(data, separators=(",", ":"), default=str).replace("<", "\\u003c")


def sample_rollouts(runs: Sequence[Path], budget: int) -> dict[str, Any]:
    """Takes a group from each chosen file in turn, until `budget` bytes are used."""
    listed = [_choose_files(run / ROLLOUTS) for run in runs]
    turns = zip_longest(*([Cursor(i, path) for path in p] for i, (p, _) in enumerate(listed)))
    queue = deque(cursor for turn in turns for cursor in turn if cursor)
    stored = sum(count for _, count in listed)
    complete = len(queue) == stored
    groups: list[dict[str, Any]] = []
    images: dict[str, str] = {}
    too_large = 0
    # One huge group mustn't end the search, nor a full page keep it going.
    while queue and len(groups) < MAX_GROUPS and too_large < 20:
        run, path, offset, number = queue.popleft()
        if not (line := _line_at(path, offset)).endswith(b"\n"):
            continue
        queue.append(Cursor(run, path, offset + len(line), number + 1))
        found: dict[str, str] = {}
        group = _group(line, path, number, found) | {"run": run}
        new = {name: image for name, image in found.items() if name not in images}
        if (size := len(encode([group, new]))) > budget:
            too_large += 1
            continue
        budget -= size
        groups.append(group)
        images |= new
    groups.sort(key=lambda group: (-group["iteration"], group["run"], group["evaluation"]))
    return {
        "groups": groups,
        "images": images,
        "complete": complete and not queue and not too_large,
        "storedFiles": stored,
        "usedFiles": len({(g["run"], g["iteration"], g["evaluation"]) for g in groups}),
    }


def _choose_files(folder: Path) -> tuple[list[Path], int]:
    """Evenly spaced files, and the count of all. Any prefix of the list spans the run too."""
    names = [path.name for path in folder.glob("*.jsonl")]
    kinds, count = [], 0
    for suffix, limit in MAX_FILES.items():
        files = [name for name in names if re.fullmatch(rf"\d+{suffix}\.jsonl", name)]
        files.sort(key=lambda name: (len(name), name))
        count += len(files)
        if len(files) > limit:
            files = [files[i * (len(files) - 1) // (limit - 1)] for i in range(limit)]
        # Sorting by reversed bits halves the gaps again and again.
        order = sorted(range(len(files) - 1), key=lambda i: f"{i:08b}"[::-1])
        kinds.append(files[-1:] + [files[i] for i in order])
    return [folder / name for turn in zip_longest(*kinds) for name in turn if name], count


def _line_at(path: Path, offset: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return file.readline()
    except FileNotFoundError:  # a live run went back to a checkpoint
        return b""


def _group(line: bytes, path: Path, number: int, images: dict[str, str]) -> dict[str, Any]:
    def shown(value: Any) -> Any:
        if isinstance(value, str) and (excess := len(value) - MAX_CHARACTERS) > 0:
            half = MAX_CHARACTERS // 2
            return f"{value[:half]}\n[… {excess:,} characters left out …]\n{value[-half:]}"
        if isinstance(value, list):
            return [shown(item) for item in value]
        if not isinstance(value, dict):
            return value
        if value.get("type") == "image" and (image := _image(path.parent, str(value.get("file")))):
            images[value["file"]] = image
        return {key: shown(item) for key, item in value.items() if key != "token_ids"}

    iteration, _, kind = path.stem.partition("-")
    group = shown(parse_group(line, path, number))
    return group | {"iteration": int(iteration), "evaluation": bool(kind)}


def _image(folder: Path, name: str) -> str | None:
    """An image as a data URL, or None if it is missing, too large or outside the folder."""
    try:
        path = (folder / name).resolve()
        inside = path.is_relative_to(folder.resolve()) and path.is_file()
        data = path.read_bytes() if inside and path.stat().st_size <= MAX_IMAGE_BYTES else b""
    except (OSError, ValueError, RuntimeError):
        return None
    kind = IMAGE_TYPES.get(data[:3])
    return kind and f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
