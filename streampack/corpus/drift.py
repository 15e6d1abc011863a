"""Whether files that can only be read from their start are sorted inside, and how far a lane may skip into them.

Costs are counted in *effort*: the stored bytes of a local gzip file of JSON lines that take as long to pass over, which
is about 200 MB a second. They are never counted in seconds, since every rank must come to the same plan.
"""

import math
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import PurePosixPath

import numpy as np
from msgspec import Struct

from .._util.arrays import Array
from .._util.randomness import spread, uniform
from .._util.threads import report
from ..errors import DamagedFileError, MissingColumnError
from ..formats.base import FileReader
from ..formats.long_text import abridged
from ..formats.mapped import MappedJsonReader
from ..formats.reader import NOT_A_ROW, BadRow, RawRows, Reader, Segment
from ..storage.base import File
from .names import common_folder

FEW_DEPTHS = 8  # if fewer places of sorted files are read at once, a stretch of the run is no fair sample

_SHORT_PROBE, _LONG_PROBE, _AT_START, _DEEPEST = 16 << 20, 128 << 20, 512 << 20, 2 << 30  # in effort
_LATE_PROBE, _CLEAR_RATIO = 4 << 30, 1.5  # the effort of `late_drift`, and a ratio that chance all but never gives
_MOST_SHARERS = 8  # of a probe's effort, or with many sources it would see nothing
_MANY_MEMBERS, _LARGEST_MEMBER = 256, 4 << 20
SMALL_FILE = 256 << 10  # a window holds many smaller files whole; it is part of the plan
_REMOTE_EFFORT, _PARSING_EFFORT, _CODEC_EFFORT = 8, 4, {".xz": 8, ".bz2": 24}
_ROWS_A_FILE, _ROWS, _MOST_FILES, _EXCERPT = 256, 768, 16, 1024
_MANY_ROWS = 1 << 20
_PARTS, _BUCKET_BITS, _TRAITS, _CHANCE = 8, 8, 6, 0.7
_UNPACKERS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd --long=31", ".zstd": "zstd --long=31", ".bz2": "bzip2"}
_UNPACKERS |= {".xz": "xz", ".lz4": "lz4", ".br": "brotli"}


class Drift(Struct, frozen=True, omit_defaults=True):
    """What a look into some files found, and what follows for the plan. By default they are read from top to bottom."""

    ratio: float = 0.0  # as `_ratio` gives it; 0 if it was not measured
    is_sorted: bool = False  # whether that is more than chance gives
    seen: float = 1.0  # the share of a file that the look reached
    at_start: int = 0  # the stored bytes that a lane may pass over before its first row
    largest: int = 0  # the size of the largest file that it may enter below the top
    largest_mapped: int = 0  # and of the largest whose map it may wait for, as in `formats.mapped`
    has_members: bool = False  # if they are few, and may be sorted: whether each has many


NO_DRIFT = Drift()


def measure_drift(files: Sequence[tuple[File, str]], reader_of: Callable[[File, str], FileReader]) -> Drift:
    """It goes by the bytes of the files alone. Where that would take too long, local files are presumed sorted."""
    sizes, efforts = np.array([(file.size, file.size * _effort(file, format)) for file, format in files], float).T
    is_remote, is_few = any(file.storage.remote for file, _ in files), len(files) < FEW_DEPTHS
    sources = reader_of(*files[0]).options.sources
    short, long = (effort / min(sources, _MOST_SHARERS) for effort in (_SHORT_PROBE, _LONG_PROBE))
    # Many local files are entered later on even if nothing is known of them, so they are not worth a long look.
    left, samples, seen = long if is_few or is_remote else short, list[list[str]](), 1.0
    marks = (spread(0, _MOST_FILES) + 0.5) / _MOST_FILES * sizes.sum()
    for at in dict.fromkeys(np.searchsorted(np.cumsum(sizes), marks).tolist()):
        if efforts[at] > left and (samples or not is_few):
            seen = float(bool(samples))
            break
        seen, file = min(1.0, left / efforts[at]), files[at][0]
        samples.append(list(_rows(reader_of(*files[at]), seen * file.size)))
        if (left := min(left, short) - efforts[at]) <= 0 or sum(map(len, samples)) >= _ROWS:
            break
    (ratio, is_sorted), for_effort = _ratio(samples), sizes.sum() / efforts.sum()
    # A look misses an order by date, for one. So files are entered anyway where that adds only a few percent.
    is_cheap = for_effort == 1 and sizes.mean() >= SMALL_FILE
    at_start, largest = _AT_START * is_sorted, _DEEPEST * (is_sorted or is_cheap or (seen < 1 and not is_remote))
    is_mappable = sizes.max() >= SMALL_FILE
    mapped = (_AT_START if is_remote else _DEEPEST) * is_mappable
    may_need_members = is_mappable and is_few and (is_sorted or seen < 1)
    has_members = may_need_members and all(_has_many_members(reader_of(*each)) for each in files)
    bounds = int(at_start * for_effort / sources), int(largest * for_effort), int(mapped * for_effort / sources)
    return Drift(round(ratio, 2), is_sorted, round(float(seen), 4), *bounds, bool(has_members))


def late_drift(reader: FileReader) -> Drift:
    """Of one file that `measure_drift` had no time for. This takes far longer, so it can only lead to a warning."""
    file, effort = reader.file, _LATE_PROBE / min(reader.options.sources, _MOST_SHARERS)
    seen = min(1.0, effort / (file.size * _effort(file, reader.format)))
    ratio, is_sorted = _ratio([list(_rows(reader, seen * file.size))])
    return Drift(round(ratio, 2), is_sorted and ratio >= _CLEAR_RATIO, round(seen, 4))


def _has_many_members(reader: Reader) -> bool:
    if not isinstance(reader, MappedJsonReader):
        return False
    most = min(reader.file.size // _MANY_MEMBERS, _LARGEST_MEMBER)
    return (reader.first_member_size(most) or math.inf) <= most


def _effort(file: File, format: str) -> int:
    """Of each stored byte."""
    codec = _CODEC_EFFORT.get(PurePosixPath(file.label).suffix.lower(), 1)
    return max(codec, _REMOTE_EFFORT * file.storage.remote, _PARSING_EFFORT * (format not in ("jsonl", "text")))


def _rows(reader: Reader, stored: float) -> Iterator[str]:
    """Different rows from evenly spaced places in so many stored bytes."""
    marks = (np.arange(_ROWS_A_FILE) + 0.5) / _ROWS_A_FILE * stored
    with suppress(DamagedFileError, MissingColumnError):  # the run reports those, or skips them
        for batch in reader.read(Segment(0, 0)):
            report(f"looking whether {reader.label} is sorted")
            yield from _at_marks(batch, marks)
            if batch.stored > stored or (isinstance(batch.items, list) and isinstance(batch.items[-1], BadRow)):
                return  # the end of a row that is too long may be a terabyte away
            if batch.ordinals[-1] > max(_MANY_ROWS, batch.stored):
                return  # rows of under a byte only repeat each other, and take far more effort than their bytes say


def _at_marks(batch: RawRows, marks: Array) -> Iterator[str]:
    assert batch.stretch is not None
    _, before, after = batch.stretch
    if len(inside := marks[(before <= marks) & (marks < after)]):
        some = batch.select(np.unique(((inside - before) / (after - before) * len(batch.places)).astype(int)).tolist())
        rows = map(abridged, some.decode(some.items))
        yield from (str(row) for row in rows if row is not None and row is not NOT_A_ROW and type(row) is not BadRow)


def _ratio(samples: list[list[str]]) -> tuple[float, bool]:
    """How many times as far an eighth of a file is from the whole file as so many random rows of it would be.

    This is the root of the mean square between the parts over the total mean square, as in an analysis of variance. It
    comes with whether chance seldom gives so much.
    """
    if not (samples := [rows for rows in samples if len(rows) >= 4]):
        return 0.0, False
    between = total = parts = 0.0
    for rows in np.split(_traits(list(chain(*samples))), np.cumsum(list(map(len, samples)))[:-1]):
        rows, count = rows - rows.mean(0), min(_PARTS, max(2, len(rows) // 6))
        between += sum(len(part) * (part.mean(0) ** 2).sum() for part in np.array_split(rows, count))
        total, parts = total + (rows**2).sum() * (count - 1) / (len(rows) - 1), parts + count - 1
    ratio = math.sqrt(between / max(1e-9, total))
    return ratio, ratio > 1 + _CHANCE / math.sqrt(parts)


def _traits(texts: list[str]) -> Array:
    """For each text, its length and the few main ways in which its bytes differ from the others', all on one scale."""
    runs, lengths = np.array(list(map(_runs_of_bytes, texts))), np.log1p(list(map(len, texts)))
    runs -= runs.mean(0)
    main = uniform(0, np.arange(len(texts) * _TRAITS)).reshape(-1, _TRAITS) - 0.5
    for _ in range(4):  # this nears the principal components, at a small part of the cost of finding them all
        main, scales = np.linalg.qr(runs @ (runs.T @ main))
    main = main[:, np.abs(scales.diagonal()) > 1e-6]  # else rounding would decide
    # Lengths that differ by a few percent are no drift, however well they are sorted.
    return np.column_stack([main * len(texts) ** 0.5, lengths / max(0.3, lengths.std())])


def _runs_of_bytes(text: str) -> Array:
    """The roots of their shares, with the long runs in buckets. The middle of a text has the least boilerplate."""
    start = max(0, len(text) - _EXCERPT) // 2
    data = text[start : start + _EXCERPT].encode("utf-8", "replace").ljust(4)
    runs = np.ndarray(len(data) - 3, "<u4", data, strides=(1,)) * np.uint32(0x9E3779B1) >> 32 - _BUCKET_BITS
    buckets = np.append(np.frombuffer(data, np.uint8), runs + 256)
    return np.sqrt(np.bincount(buckets, minlength=256 + (1 << _BUCKET_BITS)) / len(buckets))


def poor_mixing(reader: FileReader, drift: Drift, places: int, labels: list[str]) -> str:
    """The warning for sequential files with these labels, which are like this one and are read at so few places."""
    where = "from top to bottom" if places <= 1 else f"at only {places} places at once"
    looked = "it" if drift.seen == 1 else f"its first {drift.seen:.1%}"
    found = (
        f"It is sorted inside: an eighth of {looked} is {drift.ratio:.1f} times as far from the whole as a random "
        "sample is. So the model sees one kind of text after another"
        if drift.is_sorted
        else f"A look at {looked} found no order, and the rest takes too long to reach. If it is sorted by topic, date "
        "or length, the model sees one kind of text after another"
    )
    remedy = _remedy(reader, labels)
    return f"{reader.label} can only be read from its start, so this run reads it {where}. {found}. {remedy}"


def _remedy(reader: FileReader, labels: list[str]) -> str:
    path, root = PurePosixPath(reader.label), PurePosixPath(common_folder(labels) or "/")
    has_lines = reader.format in ("jsonl", "text") or (isinstance(reader, MappedJsonReader) and reader.compression)
    if reader.file.storage.remote or not has_lines or not (unpacker := _UNPACKERS.get(path.suffix.lower())):
        return "Plain JSONL on a local disk can be read anywhere. Write the rows in that form, and start a new run."
    # In a folder beside the files' own, so that no source finds both.
    folder = root.with_name(f"{root.name}-unpacked") if root.name else root / "unpacked"
    source, old, new, target = (shlex.quote(str(each)) for each in (path, root, folder, folder / path.stem))
    command = f"mkdir -p {new} && {unpacker} -dc < {source} > {target}"
    if len(labels) > 1:
        step = f'mkdir -p {new}/"${{f%/*}}" && {unpacker} -dc < "$f" > {new}/"${{f%.*}}"'
        command = f"(cd {old} && find -L . -type f -name '*{path.suffix}' | while read -r f; do {step} || exit; done)"
    return (
        f"A plain file can be read anywhere. Start a new run with unpacked files in place of the {path.suffix} files. "
        f"This command makes them: {command}"
    )
