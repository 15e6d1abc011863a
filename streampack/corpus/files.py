"""A corpus of files."""

import glob
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import unquote

import msgspec
import numpy as np
import xxhash

from .._util.arrays import Array, starts_of
from .._util.printing import counted
from .._util.threads import cached, map_concurrently, report
from ..errors import DamagedFileError, DataError, MissingColumnError, WrongKindError, warn_once
from ..formats.base import FileReader
from ..formats.fields import TRUNCATED
from ..formats.filters import Filter
from ..formats.json_keys import key_of_rows
from ..formats.kinds import ARCHIVES, PRESUMED_TEXT, SPLIT_ARCHIVE, TOKENS, extension, format_by_name, kind_by_content
from ..formats.options import Portion, ReadOptions, Side, SplitRule, Stripes, TextPlan
from ..formats.passages import PassageReader, StorySplitter
from ..formats.reader import Reader
from ..formats.rows import WholeRow
from ..source import Source
from ..storage import compression
from ..storage.base import UNKNOWN_SIZE, File, Missing
from ..storage.content import Content, Head, ReadSizes, loosely_decoded, measured
from ..storage.fingerprints import key_for
from ..storage.sharing import once_a_job
from .corpus import (
    LARGEST_SEGMENT,
    MOST_WEIGHED,
    SMALLEST_SEGMENT,
    Corpus,
    FilePlan,
    Identity,
    Later,
    range_size,
    segment_size,
    token_segment_size,
)
from .discovery import Listing
from .drift import FEW_DEPTHS, NO_DRIFT, SMALL_FILE, Drift, late_drift, measure_drift, poor_mixing
from .exclusion import EXCLUDED
from .held_out import HeldOut, stripe_scale
from .members import Neighbours
from .names import common_folder, name_in
from .readers import TEXT_FORMATS, Readers, no_rows_for_function

_MOST_SURVEYED = 64  # with more files than this, planning goes by names and sizes
_SEARCHED_FOR_ROWS = 256 << 10
_MOST_READERS = 512
_MOST_LEFT_OUT = 100


def text_plan_for(options: ReadOptions, formats: list[str], size: int) -> TextPlan:
    """The one for some files that are planned now."""
    return TextPlan() if {*TEXT_FORMATS, *ARCHIVES}.isdisjoint(formats) else options.text_plan.for_corpus(size)


class FileCorpus(Corpus):
    """A corpus whose parts are files. A plain file is cut into ranges of bytes; most others are one segment."""

    listing: Listing

    def __init__(self, source: Source, options: ReadOptions, listing: Listing, plan: FilePlan | int) -> None:
        """`plan` is the one that a run made of these files earlier, or else the `buffer_bytes` to make one for."""
        self.source, self.options, self.listing = source, options, listing
        self.files, self.formats, self.revision = listing.files, listing.formats, listing.revision
        self.remote = any(file.storage.remote for file in self.files)
        labels = [file.label for file in self.files]
        self.label = labels[0] + (f" (and {counted(len(labels) - 1, 'more file')})" if len(labels) > 1 else "")
        self.sizes = np.array([abs(file.size) for file in self.files], np.int64)
        self.is_sized = all(file.size != UNKNOWN_SIZE for file in self.files)
        self.stored_bytes = int(self.sizes.sum())
        self.is_compressed = np.array([extension(label, compression.EXTENSIONS)[1] for label in labels])
        self.has_tokens = TOKENS in self.formats
        self.may_hold_archives = any(
            format in ARCHIVES or not (format == TOKENS or format_by_name(label))
            for label, format in zip(labels, self.formats, strict=True)
        )
        self.may_hold_text_files = not {*TEXT_FORMATS, *ARCHIVES}.isdisjoint(self.formats)
        self.left_out_members: dict[str, dict[str, None]] = {}  # the first few, by the reason
        self._readers: dict[int, FileReader] = {}
        self._drift: list[Drift] = []  # once it is measured; corpora of the same files share the list
        self.neighbours = Neighbours(source, self.files, self.formats)
        self._check(labels, is_new=not isinstance(plan, FilePlan))

        formats = np.array(self._plain_formats())
        self._step = plan.step if isinstance(plan, FilePlan) else self._new_step(plan)
        self._steps = np.where(formats == TOKENS, token_segment_size(self.stored_bytes, self._step), self._step)
        self._text_plan = (
            plan.text if isinstance(plan, FilePlan) else text_plan_for(options, self.formats, self.stored_bytes)
        )
        if options.sample_by == "document" and not options.delimiter:
            passages = map(self._text_plan.passage_bytes_in, self.sizes[formats == "text"].tolist())
            self._steps[formats == "text"] = [max(self._step, size) for size in passages]
        self.has_ranges = np.isin(formats, ["jsonl", "json", "text", TOKENS]) & ~self.is_compressed
        self.has_ranges &= not source.sequential and (np.array(options.field is None) | (formats == "text"))
        self._may_have_ranges = self.has_ranges & (np.array([file.size for file in self.files]) > 0)
        self._planned = self.counts = np.where(self.has_ranges, -(-self.sizes // self._steps), self.sizes > 0)
        self._surveyed = plan.surveyed if isinstance(plan, FilePlan) else self._shared_survey(formats)
        for part, weights in self._surveyed.items():
            self.counts[part], self.has_ranges[part] = len(weights), False
            if part in self._readers:
                self._readers[part].segments = len(weights)
        is_long = self.has_ranges & (np.minimum(self._steps, self.sizes) > SMALLEST_SEGMENT)
        self.in_long_ranges = int(self.sizes[is_long].sum()) / self.stored_bytes
        super().__init__(source, options, self.counts, self._weigh(self._surveyed))

    def _new_step(self, buffer_bytes: int) -> int:
        assert self.stored_bytes is not None
        if self.options.filter:  # only a part of each range is kept
            return min(4 * segment_size(self.stored_bytes, buffer_bytes), LARGEST_SEGMENT)
        if self.has_tokens:
            return segment_size(self.stored_bytes, buffer_bytes)
        return range_size(self.stored_bytes, len(self.files), buffer_bytes)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_readers": {}}

    @property
    def total_weight(self) -> int:
        return super().total_weight if self.is_held_out else int(self.sizes.sum())

    @property
    def has_loss_masks(self) -> bool:
        return self.has_tokens and self.files[0].label.endswith(".ds") and bool(self.files[0].beside("", ".loss"))

    def likely_text_bytes(self) -> float:
        return (
            4 * self.total_weight
            if self.is_held_out
            else int(np.where(self.has_ranges, self.sizes, 4 * self.sizes).sum())
        )

    def kinds(self) -> list[str]:
        pairs = zip(self._plain_formats(), self.is_compressed.tolist(), strict=True)
        return [f"{format}, compressed" if is_compressed else format for format, is_compressed in pairs]

    def plan(self, root: str) -> FilePlan:
        names = [name_in(root, file.label) for file in self.files]
        return FilePlan(
            names, [file.size for file in self.files], self.formats, self._step, self._surveyed, self._text_plan
        )

    def sampled(self, what: str, look: Callable[[], str]) -> str:
        given = self.options.given_text, self.source.processor, *vars(self.options).values()
        # A function has another address in each process.
        options = [value if isinstance(value, str | int) else type(value).__name__ for value in given]
        key = f"{what} in {self.label} {self.identity} {options} {self.options.filter and self.options.filter.saved}"
        return str(once_a_job(key, partial(super().sampled, what, look)))

    @cached
    def can_be_mapped(self) -> Array:
        """For each segment: whether, by its name, it is a file that `formats.mapped` can share out."""
        # Joined rows, and the split of a run from release 0.2, need all the rows from the top.
        is_plain = not (self.source.join_rows or self.source.sequential or self.options.field)
        is_plain &= not (self.options.side and self.options.side.rule.reads)
        pairs = zip(self.files, self.formats, strict=True)
        is_json = [format in ("jsonl", "json") and bool(format_by_name(file.label)) for file, format in pairs]
        return np.repeat(self.is_compressed & is_json & is_plain & (self.sizes >= SMALL_FILE), self.counts)

    def drift(self) -> Drift:
        def look() -> str:
            return msgspec.json.encode(measure_drift(files, self.bare_reader)).decode()

        if not self._drift:
            files = self._sequential_files() if self.is_sized else []
            self._drift[:] = [msgspec.json.decode(self.sampled("drift", look), type=Drift) if files else NO_DRIFT]
        return self._drift[0]

    def warn_of_poor_mixing(self, drift: Drift, places: int, window_bytes: int, later: Later | None) -> None:
        def warn(drift: Drift) -> None:
            warn_once(poor_mixing(self.bare_reader(file, format), drift, places, [each.label for each, _ in files]))

        def look() -> None:
            found = once_a_job(key, lambda: msgspec.to_builtins(late_drift(self.bare_reader(file, format))))
            if (late := msgspec.convert(found, Drift)).is_sorted:
                warn(late)

        if not (drift.is_sorted or drift.seen < 1) or not (files := self._sequential_files()):
            return
        files.sort(key=lambda pair: pair[0].size)
        totals = np.cumsum([file.size for file, _ in files])
        file, format = files[np.searchsorted(totals, totals[-1] / 2)]  # half of the bytes are in files this large
        if file.size > max(drift.largest, drift.largest_mapped):
            places = 1  # the others are in smaller files
        # Text takes about four times its packed size.
        if places >= FEW_DEPTHS or file.size <= max(SMALL_FILE, window_bytes // 4):
            return
        if drift.seen:
            warn(drift)
        elif later:
            later(key := key_for([file], "late drift"), look)

    def _sequential_files(self) -> list[tuple[File, str]]:
        parts = np.flatnonzero(self._access()[1] & (self.counts == 1)).tolist()
        return [(self.files[at], self.formats[at]) for at in parts if not isinstance(self.files[at].storage, Missing)]

    def bare_reader(self, file: File, format: str) -> FileReader:
        """Of all the rows. The user's function may count its calls or remember rows, so this one never calls it."""
        text = WholeRow(None) if callable(self.options.given_text) else self.options.text
        options = replace(self.options, text=text, filter=None)
        return Readers(self.source, options, self.neighbours, lambda label, reason: None).open(file, format)

    def reader(self, part: int) -> Reader:
        reader = self.side_rows(part)
        if self.formats[part] not in (*TEXT_FORMATS, *ARCHIVES) or self.options.delimiter:
            return reader
        has_passages = self._text_plan.passage_bytes and self.options.sample_by == "document"
        return StorySplitter(PassageReader(reader) if has_passages else reader)

    def way_on(self, part: int, error: DataError) -> str:
        ways = []
        if isinstance(error, WrongKindError):
            ways.append("To skip such files, pass Source(..., on_error='skip-file').")
        elif isinstance(error, DamagedFileError):
            ways.append("To keep the rows before the damage and skip the rest, pass Source(..., on_error='skip-file').")
        elif not isinstance(error, MissingColumnError):
            ways.append("If the cause passes, just resume from the last checkpoint.")
        ways.append(
            "A run that has begun can also go on once the file is replaced or removed, with "
            "PackedDataset(..., allow_changes='files'). If that logs no change, give the new file another name."
        )
        if len(self.files) > 1:
            name = name_in(common_folder([file.label for file in self.files]), self.files[part].label)
            whole = name if sum(file.label.endswith(f"/{name}") for file in self.files) == 1 else self.files[part].label
            ways.append(f"Source(..., exclude=[{glob.escape(whole)!r}]) counts as removing it.")
        return " ".join(ways)

    def explain(self, part: int, fault: str, lacks_column: bool) -> str:
        file = self.files[part]
        # The reader itself names the key where it has parsed the row, and knows the column.
        if self.formats[part] in ("json", "jsonl") and not (self.options.field or "Source(..., field=" in fault):
            with suppress(DataError):
                start = loosely_decoded(Content(file).head(_SEARCHED_FOR_ROWS), self.options.encoding)
                if key := key_of_rows(start, self.options.text):
                    return f"{fault} If its rows are those under the key {key!r}, just pass Source(..., field={key!r})."
        if self.formats[part] in ("json", "jsonl", "csv", "tsv"):
            with suppress(DataError):
                kind = kind_by_content(file.label, Content(file).head(), self.options.encoding)
                if kind and kind.is_binary and kind.signature and self.formats[part] == format_by_name(file.label):
                    return f"{file.label} is {kind.name}, in spite of its name. {kind.advice}"
        return " ".join(filter(None, [fault, self._side_folder(part) if lacks_column else None]))

    def _side_folder(self, part: int) -> str | None:
        """Many corpora keep scores or other attributes in a folder beside their documents."""
        labels = [file.label for file in self.files]
        root = common_folder(labels)
        folders = [name_in(root, label).rpartition("/")[0].partition("/")[0] for label in labels]
        if not folders[part] or not (others := Counter(folder for folder in folders if folder != folders[part])):
            return None
        likely = "documents" if "documents" in others else others.most_common(1)[0][0]
        return (
            f"If the folder {folders[part]} holds no training text, narrow the source's path to "
            f"{root}/{likely or '*.*'}, or pass Source(..., exclude=[{folders[part]!r}])."
        )

    def _plain_formats(self) -> list[str]:
        return [{PRESUMED_TEXT: "text", SPLIT_ARCHIVE: "archive"}.get(format, format) for format in self.formats]

    def _note_left_out(self, label: str, reason: str) -> None:
        if len(labels := self.left_out_members.setdefault(reason, {})) < _MOST_LEFT_OUT:
            labels[label] = None
        if reason != EXCLUDED:
            warn_once(f"left out as {reason}: {label}, and any like it in archives", f"{reason} in {self.label}")

    def _access(self) -> tuple[Array, Array]:
        return self.has_ranges, ~self.has_ranges & (np.array(self.formats) != "parquet")

    def _check(self, labels: list[str], is_new: bool) -> None:
        if not self.sizes.any():
            raise DataError(f"{self.label} is empty. Check the path, and that the data has been written.")
        has_header = self.is_compressed | np.isin(self.formats, ["parquet", "arrow", *ARCHIVES])
        # datatrove writes an empty file for a task that had no documents.
        has_header |= (np.array(self.formats) == TOKENS) & np.array([not label.endswith(".ds") for label in labels])
        for part in np.flatnonzero((self.sizes == 0) & has_header).tolist() if is_new else ():
            error = DamagedFileError(f"{labels[part]} has no bytes, not even a header, so it is {TRUNCATED}.")
            if not self.passes_over(error):
                raise self.with_way_on(part, error)
        if empty := [labels[part] for part in np.flatnonzero((self.sizes == 0) & ~np.isin(self.formats, TEXT_FORMATS))]:
            warn_once(f"{len(empty):,} data file(s) are empty, such as {empty[0]}")
        texts = [label for label, format in zip(labels, self.formats, strict=True) if format in TEXT_FORMATS]
        if callable(self.options.given_text) and (named := [label for label in texts if format_by_name(label)]):
            raise ValueError(no_rows_for_function(named[0]))

    def _shared_survey(self, formats: Array) -> dict[int, list[int]]:
        """A look into each file from each rank would use up the Hub's rate limit."""
        if not all(file.storage.is_pinned for file in self.files):
            return self._survey(formats)
        options = [
            self.source.on_error,
            *(value for value in vars(self.options).values() if isinstance(value, str | int)),
        ]
        facts = [file.path for file in self.files], self.formats, self.counts.tolist(), options
        key = xxhash.xxh3_128_hexdigest(repr(facts).encode("utf-8", "surrogatepass"))
        return dict(once_a_job(f"survey {key}", lambda: list(self._survey(formats).items())))

    def _survey(self, formats: Array) -> dict[int, list[int]]:
        parts = np.flatnonzero((self.sizes > 0) | (formats == TOKENS)).tolist()
        if len(self.files) > _MOST_SURVEYED:
            # Only .json leaves the layout open. The first such file speaks for all; a wrong guess costs time alone.
            doubtful = np.flatnonzero((formats == "json") & (self.counts > 1)).tolist()
            are_whole = doubtful and self._reader_of_all(doubtful[0]).survey()
            return {part: [int(self.sizes[part])] for part in doubtful} if are_whole else {}
        damage: list[DataError] = []

        def survey(part: int) -> list[int] | None:
            report(f"reading the start of {self.files[part].label}")
            try:
                return self._reader_of_all(part).survey()
            except DataError as error:
                if self.passes_over(error):
                    return None
                is_of_file = isinstance(error, DamagedFileError | MissingColumnError)
                damage.append(self.with_way_on(part, error) if is_of_file else error)
                # Each further file could take as long to fail, or would ask for the same dtype.
                if self.remote or (formats[part] == TOKENS and not is_of_file):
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

    def with_options(self, options: ReadOptions) -> Corpus:
        other = FileCorpus(self.source, options, self.listing, self.plan(""))
        other._drift = self._drift
        return other

    def with_filter(self, filter: Filter | None) -> Corpus:
        """It shares all that grows with the number of files."""
        self.strata, self.identity  # noqa: B018
        other = copy(self)
        vars(other).update(options=replace(self.options, filter=filter), _readable=set(), _filtered=0)
        return other

    def _held_out(self, part: int, side: Side) -> HeldOut:
        file = self.files[part]
        label = unquote(file.label) if file.label.startswith(("http://", "https://")) else file.label
        return HeldOut.of(label.rpartition("/")[2], file.size, side, self._stripes(part, side.rule))

    def stripe_scale(self, share: float, side: Side, tolerance: float) -> float:
        parts = [part for part, file in enumerate(self.files) if file.size > 0]

        def files(scale: float) -> list[HeldOut]:
            scaled = replace(side, portion=Portion(share, scale))
            return [self._held_out(part, scaled) for part in parts]

        least = max((self._stripes(part, side.rule).least for part in parts), default=1)
        return stripe_scale(files, share, least, tolerance)

    def _stripes(self, part: int, rule: SplitRule) -> Stripes:
        format = self.formats[part]
        if format == "parquet":
            least = max(rule.parquet.least, self.files[part].size // rule.parquet_divisor)
            return Stripes(min(least, rule.parquet_cap), rule.parquet.spacing)
        if self.is_compressed[part]:
            return rule.compressed
        if format == "json":
            return rule.json
        if not self._may_have_ranges[part]:
            return rule.sequential
        is_in_pieces = format in TEXT_FORMATS and self.options.sample_by == "document" and not self.options.delimiter
        return rule.running_text if is_in_pieces else rule.lines

    def _measure(self, part: int) -> Head | ReadSizes | None:
        if (side := self.options.side) is None:
            return None
        held = self._held_out(part, side)
        return side.rule.reads or (Head(held.share, held.offset) if held.size > 0 else None)

    def _reader_of_all(self, part: int) -> FileReader:
        """Readers are kept for what they have learnt of their files: a footer, or the first bytes."""
        if (reader := self._readers.get(part)) is None:
            if len(self._readers) >= _MOST_READERS:
                self._readers = {}
            plan, side = self._text_plan, self.options.side
            plan = plan._replace(by_stories=plan.by_stories and (side is None or side.rule.by_stories))
            readers = Readers(self.source, replace(self.options, text_plan=plan), self.neighbours, self._note_left_out)
            reader = readers.open(
                measured(self.files[part], self._measure(part)),
                self.formats[part],
                int(self._planned[part]),
                int(self._steps[part] * self._may_have_ranges[part]),
            )
            self._readers[part] = reader
        return reader

    def _identify(self) -> Identity:
        labels = [file.label for file in self.files]
        root = len(common_folder(labels))
        digest = xxhash.xxh3_64()
        for label, size, format in zip(labels, self.sizes.tolist(), self._plain_formats(), strict=True):
            digest.update(f"{label[root:].lstrip('/')}\0{size}\0{format}\0".encode("utf-8", "surrogatepass"))
        return Identity(digest.hexdigest(), f"{len(labels):,} files of {int(self.sizes.sum()):,} bytes")
