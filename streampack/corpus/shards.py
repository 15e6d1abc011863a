"""Files with numbers such as train-00003-of-00008, which tell whether a set of them is whole, and the only one."""

import glob
import json
import re
from collections import defaultdict
from collections.abc import Container, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

from ..errors import DataError, warn_once
from ..formats.kinds import PRESUMED_TEXT, format_by_name, stem_of
from ..source import Source
from ..storage.base import File
from .duplicate_files import held_twice
from .exclusion import is_excluded
from .expand_paths import Found
from .names import shape_of, some

_SHARD = re.compile(r"(?:|.*\D)(\d{1,9})[-_.]?of[-_.]?(\d{1,9})(?:|\D.*)")
_NUMBERED = re.compile(r"(?:|.*\D)(\d{2,9})")
_HASH = re.compile("-[0-9a-f]{16,}")  # `push_to_hub` used to end each name with one
_MOST_SHARDS = 1 << 20


class _Series(NamedTuple):
    """What the names of a set's files share."""

    folder: str
    before: str
    after: str
    total: int | None  # None where the names do not tell


class Shards:
    """The numbered files among some, sorted into sets."""

    def __init__(self, files: Iterable[File]) -> None:
        found: dict[tuple[str, str, str], list[tuple[str, File]]] = defaultdict(list)
        for file in files:
            folder, _, name = file.label.rpartition("/")
            if match := _match(shape_of(name)):
                start, end = match.span(1)
                found[folder, name[:start], name[end : match.end()]].append((name[start:end], file))
        self._sets: dict[_Series, dict[int, list[File]]] = defaultdict(lambda: defaultdict(list))  # then by number
        for (folder, before, rest), members in found.items():
            total = re.search(r"\d+", rest)
            series = _Series(
                folder, before, _HASH.sub("", rest[total.end() :]) if total else "", total and int(total[0])
            )
            for number, file in members:
                if series.total is None or int(number) <= series.total <= _MOST_SHARDS:
                    self._sets[series][int(number)].append(file)

    def refuse_two_exports(self, kept: Container[File], archive: str | None = None) -> None:
        exports = defaultdict(list)
        for series, every in self._sets.items():
            shards = [
                own for same in every.values() if series.total and (own := [file for file in same if file in kept])
            ]
            if twins := next((same for same in shards if len(same) > 1), None):
                name = glob.escape(twins[1].label.rpartition("/")[2])
                raise held_twice(f"{twins[0].label} and {twins[1].label} are one shard of two exports", [name], archive)
            if shards and series.total:
                exports[series[:3]].append((len(shards) >= series.total, series.total, len(shards), shards[0][0].label))
        for (folder, *_), found in exports.items():
            if len(found) > 1:
                *others, best = (label for *_, label in sorted(found))
                counts = " and ".join(f"{count:,} of {total:,}" for _, total, count, _ in found)
                globs = [_with_number(glob.escape(label.rpartition("/")[2]), "*") for label in others]
                raise held_twice(
                    f"{folder} holds several exports, with {counts} shards, such as {best}", globs, archive
                )

    def check_complete(self, source: Source, finds: list[Found], kept: Container[File]) -> None:
        """A few shards from the start are a part that someone chose. Other incomplete sets are likelier an accident."""
        in_any_folder, origins = defaultdict[tuple[object, ...], list[int]](list), dict[File, Found]()
        for series, shards in self._sets.items():
            in_any_folder[series[1:]] += shards
        for series, shards in self._sets.items():
            spread, total = in_any_folder[series[1:]], series.total or max(shards) + 1 - min(shards)
            if len(shards) >= total or len(set(spread)) == len(spread) >= total:
                continue
            if not (example := next((file for same in shards.values() for file in same if file in kept), None)):
                continue
            origins = origins or {file: found for found in finds for file in found.files}
            found, name = origins[example], example.label.rpartition("/")[2]
            # Without a total nothing is certain, as many programs write no file for an empty shard.
            if series.total is None and not (found.is_folder and min(shards) <= 1 and 4 * len(shards) >= 3 * total):
                continue
            first = int(min(shards) > 0 and (total in shards or len(shards) == max(shards)))
            missing = [_with_number(name, at) for at in range(first, first + total) if at not in shards]
            if fnmatchcase(name, last := found.pattern.rpartition("/")[2]) and found.origin == "glob":
                missing = [each for each in missing if fnmatchcase(each, last)]
            if source.exclude:
                missing = [each for each in missing if not is_excluded(source, f"{series.folder}/{each}")]
            fact = f"{series.folder} has {len(shards):,} of the {total:,} shards of a set, and lacks {some(missing)}."
            is_start = max(shards) < first + len(shards) and 2 * len(shards) <= total
            if missing and series.total and not is_start and found.origin != "file":
                raise DataError(
                    f"{fact} Their text would be left out of training. Finish the download or the export. To train on "
                    "the shards that are there, pass Source(..., allow_missing_shards=True)."
                )
            if missing and len(origins) > 1:
                warn_once(f"{fact} Only those {len(shards):,} are read.")


def superseded(files: list[File]) -> list[File]:
    """`save_to_disk` does not delete the shards of an earlier export, but lists its own."""
    stale, folders = [], defaultdict[str, dict[str, File]](dict)
    states = {file.label.rpartition("/")[0]: file for file in files if file.path.endswith("/state.json")}
    for file in files if states else ():
        folder, _, name = file.label.rpartition("/")
        if folder in states and re.fullmatch(r"data-\d+-of-\d+\.arrow", name):
            folders[folder][name] = file
    for folder, shards in folders.items():
        with suppress(ValueError, LookupError, TypeError):
            if len({name.rpartition("-")[2] for name in shards}) > 1:
                listed = {entry["filename"] for entry in json.loads(states[folder].read(0, 16 << 20))["_data_files"]}
                stale += [file for name, file in shards.items() if name not in listed and listed <= shards.keys()]
    return stale


@lru_cache(4096)
def _match(name: str) -> re.Match[str] | None:
    """Its first group is the file's number, and it ends before the extensions."""
    match = _SHARD.fullmatch(stem := stem_of(name))
    is_title = match and format_by_name(name) == PRESUMED_TEXT and len(match[1]) < 4  # as "psalm-3-of-150.txt" is
    return None if is_title else match or _NUMBERED.fullmatch(stem)


def _with_number(name: str, number: int | str) -> str:
    """The name of another shard of the same set."""
    match = _match(name)
    assert match is not None
    written = f"{number:0{len(match[1])}}" if isinstance(number, int) else number
    return name[: match.start(1)] + written + _HASH.sub("-*", name[match.end(1) :])
