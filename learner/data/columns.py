"""Find the prompt and the other columns in TRL's, verl's, GSM8K's or the user's own layout."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from env_runners.prompts.messages import clean_prompt, image_sources, show
from env_runners.prompts.row import MAX_COLUMNS, Message
from rewards.errors import InputError

_VERL = ("data_source", "ability", "reward_model", "extra_info")
_KNOWN = frozenset({"prompt", "question", "answer", "solution", "image", "images", *_VERL})


def fold(name: str) -> str:
    return name.strip().lower()


def _standard(name: str) -> str:
    return fold(name) if fold(name) in _KNOWN else name


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(show, list(names)[:50])) or "none"


class ColumnReader:
    """Splits the records of one dataset, and remembers the columns that it has met."""

    def __init__(self, renames: Mapping[str, str], needs_prompt: bool = True) -> None:
        self._needs_prompt = needs_prompt
        self._renames = {_standard(ours): theirs for ours, theirs in renames.items()}
        self._theirs: dict[str, None] = {}
        self._ours: dict[str, None] = {}
        # Rows nearly always share their keys, so names are worked out once, not per row.
        self._plan = lru_cache(maxsize=1024)(self._make_plan)
        self.prompt_headers = {
            fold(self._renames.get(name, name)) for name in ("prompt", "question") if needs_prompt
        }

    def split(
        self, record: Any, null_padded: bool
    ) -> tuple[str | list[Message], dict[str, Any], list[Any]]:
        """The prompt, the other columns and the images. `record` is used up."""
        if not isinstance(record, dict):
            raise InputError(f'the row is {show(record)}. Write it as {{"prompt": "..."}}.')
        if plan := self._plan(tuple(record)):
            record = {ours: record[theirs] for ours, theirs in plan.items()}

        images = []
        for name in ("image", "images"):
            if name in record and (sources := image_sources(record[name])):
                images += sources
                record[name] = None  # Users' code gets them decoded.
        verl = record.get("reward_model")
        if isinstance(verl, dict) and "ground_truth" in verl and record.get("answer") is None:
            record["answer"] = verl["ground_truth"]
            self._ours["answer"] = None

        if "prompt" in record:
            prompt = record.pop("prompt")
        elif "question" not in record:
            return "", record, images
        elif isinstance(question := record["question"], str) and question.strip():
            prompt = [{"role": "user", "content": question}]
        else:
            raise InputError(f"the question is {show(question)}. Give it text or remove the row.")
        prompt, images = clean_prompt(prompt, null_padded, images)
        return prompt, record, images

    def column_names(self) -> list[str]:
        """Call after the last record: only then is a renamed column known to be missing."""
        self._check_found(self._renames, self._theirs)
        return [name for name in self._ours if name != "prompt"]

    def _make_plan(self, names: tuple[str, ...]) -> dict[str, str] | None:
        """Our name to theirs for a record with these keys, or None where nothing changes."""
        if not all(isinstance(name, str) for name in names):
            raise InputError(f"column names must be strings, not {show(names)}. Rename them.")
        folded = {fold(name): name for name in names}
        plan = {
            ours: theirs if theirs in names else folded[fold(theirs)]
            for ours, theirs in self._renames.items()
            if fold(theirs) in folded
        }
        renamed = set(plan.values())
        for name in (name for name in names if name not in renamed):
            ours = _standard(name)
            # An old `prompt` column would silently win over a question that the user chose.
            rival = "question" if ours == "prompt" and "question" in self._renames else ours
            if rival in plan:
                raise InputError(
                    f"columns {plan[rival]!r} and {name!r} both give the {ours}. "
                    f"Rename one, for example with `columns: {{other_{ours}: {name}}}`."
                )
            plan[ours] = name
        if self._needs_prompt and "prompt" not in plan and "question" not in plan:
            self._check_found(self._renames.keys() & {"prompt", "question"}, names)
            raise InputError(
                f"there is no 'prompt' or 'question' column; the columns are {_listed(names)}. "
                "Name yours with `{source: ..., columns: {question: NAME}}`."
            )
        self._theirs.update(dict.fromkeys(names))
        self._ours.update(dict.fromkeys(plan))
        if len(self._ours) > MAX_COLUMNS:
            raise InputError(f"there are over {MAX_COLUMNS:,} columns. Nest them in one column.")
        return None if list(plan.items()) == [(name, name) for name in names] else plan

    def _check_found(self, wanted: Iterable[str], names: Iterable[str]) -> None:
        for ours in wanted:
            if fold(self._renames[ours]) not in map(fold, names):
                raise InputError(
                    f"`columns` takes {ours} from {self._renames[ours]!r}, but the columns are "
                    f"{_listed(names)}. Write it as `{{{ours}: one of these}}`."
                )
