"""Opens a dataset's source, such as a file, a folder, a Hub id or a function, as shards.

`datasets`, pyarrow and openpyxl take seconds to import, so only the sources that need them do.
"""

import codecs
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from env_runners.prompts.messages import show
from env_runners.prompts.row_records import Shard
from learner.data import generated_tasks
from learner.data.columns import HeaderNames, fold
from learner.data.python_rows import read_objects
from learner.data.text_files import read_csv, read_json
from learner.settings.config_files import is_file_list
from rewards.base.errors import InputError
from rewards.base.user_code.loading import is_reference, load

logger = logging.getLogger("cohort")

_TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_SUFFIXES = (*_TEXT_SUFFIXES, ".parquet", ".xlsx")
_FILE_LIKE = (*_SUFFIXES, ".py", ".txt", ".xls", ".ods", ".arrow", ".gz", ".zip")
_READING_OPTIONS = (
    *("field", "encoding_errors", "names", "column_names", "header", "usecols", "index_col"),
    *("skiprows", "skipfooter", "nrows", "comment", "quotechar", "quoting", "escapechar"),
)
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FORMS = "a file or several, a folder, a Hub id, `file.py:function`, a Dataset or a list of rows"

RunReader = Callable[[Path], Iterable[Shard] | None]  # gives None for a folder that isn't a run's


@dataclass(frozen=True)
class SourceSpec:
    """The mapping form of a source, to which the short forms reduce."""

    source: Any
    subset: str | None = None
    split: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    args: Mapping[str, Any] = field(default_factory=dict)  # of a generator

    @classmethod
    def parse(cls, value: Any) -> "SourceSpec":
        if not isinstance(value, Mapping) or _is_instance(
            value, "DatasetDict", "IterableDatasetDict"
        ):
            return cls(value)
        keys = [each.name for each in fields(cls)]
        for key in value:
            if key not in keys:
                raise InputError(f"unknown key {show(key)}. The keys are {', '.join(keys)}.")
        if value.get("source") is None:
            raise InputError(f"`source` is missing. Set it to {_FORMS}.")
        spec = cls(**{key: item for key, item in value.items() if item is not None})
        for key in ("subset", "split"):
            if not isinstance(value.get(key), str | None):
                raise InputError(f"`{key}` is {show(value[key])}. Give one name, in quotes.")
        if not isinstance(spec.columns, Mapping) or not all(
            isinstance(name, str) for pair in spec.columns.items() for name in pair
        ):
            raise InputError(
                f"`columns` is {show(spec.columns)}. "
                "Map our names to yours, as in `{question: problem, answer: gold}`."
            )
        if not isinstance(spec.args, Mapping):
            raise InputError(f"`args` is {show(spec.args)}. Write it as `{{size: 1000}}`.")
        return spec


@dataclass(frozen=True)
class SourceReader:
    """Picks the reader, subset and split for a source."""

    spec: SourceSpec
    default_split: str
    header_names: HeaderNames
    read_run: RunReader | None = None

    def shards(self, key: str) -> Iterable[Shard]:
        source, name, folder = self.spec.source, key, Path.cwd()
        if is_file_list(source):
            several = (replace(self, spec=replace(self.spec, source=one)) for one in source)
            return (shard for opener in several for shard in opener.shards(key))
        if isinstance(source, str) and source.startswith(generated_tasks.PREFIX):
            self._refuse_subset_and_split(source, has_splits=True)
            task, split = source.partition(":")[2].strip(), self.spec.split or self.default_split
            return [generated_tasks.generate(task, split, self.spec.args)]
        if self.spec.args:
            raise InputError(f"`args` is for {generated_tasks.PREFIX}NAME alone. Remove it.")
        if isinstance(source, (str, Path)) and is_reference(str(source)):
            source, name, folder = load(str(source)), Path(source).name, Path(source).parent
        elif isinstance(source, (str, Path)):
            return self._path_or_hub_id(source)
        elif callable(source):
            name = f"{getattr(source, '__name__', key)}()"
        if callable(source):
            try:
                source = source()
            except Exception as error:
                raise InputError(f"{name}, called without arguments, raised {error!r}.") from error
        return [replace(self._in_memory(source, name), folder=folder)]

    def _path_or_hub_id(self, source: str | Path) -> Iterable[Shard]:
        path = Path(source)
        if source and path.is_dir():
            if self.read_run and (shards := self.read_run(path)) is not None:
                self._refuse_subset_and_split(path.name, has_splits=False)
                return shards
            if not any((path / name).exists() for name in ("state.json", "dataset_dict.json")):
                return self._repository(str(path.absolute()), path.absolute())
            from datasets import load_from_disk

            shard = self._in_memory(_call_datasets(load_from_disk, str(path)), path.name)
            return [replace(shard, folder=path)]
        if path.is_file():
            self._refuse_subset_and_split(path.name, has_splits=path.suffix.lower() == ".xlsx")
            return [self._file(path, path.name)]
        file_like = isinstance(source, Path) or path.suffix.lower() in _FILE_LIKE
        if file_like or not _HUB_ID.fullmatch(str(source)):
            raise InputError(f"there is no file or folder {str(source)!r}. Give {_FORMS}.")
        return self._repository(str(source), None)

    def _file(self, path: Path, name: str) -> Shard:
        suffix = Path(name).suffix.lower()
        if suffix == ".py":
            raise InputError(f"name the function that returns the rows, as in {name}:load.")
        if suffix not in _SUFFIXES:
            raise InputError(f"{name} is not one of {', '.join(_SUFFIXES)}. Save it as one.")
        if suffix == ".parquet":
            from learner.data.arrow import read_parquet

            shard = read_parquet(path, name)
        elif suffix == ".xlsx":
            from learner.data.spreadsheets import read_xlsx

            shard = read_xlsx(path, name, self.header_names, partial(self._choose_sheet, name))
        elif suffix in (".csv", ".tsv"):
            shard = read_csv(path, name, self.header_names)
        else:
            shard = read_json(path, name)
        return replace(shard, folder=path.absolute().parent)

    def _in_memory(self, source: Any, name: str) -> Shard:
        has_splits = _is_instance(source, "DatasetDict", "IterableDatasetDict")
        self._refuse_subset_and_split(name, has_splits)
        if has_splits:
            split = self._choose_split(source, name)
            source, name = source[split], f"{name} {split}"
        # The Arrow table lacks what `with_transform` adds.
        if _is_instance(source, "Dataset") and source.format["type"] != "custom":
            from learner.data.arrow import read_dataset

            return read_dataset(source, name)
        if not isinstance(source, Iterable) or isinstance(source, (str, bytes, Mapping)):
            raise InputError(f"{name} gives {show(source)}, not rows. Give {_FORMS}.")
        return read_objects(source, name)

    def _repository(self, source: str, folder: Path | None) -> Iterator[Shard]:
        """Opens a folder or a Hub dataset. `datasets` lists the files; we read those we can."""
        import datasets

        builder = _call_datasets(datasets.load_dataset_builder, source, self.spec.subset)
        files = builder.config.data_files or {}  # Offline, only prepared splits are known.
        split = self._choose_split(files or builder.info.splits, source)
        plain = not _has_reading_options(builder.config)
        if folder and plain:
            _warn_of_unread_files(folder, builder)
            for path in map(Path, files[split]):
                yield self._file(path, str(path).removeprefix(f"{folder}/"))
        elif plain and files and all(url.lower().endswith(_TEXT_SUFFIXES) for url in files[split]):
            for url in files[split]:
                path = Path(_call_datasets(datasets.DownloadManager().download, url))
                yield self._file(path, f"{source} {Path(url).name}")
        else:
            from learner.data.arrow import read_dataset

            dataset = _call_datasets(datasets.load_dataset, source, self.spec.subset, split=split)
            shard = read_dataset(dataset, f"{source} {split}")
            yield replace(shard, folder=folder) if folder else shard

    def _choose_split(self, splits: Iterable[Any], name: str) -> str:
        names = [str(split) for split in splits]
        wanted = self.spec.split or (names[0] if len(names) == 1 else self.default_split)
        if wanted not in names:
            raise InputError(f"{name} has no split {wanted!r}. Set `split` to one of {names}.")
        return wanted

    def _choose_sheet(self, name: str, sheets: list[str], likely: list[str]) -> str:
        """Picks the sheet that `split` names, or else the only likely one."""
        wanted = fold(self.spec.split or self.default_split)
        named = [sheet for sheet in sheets if fold(sheet) == wanted]
        if named and (self.spec.split or named[0] in likely):
            return named[0]
        if len(likely) == 1 and self.spec.split in (None, "train"):
            return likely[0]
        raise InputError(
            f"{name} has no sheet {self.spec.split or self.default_split!r}. Write "
            f"`{{source: {name}, split: SHEET}}`, with one of {sheets}."
        )

    def _refuse_subset_and_split(self, name: str, has_splits: bool) -> None:
        if self.spec.subset is not None:
            raise InputError(f"{name} has no subsets. Remove `subset: {self.spec.subset}`.")
        # `datasets` calls the only split of a file "train", and people write that by habit.
        if not has_splits and self.spec.split not in (None, "train"):
            raise InputError(f"{name} has no splits. Remove `split: {self.spec.split}`.")


def _has_reading_options(config: Any) -> bool:
    """Whether a dataset card sets options, such as an encoding, that our readers lack."""
    if not hasattr(config, "encoding"):  # It is neither JSON nor CSV.
        return False
    defaults = type(config)()
    options = (name for name in _READING_OPTIONS if hasattr(defaults, name))
    encoding = codecs.lookup(config.encoding or "utf-8").name
    return not encoding.startswith("utf-8") or any(
        getattr(config, n) != getattr(defaults, n) for n in options
    )


def _is_instance(value: Any, *classes: str) -> bool:
    """`isinstance` for classes of `datasets`, without importing it."""
    module = sys.modules.get("datasets")
    return any(isinstance(value, getattr(module, name, ())) for name in classes)


def _call_datasets(function: Any, source: str, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(source, *args, **kwargs)
    except Exception as error:  # The Hub, HTTP, YAML and Arrow errors share no base class.
        raise InputError(
            f"can't load {source!r} as a folder or Hub dataset. Check its name, its `subset` and "
            f"your access to it. `datasets` says: {error.__cause__ or error}"
        ) from error


def _warn_of_unread_files(folder: Path, builder: Any) -> None:
    if len(builder.builder_configs) > 1:
        return
    used = {Path(file) for files in builder.config.data_files.values() for file in files}
    unused = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path not in used)
    unread = [str(path) for path in unused if path.suffix in _SUFFIXES and str(path)[0] != "."]
    if unread:
        logger.warning(
            "%s: not reading %s: in no split, or in another format", folder, show(unread)
        )
