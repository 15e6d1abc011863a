"""Telling files apart by a sample of their bytes. Which bytes those are is part of the state's format."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, groupby
from operator import itemgetter
from typing import TypeVar

import xxhash

from .._util.threads import map_concurrently, report
from .base import LONGEST_SPAN, UNKNOWN_SIZE, File, Span
from .disk import kept_open
from .sharing import once_a_job

T = TypeVar("T")

Fingerprints = tuple[str, ...]  # of the files that `_chosen` picks from a list, with "" for one that was not looked at

_MOST_FILES, _MOST_REMOTE_FILES = 2048, 256
_SAMPLE_BYTES = 8 << 20  # which the files share by their sizes
_LEAST_BYTES, _LEAST_SPANS = 6 << 10, 3
_THREADS, _LOCAL_SPANS_A_TASK = 16, 256
_SAVED_LENGTH = 5  # so one edited file in 65,536 keeps its fingerprint


def fingerprints_of(
    files: Sequence[File], is_sequential: bool, is_wanted: Callable[[File], bool] = lambda file: True
) -> Fingerprints:
    """What a state keeps of the content of these files. The cost has a limit, however many and large they are."""
    chosen = [files[at] for at in _chosen(len(files))]
    costly = [file for file in chosen if file.storage.remote and not file.storage.is_pinned]
    spared = set(costly) - set(evenly(costly, _MOST_REMOTE_FILES))
    wanted = [file for file in chosen if file not in spared and is_wanted(file)]
    found = digests_of(wanted, is_sequential, sum(max(0, file.size) for file in chosen))
    return tuple(found.get(file, "")[:_SAVED_LENGTH] for file in chosen)


def edited(before: Fingerprints, now: Fingerprints, count: int) -> set[int]:
    """The numbers of the files that differ, in a list of `count`."""
    triples = zip(_chosen(count), before, now, strict=False)
    return {at for at, old, new in triples if old[:1] == new[:1] and old != new}


def updated(before: Fingerprints, now: Fingerprints) -> Fingerprints:
    """With those that were lacking, or that were taken in another way."""
    return tuple(
        old if new[:1] in ("", old[:1]) else new for old, new in zip(before or now, now or before, strict=True)
    )


def digests_of(files: Sequence[File], is_sequential: bool, total_size: int) -> dict[File, str]:
    """Each begins with a letter for the way in which it was taken. Only those of one way can be compared."""
    found = {file: f"h{file.version}" for file in files if file.storage.is_pinned and file.version}
    spans = {
        file: _spans(file, total_size, is_sequential) for file in files if file.size and not file.storage.is_pinned
    }
    reads = [(file, span) for file in spans for span in spans[file]]
    key = key_for(spans, repr(list(spans.values())))
    digests = iter(once_a_job(f"samples {key}", lambda: _read_all(reads)) if reads else ())
    for file, own in spans.items():
        sample = {span: next(digests) for span in own}
        file.storage.read_log.keep_sample(file, sample)  # another rank may have done the reading
        way = "s" if own[-1][1] == file.size else "b"  # spread over the file, or only its beginning
        found[file] = way + xxhash.xxh3_64_hexdigest(" ".join(map(str, sample.values())).encode())
    return found


def key_for(files: Iterable[File], options: str) -> str:
    """Equal on the ranks that see the very same files, so that one can look into them for all."""
    facts = repr([(file.label, file.size, file.version) for file in files]) + options
    return xxhash.xxh3_128_hexdigest(facts.encode("utf-8", "surrogatepass"))


def evenly(items: Sequence[T], most: int) -> list[T]:
    return [items[at * len(items) // most] for at in range(most)] if len(items) > most else list(items)


def _chosen(count: int) -> list[int]:
    return evenly(range(count), _MOST_FILES)


def _spans(file: File, total_size: int, is_sequential: bool) -> list[Span]:
    """The start, the end, where compressed files and Parquet sum up all that is before, and some places between."""
    if file.size == UNKNOWN_SIZE:
        return [(0, LONGEST_SPAN // 4)]
    wanted = min(file.size, max(_LEAST_BYTES, _SAMPLE_BYTES * file.size // total_size))
    if is_sequential or not file.storage.has_ranges or file.size == min(wanted, LONGEST_SPAN):
        return [(0, min(wanted, LONGEST_SPAN))]
    count = max(_LEAST_SPANS, -(-wanted // LONGEST_SPAN))
    length = -(-wanted // count)
    starts = ((file.size - length) * number // (count - 1) for number in range(count))
    return [(start, start + length) for start in starts]


def _read_all(reads: list[tuple[File, Span]]) -> list[int]:
    def read(some: list[tuple[File, Span]]) -> list[int]:
        report(f"reading a sample of {some[0][0].label}")
        digests = []
        for file, own in groupby(some, itemgetter(0)):
            with kept_open:  # one file for each thread, since macOS allows a process only 256
                digests += [xxhash.xxh3_64_intdigest(file.read(*span)) for _, span in own]
        return digests

    step = 1 if any(file.storage.remote for file, _ in reads) else _LOCAL_SPANS_A_TASK
    tasks = [reads[at : at + step] for at in range(0, len(reads), step)]
    return list(chain.from_iterable(map_concurrently(read, tasks, _THREADS))) if len(tasks) > 1 else read(reads)
