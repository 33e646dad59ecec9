"""Finds the prompt and the other columns in TRL's, verl's, GSM8K's or the user's own layout."""

import logging
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from env_runners.prompts.messages import clean_prompt, image_sources, show
from env_runners.prompts.row_records import MAX_COLUMNS, Message
from learner.data.chat_cells import chat_in, holds_chat, opens_mapping, parsed
from learner.data.chat_template_columns import TemplateColumns
from rewards.base.errors import InputError

logger = logging.getLogger("cohort")

_VERL = ("data_source", "ability", "reward_model", "extra_info")
_KNOWN = frozenset({"prompt", "question", "answer", "solution", "image", "images", *_VERL})


class HeaderNames(NamedTuple):
    """The column names, in lower case, by which a table's header is recognised."""

    prompts: frozenset[str]
    golds: frozenset[str]
    known: frozenset[str]
    needs_prompt: bool


def fold(name: str) -> str:
    return name.strip().lower()


def _standard(name: str) -> str:
    return fold(name) if fold(name) in _KNOWN else name


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(show, list(names)[:50])) or "none"


class ColumnReader:
    """Splits one dataset's records into prompt, columns and images, and collects column names."""

    def __init__(self, renames: Mapping[str, str], needs_prompt: bool = True) -> None:
        self._needs_prompt = needs_prompt
        self._renames = {_standard(ours): theirs for ours, theirs in renames.items()}
        self._source_names: dict[str, None] = {}
        self._names: dict[str, None] = {}
        self._unseen: set[str] = set()  # the columns that no row has filled yet
        self.template_columns = TemplateColumns(needs_prompt)
        # Rows nearly always share their keys, so names are worked out once, not per row.
        self._mapping = lru_cache(maxsize=1024)(self._make_mapping)
        renamed = frozenset(map(fold, self._renames.values()))
        self.header_names = HeaderNames(
            frozenset(fold(self._renames.get(name, name)) for name in ("prompt", "question")),
            frozenset(
                fold(self._renames.get(name, name))
                for name in ("answer", "solution", "ground_truth")
                if name in self._renames or name not in renamed
            ),
            _KNOWN | renamed,
            needs_prompt,
        )

    def split(
        self, record: Any, null_padded: bool
    ) -> tuple[str | list[Message], dict[str, Any], list[Any]]:
        """Returns the prompt, the other columns and the images. Modifies `record`."""
        if not isinstance(record, dict):
            raise InputError(f'the row is {show(record)}. Write it as {{"prompt": "..."}}.')
        if mapping := self._mapping(tuple(record)):
            record = {ours: record[theirs] for ours, theirs in mapping.items()}

        images = []
        for name in ("image", "images"):
            if name in record and (sources := image_sources(record[name])):
                images += sources
                record[name] = None  # Users' code gets them decoded.
        if self._unseen:
            self._warn_of_chats(record)
        if isinstance(verl := record.get("reward_model"), str) and opens_mapping(verl):
            verl = parsed(verl)
        if isinstance(verl, dict) and "ground_truth" in verl and record.get("answer") is None:
            record["answer"] = verl["ground_truth"]
            self._names["answer"] = None

        if "prompt" in record:
            prompt = record.pop("prompt")
        elif "question" not in record:
            return "", record, images
        elif isinstance(question := record["question"], str) and question.strip():
            prompt = chat_in(question) or [{"role": "user", "content": question}]
        elif isinstance(question, list | tuple) and question:
            prompt = question
        else:
            raise InputError(f"the question is {show(question)}. Give it text or remove the row.")
        prompt, images = clean_prompt(chat_in(prompt) or prompt, null_padded, images)
        return prompt, record, images

    def column_names(self) -> list[str]:
        """The columns beside the prompt. Call it after the last record, to check the renames."""
        self._check_found(self._renames, self._source_names)
        return [name for name in self._names if name != "prompt"]

    def _make_mapping(self, names: tuple[str, ...]) -> dict[str, str] | None:
        """Maps new names to the source's for a record's keys. None if nothing is renamed."""
        if not all(isinstance(name, str) for name in names):
            raise InputError(f"column names must be strings, not {show(names)}. Rename them.")
        folded = {fold(name): name for name in names}
        mapping = {
            ours: theirs if theirs in names else folded[fold(theirs)]
            for ours, theirs in self._renames.items()
            if fold(theirs) in folded
        }
        renamed = set(mapping.values())
        for name in (name for name in names if name not in renamed):
            ours = _standard(name)
            # An old `prompt` column would silently win over a question that the user chose.
            rival = "question" if ours == "prompt" and "question" in self._renames else ours
            if rival in mapping:
                raise InputError(
                    f"columns {mapping[rival]!r} and {name!r} both give the {ours}. "
                    f"Rename one, for example with `columns: {{other_{ours}: {name}}}`."
                )
            mapping[ours] = name
        if self._needs_prompt and "prompt" not in mapping and "question" not in mapping:
            self._check_found(self._renames.keys() & {"prompt", "question"}, names)
            chats = folded.get("messages", folded.get("conversations"))
            yours = f"prompt: {chats}" if chats else "question: NAME"
            raise InputError(
                f"there is no 'prompt' or 'question' column; the columns are {_listed(names)}. "
                f"Name yours with `{{source: ..., columns: {{{yours}}}}}`."
            )
        self.template_columns.find(mapping)
        if self._needs_prompt:
            self._unseen |= mapping.keys() - {*self._names, *self._renames, "prompt", "question"}
        self._source_names.update(dict.fromkeys(names))
        self._names.update(dict.fromkeys(mapping))
        if len(self._names) > MAX_COLUMNS:
            raise InputError(f"there are over {MAX_COLUMNS:,} columns. Nest them in one column.")
        return None if list(mapping.items()) == [(name, name) for name in names] else mapping

    def _warn_of_chats(self, record: dict[str, Any]) -> None:
        """Warns of each extra column whose first non-empty cell holds a chat."""
        for name in [name for name in record if name in self._unseen]:
            if isinstance(cell := record[name], str | list | tuple) and cell:
                self._unseen.remove(name)
                if holds_chat(cell):
                    logger.warning(
                        f"The column {name!r} holds chats, which only reward functions get. To "
                        f"make them the prompts, write `columns: {{prompt: {name}}}`."
                    )

    def _check_found(self, wanted: Iterable[str], names: Iterable[str]) -> None:
        for ours in wanted:
            if fold(self._renames[ours]) not in map(fold, names):
                raise InputError(
                    f"`columns` takes {ours} from {self._renames[ours]!r}, but the columns are "
                    f"{_listed(names)}. Write it as `{{{ours}: one of these}}`."
                )
