"""`Source`: a corpus and how to read it."""

import csv
import dataclasses
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from ._util import limits
from ._util.checks import NOT_EMPTY, OWN, WEIGHT, Between, check, check_fields, checked
from ._util.hints import explains_second_name
from .formats.filters import Condition, Filter
from .formats.joining import start_pattern
from .formats.options import Text
from .storage.retries import RETRY_SECONDS

FORMATS = ("jsonl", "json", "parquet", "arrow", "csv", "tsv", "text", "tokens")
DTYPES = ("uint16", "uint32", "int32", "int64")
SAMPLE_BY = ("document", "paragraph", "line")
SPECIAL_TOKENS = ("text", "parse")
ON_ERROR = ("raise", "skip", "skip-file")
_RULES = {
    **dict.fromkeys(("split", "text", "delimiter", "join_rows", "field"), NOT_EMPTY),
    **dict.fromkeys(("filters", "earlier_filters"), OWN),
    "weight": WEIGHT,
    "special_tokens": SPECIAL_TOKENS,
    "format": FORMATS,
    "sample_by": SAMPLE_BY,
    "on_error": ON_ERROR,
    "open_files": Between(1, limits.OPEN_FILES),
    "retry_seconds": Between(0, math.inf, is_above=True),
}


@dataclass(frozen=True)
class HubDataset:
    """A split of a dataset on the Hugging Face Hub."""

    name: str
    config: str | None
    split: str
    revision: str | None


class BalancedWeight(float):
    """A weight from `balance`. Its key stands for all that `balance` was given, and a run keeps the weight of a key."""

    key: str

    def __new__(cls, value: float, key: str = "") -> "BalancedWeight":
        weight = super().__new__(cls, value)
        weight.key = key
        return weight


@dataclass(frozen=True)
class Source:
    """One corpus, with the options for reading it.

    Args:
        data: A path, glob, folder or URL, or a list of them; a `datasets.Dataset` or `IterableDataset`; or a function
            that returns an iterable of rows, the same ones on every call.
        weight: This source's share of the tokens in a mixture, relative to the other weights. It can also be a
            schedule, such as {0: 0.8, 9_000_000_000: 0.4}: each weight holds from that many trained tokens on.
        epochs: The most times that this source is read in the whole run.
        name: What statistics, messages and saved states call it.
        filters: Keep only the rows that meet all of these conditions, such as [("score", ">=", 3), ("meta.lang", "in",
            ["en", "de"]), ("len(text)", ">", 1000)]. With a list of such lists, a row has to match one of them. The
            operators are ==, !=, <, <=, >, >=, "in" and "not in". A null or missing value never matches, and a time
            without a zone is taken as UTC. Plain text and token files have no columns to filter by.
        earlier_filters: The filters that a saved run has, when you change a list of more than 1,000 values in them. The
            state has only a digest of such a list, and the first batches after the change need the list itself.
        exclude: Globs of files or folders to leave out, such as `"*-0017.*"`. They match the end of a path.
            `"*.tar/*.txt"` leaves out members of archives.
        split: Which files to read where names or a dataset card show splits: "train", "validation", "test" or "all". By
            default, those for training.
        allow_copies: Read all the files, though some of them hold the same text.
        allow_missing_shards: Read a set of numbered files, such as train-00000-of-00008, though some are not there.
        text: A column (dots reach nested fields), or a function from a row to its text or None. By default, the
            dataset's `text`.
        processor: How rows become tokens: `Chat()`, `Completion()`, `FillInMiddle()`, `TokenIds()`, "text", or a
            function `(row, seed) -> [(text, is_trained), ...]`. By default, the dataset's `processor`.
        special_tokens: What the name of a special token, such as `</s>`, means in a document: "text" for just those
            characters, or "parse" for the token. By default it is text, but if a sample shows that the corpus holds
            such names on purpose, you are asked to choose. Added tokens such as `<think>` are always found.
        format: "jsonl", "json", "parquet", "arrow", "csv", "tsv", "text" or "tokens". By default, from the extension.
        dtype: The type of the ids in token files that have no header or index, such as nanoGPT's and OLMo's: "uint16",
            "uint32", "int32" or "int64".
        sample_by: What a document is in a text file: "document" (the file), "paragraph" or "line". By default it is the
            file, but a paragraph for sentence pairs, and a line with packing="none".
        delimiter: The text between the documents of a text file, such as `"\\n%\\n"`. The usual markers, such as
            `<|endoftext|>`, are found by themselves, and False switches that off.
        join_rows: For rows that are only the lines of a document: which row starts a document. It is "wikitext" for
            that corpus's titles, "blank" for a blank row, or a regular expression that matches the start of the row. A
            number joins about so many rows, and False says that each row is a document.
        field: The key under which a JSON file has its rows. Dots reach nested keys. For the default layout of pandas,
            name the text's column.
        csv_options: Passed to Python's `csv.reader`, such as {"quoting": csv.QUOTE_NONE} if quotes are just text.
            "fieldnames" names the columns of a file that has no header. For Spark's files, pass an "escapechar".
        encoding: Of files that have no byte-order mark. By default, UTF-8.
        on_error: "raise"; "skip" to skip and count bad rows; or "skip-file" to do that, and also to give up on a
            damaged file from the damage on.
        sequential: Read each file from its start only, as a server without range requests needs.
        storage_options: Passed to fsspec. The Hub takes a "token" here.
        max_row_bytes: A longer row is a bad row.
        max_characters: Keep only so many characters of a longer row of plain text, and count it as truncated. It does
            not apply to a text file that is read as one document.
        open_files: How many files or ranges a lane reads at once when shuffling. By default, the sources share 4 to 32
            by their weights, or up to 128 ranges of large plain files. The more lanes there are, the fewer.
        retry_seconds: How long a read may go on failing before it is an error.
    """

    data: Any = dataclasses.field(repr=False)  # a URL can hold credentials
    _: KW_ONLY
    weight: float | Mapping[int, float] | None = None
    epochs: int | None = None
    name: str | None = None
    filters: Sequence[Any] | Filter | None = None
    earlier_filters: Sequence[Any] | Filter | None = None
    exclude: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = ()
    split: str | None = None
    allow_copies: bool = False
    allow_missing_shards: bool = False
    text: Text | None = None
    processor: Any = None
    special_tokens: str | None = None
    format: str | None = None
    dtype: Any = None
    sample_by: str | None = None
    delimiter: str | Literal[False] | None = None
    join_rows: str | int | Literal[False] | None = None
    field: str | None = None
    csv_options: Mapping[str, Any] | None = None
    encoding: str | None = None
    on_error: str = "raise"
    sequential: bool = False
    storage_options: Mapping[str, Any] | None = dataclasses.field(default=None, repr=False)
    max_row_bytes: int = limits.ROW_BYTES
    max_characters: int | None = None
    open_files: int | None = None
    retry_seconds: float = RETRY_SECONDS

    def __post_init__(self) -> None:
        check_fields(self, Source, **_RULES)
        dtype = np.dtype(self.dtype).name if isinstance(self.dtype, type | np.dtype) else self.dtype
        object.__setattr__(self, "dtype", check("dtype", dtype, str | None, DTYPES))
        if isinstance(self.weight, Mapping) and 0 not in self.weight:
            raise ValueError(
                "The keys of a weight schedule must be whole numbers of trained tokens, and the first must be 0, as "
                f"in {{0: 0.8, 9_000_000_000: 0.4}}. These are {list(self.weight)}."
            )
        for name in ("filters", "earlier_filters"):  # once, as a list may be long, and the user may alter it later
            object.__setattr__(self, name, Filter.of(getattr(self, name)))
        if self.filters and self.join_rows:
            raise ValueError("A filter would take single lines out of the documents of join_rows=. Pass only one.")
        _check_join_rows(self.join_rows)
        if self.join_rows and self.sample_by == "document":
            raise ValueError("join_rows= joins the lines of a text file, so leave sample_by='document' out.")
        if self.delimiter and self.sample_by not in (None, "document"):
            raise ValueError("delimiter= and sample_by= both say what a document is in a text file. Pass only one.")
        _check_csv_options(dict(self.csv_options or {}))
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(f"encoding {self.encoding!r} is no text encoding that Python knows") from None

    @property
    def schedule(self) -> dict[int, float]:
        """The weight from each number of trained tokens on."""
        if isinstance(self.weight, Mapping):
            return {int(tokens): self.weight[tokens] for tokens in sorted(self.weight)}
        return {0: 1.0 if self.weight is None else self.weight}

    @checked(weights=OWN)
    def by(
        self,
        column: str,
        weights: Mapping[Any, float | Mapping[int, float]],
        *,
        epochs: int | Mapping[Any, int | None] | None = None,
    ) -> list["Source"]:
        """One source for each of these values of a column, named such as "wiki/en". Other rows are left out.

        Each of them goes through the files at its own pace. So a value with a hundredth of the rows reads a hundred
        rows for each that it keeps, unless the files are Parquet that is sorted by the column.

        Args:
            column: As in `filters`, which still hold.
            weights: For each value, its `weight` in the whole mixture.
            epochs: The most times that each value is read, or a dict with that for some of the values. By default, this
                source's `epochs`.
        """
        if not (isinstance(weights, Mapping) and weights and None not in weights.values()):
            raise ValueError(
                f"weights must have a weight for each value, as in {{'en': 0.8, 'de': 0.2}}, not {weights!r}"
            )
        if self.weight is not None:
            raise ValueError("by() gives each value its weight in the whole mixture, so leave the source's own out.")
        weights = check("weights", weights, Mapping[Any, float | Mapping[int, float]], WEIGHT)
        caps = epochs if isinstance(epochs, Mapping) else dict.fromkeys(weights, epochs) if epochs is not None else {}
        if unknown := [value for value in caps if value not in weights]:
            raise ValueError(f"epochs has the value {unknown[0]!r}, and the weights have only {list(weights)}.")
        clauses = own.clauses if (own := Filter.of(self.filters)) else [[]]
        return [
            dataclasses.replace(
                self,
                name=f"{self.name or column}/{value}",
                weight=weight,
                epochs=caps.get(value, self.epochs),
                filters=Filter([*clause, Condition((column, "==", value))] for clause in clauses),
            )
            for value, weight in weights.items()
        ]

    def has_rows_of(self, other: "Source") -> bool:
        """Whether both were made from one source, and so have the same rows before their filters."""
        own = ("weight", "epochs", "name", "filters", "earlier_filters")
        return all(value is getattr(other, name) for name, value in vars(self).items() if name not in own)

    @classmethod
    @explains_second_name
    @checked(name=NOT_EMPTY)
    def from_hub(
        cls,
        name: str,
        config: str | None = None,
        split: str = "train",
        *,
        revision: str | None = None,
        source_name: str | None = None,
        **options: Any,
    ) -> "Source":
        """The files of a dataset on the Hugging Face Hub, as `load_dataset` would choose them.

        They are streamed, and a loading script is never run.

        Args:
            name: Such as "allenai/c4".
            config: Its subset, such as "en".
            split: Which of its splits to read.
            revision: A commit or branch. By default, the newest commit when the run begins. A saved state returns to
                it.
            source_name: What statistics, messages and saved states call this source. It is the `name` of `Source`.
            **options: Those of `Source`. A token goes in `storage_options={"token": ...}`.
        """
        return cls(HubDataset(name, config, split, revision), name=source_name, split=split, **options)


def _check_csv_options(options: dict[str, Any]) -> None:
    names = options.pop("fieldnames", None)
    if names is not None and not (
        isinstance(names, list | tuple) and names and all(isinstance(n, str) and n for n in names)
    ):
        raise ValueError(f"fieldnames in csv_options must be a list of the columns' names, not {names!r}")
    try:
        csv.reader([], **options)
    except (TypeError, ValueError, OverflowError, csv.Error) as error:
        raise ValueError(f"csv_options takes 'fieldnames' and the options of Python's csv.reader: {error}") from None
    if not all(
        isinstance(value, int | None) or (isinstance(value, str) and value.isascii()) for value in options.values()
    ):
        raise ValueError(f"The values in csv_options must be numbers, truth values or ASCII characters: {options}")


def _check_join_rows(value: Any) -> None:
    if isinstance(value, str):
        try:
            start_pattern(value)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"join_rows={value!r} is no valid regular expression: {error}") from None
