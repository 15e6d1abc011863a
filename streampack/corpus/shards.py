"""Files with numbers such as train-00003-of-00008, which tell whether a set of them is whole, and the only one."""

import glob
import json
import re
from collections import defaultdict
from collections.abc import Container, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import NamedTuple

from ..errors import DataError, warn_once
from ..formats.kinds import PRESUMED_TEXT, format_by_name, stem_of
from ..source import Source
from ..storage.base import File
from .duplicate_files import held_twice
from .exclusion import is_excluded
from .expand_paths import Found
from .names import some

_SHARD = re.compile(r"(|.*\D)(\d{1,9})[-_.]?of[-_.]?(\d{1,9})(|\D.*)")
_NUMBERED = re.compile(r"(|.*\D)(\d{2,9})")
_HASH = re.compile("-[0-9a-f]{16,}")  # `push_to_hub` used to end each name with one
_MOST_SHARDS = 1 << 20


class _Series(NamedTuple):
    """What the names of a set's files share."""

    folder: str
    before: str
    after: str
    total: int


_Shards = dict[_Series, dict[int, list[File]]]  # by their numbers


def superseded(files: list[File]) -> list[File]:
    """`save_to_disk` does not delete the shards of an earlier export, but lists its own."""
    stale = []
    for state in (file for file in files if file.path.endswith("/state.json")):
        start = state.label.removesuffix("state.json") + "data-"
        shards = {file.label.rpartition("/")[2]: file for file in files if file.label.startswith(start)}
        with suppress(ValueError, LookupError, TypeError):
            if len(_by_series(shards.values())) > 1:
                listed = {entry["filename"] for entry in json.loads(state.read(0, 16 << 20))["_data_files"]}
                stale += [shards[name] for name in shards.keys() - listed if listed <= shards.keys()]
    return stale


def refuse_two_exports(files: Iterable[File], archive: str | None = None) -> None:
    exports = defaultdict(list)
    for series, shards in _by_series(files).items():
        exports[series._replace(total=0)].append((len(shards) >= series.total, series.total, shards))
        if twins := next((same for same in shards.values() if len(same) > 1), None):
            name = glob.escape(twins[1].label.rpartition("/")[2])
            raise held_twice(f"{twins[0].label} and {twins[1].label} are one shard of two exports", [name], archive)
    for series, found in exports.items():
        if len(found) > 1:
            *others, kept = (next(iter(shards.values()))[0].label for *_, shards in sorted(found))
            counts = " and ".join(f"{len(shards):,} of {total:,}" for _, total, shards in found)
            globs = [_with_number(glob.escape(label.rpartition("/")[2]), "*") for label in others]
            raise held_twice(
                f"{series.folder} holds several exports, with {counts} shards, such as {kept}", globs, archive
            )


def check_complete(source: Source, finds: list[Found], kept: Container[File]) -> None:
    """A few shards from the start are a part that someone chose. Any other incomplete set is likelier an accident."""
    patterns = {file: found for found in finds for file in found.files}
    every = _by_series(patterns)
    in_any_folder: dict[_Series, list[int]] = defaultdict(list)
    for series, shards in every.items():
        in_any_folder[series._replace(folder="")] += shards
    for series, shards in every.items():
        spread = in_any_folder[series._replace(folder="")]
        example = next((file for same in shards.values() for file in same if file in kept), None)
        if not example or len(shards) >= series.total or len(set(spread)) == len(spread) >= series.total:
            continue
        found, name = patterns[example], example.label.rpartition("/")[2]
        first = int(min(shards) > 0 and (series.total in shards or (0 not in shards and len(shards) == max(shards))))
        missing = [_with_number(name, at) for at in range(first, first + series.total) if at not in shards]
        if fnmatchcase(name, last := found.pattern.rpartition("/")[2]) and found.origin == "glob":
            missing = [each for each in missing if fnmatchcase(each, last)]
        if source.exclude:
            missing = [each for each in missing if not is_excluded(source, f"{series.folder}/{each}")]
        fact = (
            f"{series.folder} has {len(shards):,} of the {series.total:,} shards of a set, and lacks {some(missing)}."
        )
        is_start = max(shards) < first + len(shards) and 2 * len(shards) <= series.total
        if missing and not is_start and found.origin != "file":
            raise DataError(
                f"{fact} Their text would be left out of training. Finish the download or the export. To train on "
                "the shards that are there, pass Source(..., allow_missing_shards=True)."
            )
        if missing and len(patterns) > 1:
            warn_once(f"{fact} Only those {len(shards):,} are read.")
    _warn_of_gaps(file for found in finds if found.is_folder for file in found.files)


def _warn_of_gaps(files: Iterable[File]) -> None:
    """Without a total in the names nothing is certain, as many programs write no file for an empty shard."""
    numbers = defaultdict(set)
    for file in files:
        if match := _NUMBERED.fullmatch(stem_of(file.label)):
            numbers[match[1], len(match[2])].add(int(match[2]))
    for (start, digits), found in numbers.items():
        if (first := min(found)) <= 1 and len(found) < len(span := range(first, max(found) + 1)) <= 4 * len(found) / 3:
            missing = [f"{start}{at:0{digits}}" for at in span if at not in found]
            warn_once(f"the numbers of the files skip {some(missing)}. Check that the corpus is complete.")


def _by_series(files: Iterable[File]) -> _Shards:
    found: _Shards = defaultdict(lambda: defaultdict(list))
    for file in files:
        folder, _, name = file.label.rpartition("/")
        if "of" in name and (match := _SHARD.fullmatch(stem_of(name))):
            number, total = int(match[2]), int(match[3])
            is_title = format_by_name(name) == PRESUMED_TEXT and len(match[2]) < 4
            if number <= total <= _MOST_SHARDS and not is_title:  # as "psalm-3-of-150.txt" is
                found[_Series(folder, match[1], _HASH.sub("", match[4]), total)][number].append(file)
    return found


def _with_number(name: str, number: int | str) -> str:
    """The name of another shard of the same set."""
    match = _SHARD.fullmatch(name)
    assert match is not None
    written = f"{number:0{len(match[2])}}" if isinstance(number, int) else number
    return match[1] + written + _HASH.sub("-*", name[match.end(2) :])
