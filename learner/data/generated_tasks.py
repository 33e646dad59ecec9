"""Rows that reasoning-gym generates."""

import random
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Any

from loky import ProcessPoolExecutor

from env_runners.prompts.row_records import Shard
from rewards.base.errors import InputError, require_extra, suggestion

PREFIX = "reasoning_gym:"
# A row's seed is its split's plus its index, so the splits start far apart.
SPLITS = {"train": {"seed": 0, "size": 2000}, "test": {"seed": 2**31, "size": 200}}
MAX_ROWS = 1_000_000
NONSENSE = "zzz"


def generate(name: str, split: str, args: Mapping[str, Any]) -> Shard:
    require_extra("reasoning_gym", "reasoning-gym")
    if split not in SPLITS:
        raise InputError(f"{PREFIX}{name} has no split {split!r}. Set `split` to train or test.")
    options = SPLITS[split] | dict(args)
    if type(size := options["size"]) is not int or not 1 <= size <= MAX_ROWS:
        raise InputError(f"size is {size!r}, but must be from 1 to {MAX_ROWS:,}.")
    if type(seed := options["seed"]) is not int:
        raise InputError(f"seed is {seed!r}, but must be a whole number.")
    # Some generators follow the order of a set, and a run must get the same rows when it resumes.
    with ProcessPoolExecutor(1, env={"PYTHONHASHSEED": "0"}) as process:
        rows = process.submit(_rows, name, options).result()
    return Shard(f"{PREFIX}{name} {split} row", enumerate(rows, 1))


def _rows(name: str, options: dict[str, Any]) -> list[dict[str, Any]]:
    from reasoning_gym.factory import DATASETS, create_dataset

    names = DATASETS.keys() - {"composite"}
    if name not in names:
        raise InputError(f"reasoning-gym has no task {name!r}.{suggestion(name, names)}")
    known = [field.name for field in fields(DATASETS[name][1])]
    for key in (key for key in options if key not in known):
        raise InputError(
            f"{name} has no option {key!r}.{suggestion(key, known)} "
            f"Its options: {', '.join(known)}."
        )
    random.seed(options["seed"])
    try:
        generator = create_dataset(name, **options)
        rows = list(generator)
    except Exception as error:  # Generators check their options with asserts and comparisons.
        raise InputError(f"{name} refuses the args {options}: {error!r}") from None
    for row in rows[:20]:
        if _has_full_marks(generator, row):
            raise InputError(
                f"the grader of {name} gives full marks to the answer {NONSENSE!r}, so a model "
                "would learn nothing right from it. Choose another task."
            )
    own = {key: value for key, value in options.items() if key not in ("seed", "size")}
    return [row | {"data_source": name, "generator_args": own} for row in rows]


def _has_full_marks(generator: Any, row: dict[str, Any]) -> bool:
    with suppress(Exception):  # A grader may raise on a wrong answer.
        return bool(generator.score_answer(NONSENSE, row) >= 1)
    return False
