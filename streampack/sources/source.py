"""`Source`: a corpus and how to read it."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from .._util.checks import check_choice, check_count, check_text
from ..formats.options import Text

FORMATS = ("jsonl", "json", "parquet", "arrow", "csv", "tsv", "text")
SAMPLE_BY = ("document", "paragraph", "line")


@dataclass(frozen=True)
class HubDataset:
    """A split of a dataset on the Hugging Face Hub."""

    name: str
    config: str | None
    split: str
    revision: str | None


@dataclass(frozen=True)
class Source:
    """One corpus, with the options for reading it.

    Args:
        data: A path, glob, folder or URL, or a list of them; a `datasets.Dataset` or `IterableDataset`;
            or a function that returns an iterable of rows, the same ones on every call.
        weight: This source's share of the tokens in a mixture, relative to the other weights.
        name: What statistics and messages call it.
        text: A column (dots reach nested fields), or a function from a row to its text or None.
            By default, the dataset's `text`.
        format: "jsonl", "json", "parquet", "arrow", "csv", "tsv" or "text". By default, from the extension.
        sample_by: What a document is in a text file: "document" (the file), "paragraph" or "line".
        encoding: Of files that have no byte-order mark. By default, UTF-8.
        quoted: Whether quotes in a CSV or TSV file enclose fields. By default they do, and a TSV file
            that suggests otherwise is an error.
        on_error: "raise", or "skip" to skip and count bad rows.
        sequential: Read each file from its start only, as a server without range requests needs.
        storage_options: Passed to fsspec.
        max_row_bytes: A longer row is a bad row.
        open_files: How many files or ranges a lane reads at once when shuffling. By default 16, or 32
            for a lane that is alone.
        retry_seconds: How long a remote read may go on failing before it is an error.
    """

    data: Any = field(repr=False)  # a URL can hold credentials
    _: KW_ONLY
    weight: float | None = None
    name: str | None = None
    text: Text | None = None
    format: str | None = None
    sample_by: str | None = None
    encoding: str | None = None
    quoted: bool | None = None
    on_error: str = "raise"
    sequential: bool = False
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    max_row_bytes: int = 256 << 20
    open_files: int | None = None
    retry_seconds: float = 300.0

    def __post_init__(self) -> None:
        check_choice("format", self.format, (None, *FORMATS))
        check_choice("sample_by", self.sample_by, (None, *SAMPLE_BY))
        check_choice("quoted", self.quoted, (None, True, False))
        check_choice("on_error", self.on_error, ("raise", "skip"))
        check_count("max_row_bytes", self.max_row_bytes)
        check_count("open_files", self.open_files, optional=True)
        check_text(self.text, optional=True)
        if self.weight is not None and not 0 <= self.weight < math.inf:
            raise ValueError(f"weight must be a finite number of at least 0, not {self.weight!r}")
        if not self.retry_seconds > 0:
            raise ValueError(f"retry_seconds must be above 0, not {self.retry_seconds!r}")
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"encoding {self.encoding!r} is no text encoding that Python knows") from None

    @classmethod
    def from_hub(
        cls, name: str, config: str | None = None, split: str = "train", *, revision: str | None = None, **options: Any
    ) -> "Source":
        """The files of a Hub dataset, at one commit.

        Without `revision` that is the newest commit at the first start, and a saved state returns to it.
        `options` are those of `Source`; a token goes in `storage_options={"token": ...}`.
        """
        return cls(HubDataset(name, config, split, revision), **options)
