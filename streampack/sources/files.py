"""A corpus of files."""

import glob
from typing import Any

import numpy as np
import xxhash

from .._util.arrays import Array, starts_of
from .._util.threads import map_concurrently
from ..errors import DamagedFileError, DataError, warn_once
from ..formats.base import FileReader
from ..formats.delimited import DelimitedReader
from ..formats.json_rows import JsonReader
from ..formats.lines import TextLineReader
from ..formats.options import ReadOptions
from ..formats.paragraphs import ParagraphReader
from ..formats.running_text import PIECE_BYTES, RunningTextReader
from ..storage.base import UNKNOWN_SIZE
from .corpus import MOST_WEIGHED, Corpus, Identity, segment_size
from .discovery import Listing, extension
from .names import common_folder, name_in
from .plans import FilePlan
from .source import Source

_MOST_SURVEYED = 64  # with more files than this, planning goes by names and sizes
_MOST_READERS = 512
_TEXT_READERS: dict[str, type[FileReader]] = {
    "document": RunningTextReader,
    "paragraph": ParagraphReader,
    "line": TextLineReader,
}


class FileCorpus(Corpus):
    """A corpus whose parts are files. A plain file is cut into ranges of bytes; most others are one segment."""

    listing: Listing

    def __init__(self, source: Source, options: ReadOptions, listing: Listing, plan: FilePlan | int) -> None:
        """`plan` is the one that a run made of these files earlier, or else the `buffer_bytes` to make one for."""
        self.source, self.options, self.listing, self._given_plan = source, options, listing, plan
        self.files, self.formats, self.revision = listing.files, listing.formats, listing.revision
        self.remote = any(file.storage.remote for file in self.files)
        labels = [file.label for file in self.files]
        self.label = labels[0] + (f" (and {len(labels) - 1:,} more files)" if len(labels) > 1 else "")
        self.sizes = np.array([abs(file.size) for file in self.files], np.int64)
        self.is_sized = all(file.size != UNKNOWN_SIZE for file in self.files)
        self.stored_bytes = int(self.sizes.sum())
        self.is_compressed = np.array([extension(label)[1] for label in labels])
        self._readers: dict[int, FileReader] = {}
        self._check(labels)

        formats = np.array(self.formats)
        self._step = plan.step if isinstance(plan, FilePlan) else segment_size(self.stored_bytes, plan)
        self._steps = np.full(len(labels), self._step)
        if options.sample_by == "document":
            self._steps[formats == "text"] = max(self._step, PIECE_BYTES)
        self.has_ranges = np.isin(formats, ["jsonl", "json", "text"]) & ~self.is_compressed
        self.has_ranges &= not source.sequential
        self.counts = np.where(self.has_ranges, -(-self.sizes // self._steps), self.sizes > 0)
        self._surveyed = plan.surveyed if isinstance(plan, FilePlan) else self._survey(formats)
        for part, weights in self._surveyed.items():
            self.counts[part], self.has_ranges[part] = len(weights), False
            if part in self._readers:
                self._readers[part].segments = len(weights)
        super().__init__(source, options, self.counts, self._weigh(self._surveyed))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_readers": {}}

    @property
    def total_weight(self) -> int:
        return int(self.sizes.sum())

    def likely_text_bytes(self) -> float:
        return int(np.where(self.has_ranges, self.sizes, 4 * self.sizes).sum())

    def kinds(self) -> list[str]:
        pairs = zip(self.formats, self.is_compressed.tolist(), strict=True)
        return [f"{format}, compressed" if is_compressed else format for format, is_compressed in pairs]

    def with_options(self, options: ReadOptions) -> Corpus:
        is_same = options == self.options or not {"json", "jsonl"} & set(self.formats)
        return self if is_same else FileCorpus(self.source, options, self.listing, self._given_plan)

    def plan(self, root: str) -> FilePlan:
        names = [name_in(root, file.label) for file in self.files]
        return FilePlan(names, [file.size for file in self.files], self.formats, self._step, self._surveyed)

    def way_on(self, part: int, error: DataError) -> str:
        ways = []
        if isinstance(error, DamagedFileError):
            ways.append("To keep the rows before the damage and skip the rest, pass Source(..., on_error='skip-file').")
        else:
            ways.append("If the cause passes, just resume from the last checkpoint.")
        ways.append(
            "A run that has begun can also go on once the file is replaced or removed, with "
            "PackedDataset(..., allow_changes='files'). If a good copy has the same size, give it another name."
        )
        if len(self.files) > 1:
            name = name_in(common_folder([file.label for file in self.files]), self.files[part].label)
            whole = name if sum(file.label.endswith(f"/{name}") for file in self.files) == 1 else self.files[part].label
            ways.append(f"Source(..., exclude=[{glob.escape(whole)!r}]) counts as removing it.")
        return " ".join(ways)

    def _access(self) -> tuple[Array, Array]:
        return self.has_ranges, ~self.has_ranges & (np.array(self.formats) != "parquet")

    def _check(self, labels: list[str]) -> None:
        if not self.sizes.any():
            raise DataError(f"{self.label} is empty. Check the path, and that the data has been written.")
        if empty := [labels[part] for part in np.flatnonzero((self.sizes == 0) & (np.array(self.formats) != "text"))]:
            warn_once(f"{len(empty):,} data file(s) are empty, such as {empty[0]}")
        if "text" in self.formats and callable(self.options.text):
            raise ValueError(
                f"text= is a function, but {labels[self.formats.index('text')]} is a text file and has no rows to "
                "give it. Pass a function that yields the texts as the source instead."
            )

    def _survey(self, formats: Array) -> dict[int, list[int]]:
        parts = np.flatnonzero(self.sizes).tolist()
        if len(self.files) > _MOST_SURVEYED:
            # Only .json leaves the layout open. The first such file speaks for all; a wrong guess costs time alone.
            doubtful = np.flatnonzero((formats == "json") & (self.counts > 1)).tolist()
            are_whole = doubtful and self.reader(doubtful[0]).survey()
            return {part: [int(self.sizes[part])] for part in doubtful} if are_whole else {}
        damage: list[DataError] = []

        def survey(part: int) -> list[int] | None:
            try:
                return self.reader(part).survey()
            except DataError as error:
                if self.passes_over(error):
                    return None
                damage.append(self.with_way_on(part, error) if isinstance(error, DamagedFileError) else error)
                if self.remote:  # each further file could take as long to fail
                    raise damage[-1] from error
                return None

        found = map_concurrently(survey, parts, 16 if self.remote else 1)
        if damage:
            raise DataError("\n".join(map(str, damage))) from damage[0]
        return {part: weights for part, weights in zip(parts, found, strict=True) if weights}

    def _weigh(self, surveyed: dict[int, list[int]]) -> Array | None:
        if self.counts.sum() > MOST_WEIGHED and self.has_ranges.all():
            return None
        weights = np.repeat(self._steps, self.counts)
        firsts, filled = starts_of(self.counts), self.counts > 0
        weights[(firsts + self.counts - 1)[filled]] = (self.sizes - (self.counts - 1) * self._steps)[filled]
        for part, sizes in surveyed.items():
            weights[firsts[part] : firsts[part] + len(sizes)] = sizes
        return weights

    def reader(self, part: int) -> FileReader:
        """Readers are kept for what they have learnt of their files: a footer, or the first bytes."""
        if (reader := self._readers.get(part)) is None:
            if len(self._readers) >= _MOST_READERS:
                self._readers = {}
            file, format = self.files[part], self.formats[part]
            kind = _reader_class(format, self.options.sample_by)
            reader = kind(file, format, self.options, int(self.counts[part]), int(self._steps[part]))
            self._readers[part] = reader
        return reader

    def _identify(self) -> Identity:
        labels = [file.label for file in self.files]
        root = len(common_folder(labels))
        digest = xxhash.xxh3_64()
        for label, size, format in zip(labels, self.sizes.tolist(), self.formats, strict=True):
            digest.update(f"{label[root:].lstrip('/')}\0{size}\0{format}\0".encode("utf-8", "surrogatepass"))
        return Identity(digest.hexdigest(), f"{len(labels):,} files of {int(self.sizes.sum()):,} bytes")


def _reader_class(format: str, sample_by: str) -> type[FileReader]:
    if format == "parquet":  # pyarrow is slow to import
        from ..formats.parquet import ParquetReader

        return ParquetReader
    if format == "arrow":
        from ..formats.arrow import ArrowReader

        return ArrowReader
    if format == "text":
        return _TEXT_READERS[sample_by]
    return DelimitedReader if format in ("csv", "tsv") else JsonReader
