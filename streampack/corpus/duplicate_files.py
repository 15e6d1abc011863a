"""Finding out from their content that a source's files hold the same text twice."""

import glob
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import chain, combinations, islice

from .._util.threads import map_concurrently, report
from ..errors import DataError
from ..formats.fields import bytes_of
from ..formats.kinds import ARCHIVES, PRESUMED_TEXT
from ..formats.reader import Reader
from ..storage.base import File
from ..storage.fingerprints import digests_of, evenly, key_for
from ..storage.sharing import once_a_job
from .names import common_folder, name_in, shape_of

WHILE_RUNNING = "A run that has begun needs PackedDataset(..., allow_changes='files') with that."

_MOST_COMPARED = 256  # by their bytes. It is the same for every storage, since it decides which files are read.
_NUMBER = re.compile(r"[0-9a-f]{8,}|\d+")  # or a hash
_LEAST_SIZE = 32  # shorter files are alike by chance
_MOST_OPENED, _MOST_ALIKE = 24, 4  # for their first rows: in all, and of those whose names differ only in digits
_FIRST_BYTES, _FIRST_ROWS = 128 << 10, 2000
_LEAST_ROWS, _LEAST_BYTES = 3, 32 << 10  # two files may share less by chance


def held_twice(fact: str, globs: list[str], archive: str | None = None) -> DataError:
    """`archive` is the one that the files lie in."""
    globs = [f"{glob.escape(archive.rpartition('/')[2])}/**/{each}" for each in globs] if archive else globs
    later = "A run that has begun must unpack the archive for that." if archive else WHILE_RUNNING
    return DataError(
        f"{fact}. Their text would be trained on twice. Leave one out, as in Source(..., exclude={globs!r}). "
        f"{later} To read them all, pass Source(..., allow_copies=True)."
    )


def identical(files: Iterable[File], is_sequential: bool, doubtful: Container[File]) -> list[File]:
    """Of the files that have the same size and the same sample of bytes, all but the one with the plainest name."""
    by_size, by_content = defaultdict(list), defaultdict(list)
    for file in files:
        by_size[file.size].append(file)
    sizes = sorted((size for size, alike in by_size.items() if size >= _LEAST_SIZE and len(alike) > 1), reverse=True)
    # Copies in other folders have the same last name.
    in_order = (sorted(by_size[size], key=lambda file: file.label.rpartition("/")[::-1]) for size in sizes)
    compared = list(islice(chain.from_iterable(in_order), _MOST_COMPARED))
    for file, digest in digests_of(compared, is_sequential, sum(file.size for file in compared)).items():
        by_content[file.size, digest].append(file)
    sets = [sorted(same, key=lambda f: (f in doubtful, len(f.label))) for same in by_content.values() if len(same) > 1]
    if sum(len(by_size[size]) for size in sizes) > _MOST_COMPARED and 2 * sum(map(len, sets)) > _MOST_COMPARED:
        first, copy, *_ = sets[0]  # there will be many more than these
        raise held_twice(f"{copy.label} is a copy of {first.label}, as are most others", [_glob_for(copy, first)])
    return [file for same in sets for file in same[1:]]


def refuse_same_rows(formats: dict[File, str], open_reader: Callable[[File, str], Reader], options: str) -> None:
    """Another format, other shards, a filtered version and a sample from the top all begin as the original does."""
    files = _worth_opening([file for file, format in formats.items() if file.size and format not in ARCHIVES])

    def first_rows(file: File) -> set[bytes]:
        report(f"reading the start of {file.label}")
        with suppress(DataError):  # it is raised when the file has its turn
            return set(_first_rows(open_reader(file, formats[file])))
        return set()

    def find_pair() -> list[int]:
        rows = map_concurrently(first_rows, files, 16 if files[0].storage.remote else 1)
        for pair in combinations(range(len(files)), 2):
            one, other = (rows[at] for at in pair)
            # Text files that are read line by line may share a long licence.
            share = 0.95 if {formats[files[at]] for at in pair} & {"text", PRESUMED_TEXT} else 0.5
            size = _size(both := one & other)
            if (len(both) >= _LEAST_ROWS or size >= _LEAST_BYTES) and size >= share * min(_size(one), _size(other)):
                return list(pair)
        return []

    if len(files) > 1 and (pair := once_a_job(f"first rows {key_for(files, options)}", find_pair)):
        smaller, larger = sorted((files[at] for at in pair), key=lambda file: _size_of_series(file, formats))
        fact = f"{larger.label} and {smaller.label} begin with the same documents"
        raise held_twice(fact, [_glob_for(smaller, larger)])


def _size_of_series(file: File, files: Iterable[File]) -> int:
    series = _series_of(file)
    return sum(each.size for each in files if _series_of(each) == series)


def _series_of(file: File) -> tuple[str, str]:
    """Its folder, and its name without numbers."""
    folder, _, name = file.label.rpartition("/")
    return folder, _without_numbers(shape_of(name))


@lru_cache(4096)
def _without_numbers(shape: str) -> str:
    return _NUMBER.sub("0", shape)


def _worth_opening(files: list[File]) -> list[File]:
    """The first of each series of names. A few numbers may be versions, but many are the shards of one export."""
    by_series, by_shape, chosen = defaultdict(list), defaultdict(list), []
    for file in files:
        by_series[_series_of(file)].append(file)
    for (folder, name), own in by_series.items():
        by_shape[_without_numbers(folder), name].append(own)
    for folders in by_shape.values():
        alike = list(chain.from_iterable(folders))
        firsts = [own[0] for own in folders]
        chosen += next((few for few in (alike, firsts) if len(few) <= _MOST_ALIKE), firsts[:1])
    return evenly(chosen, _MOST_OPENED)


def _first_rows(reader: Reader) -> Iterator[bytes]:
    size = 0
    for row in map(bytes_of, islice(reader.first_rows(), _FIRST_ROWS)):
        yield from [row] * bool(row.strip())
        if (size := size + len(row)) >= _FIRST_BYTES:
            return


def _size(rows: set[bytes]) -> int:
    return sum(map(len, rows))


def _glob_for(file: File, other: File) -> str:
    """For the file with the other shards of its series, and not for the other file."""
    folder, slash, last = glob.escape(name_in(common_folder([file.label, other.label]), file.label)).rpartition("/")
    series = folder + slash + _NUMBER.sub(lambda found: "[0-9]*" if found[0].isdecimal() else "*", last)
    whole = glob.escape(file.label)
    globs = series, folder + slash + last, whole.removesuffix(last) + series.rpartition("/")[2]
    return next((each for each in globs if not fnmatchcase(f"/{other.label}", f"*/{each}")), whole)
