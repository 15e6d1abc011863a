"""Which members of an archive are data. They are sorted out, and their splits are told, as in a folder."""

from collections.abc import Callable, Container, Iterator
from contextlib import suppress

from .._util.threads import cached
from ..errors import DamagedFileError, DataError
from ..formats.kinds import ARCHIVES, extension
from ..source import Source
from ..storage.archives import Member, members
from ..storage.base import File, Missing
from ..storage.fingerprints import evenly
from .duplicate_files import WHILE_RUNNING
from .exclusion import EXCLUDED, member_matcher
from .names import common_folder, names_below
from .selection import Selection, is_suspect
from .set_aside import may_be_set_aside, set_aside
from .shards import Shards
from .splits import Choice, also_held_out, canonical, choose_split, has_held_out_word, has_split_word, warn_of_doubt

_FIRST_MEMBERS, _FIRST_BYTES = 32, 16 << 20
_MOST_NEIGHBOURS = 8  # archives, whose first members show what the names in the others mean

OnLeftOut = Callable[[str, str], None]  # takes a file's name and the reason
_Verdict = tuple[str | None, str]  # the format, or None and the reason


class Neighbours:
    """The other names in a source. They are looked up only when a member's name leaves a doubt."""

    def __init__(self, source: Source, files: list[File], formats: list[str]) -> None:
        self._source, self._files, self._formats = source, files, formats

    @cached
    def names(self) -> set[str]:
        formats = dict(zip(self._files, self._formats, strict=True))
        archives = [file for file, format in formats.items() if format in ARCHIVES]
        names = {"/" + file.label.rpartition("/")[2] for file, format in formats.items() if format not in ARCHIVES}
        for archive in archives[-1:] + evenly(archives[:-1], _MOST_NEIGHBOURS - 1):
            if not isinstance(archive.storage, Missing):
                selection = Selection(_list(archive, self._source, is_short=True)[0], None, archive.label)
                selection.sort_out(is_folder=True)
                names.update(selection.names[file] for file in selection.kept)
        return names


class MemberChooser:
    """A tar archive has no list of its members, and making one means reading all of it.

    So the first few members speak for the others with their extension. The whole list is made only when a member comes
    that is unlike those, or whose name may mean a split.

    Which members are chosen decides how the archive's rows are numbered, and so is part of the state's format. One that
    is unwanted for any further reason keeps its numbers, and gives no text.
    """

    def __init__(
        self, archive: File, source: Source, neighbours: Neighbours, on_left_out: OnLeftOut, holds_splits: bool
    ) -> None:
        """Without `holds_splits`, a member that names no split belongs to the one that the archive was chosen for."""
        self._default = "train" if holds_splits else source.split or "train"
        self._archive, self._source, self._on_left_out = archive, source, on_left_out
        self._is_excluded, self._neighbours = member_matcher(source), neighbours

    def chosen(self) -> Iterator[tuple[Member, str]]:
        """The members to read, with their formats."""
        is_empty = True
        for member in members(self._archive, self._source.max_row_bytes):
            format, reason = self._verdict(member.file.path)
            if format is None:
                self._on_left_out(member.file.path, reason)
            elif member.file.size:
                is_empty = False
                yield member, format
        if is_empty and self._source.split not in (None, "train", "all"):
            self._on_left_out(self._archive.label, f"without a member of the split {self._source.split!r}")
        elif is_empty and (reasons := sorted({reason for _, reason in self._all.values() if reason})):
            raise DamagedFileError(f"{self._archive.label} holds no data files. Its members are: {'; '.join(reasons)}.")

    def is_wanted(self, member: File) -> bool:
        """False for a chosen member that was set aside, or that the other names in the source show to be held out."""
        inner = member.path[len(self._archive.label) :]
        if (self._may_be_held_out(inner) or may_be_set_aside(inner)) and (reason := self._unwanted.get(member.path)):
            self._on_left_out(member.path, reason)
            return False
        return True

    def _may_be_held_out(self, name: str) -> bool:
        """An archive that is itself named as held out has been judged with the source's other files."""
        is_for_training = canonical(self._source.split or "train") == "train"
        return (
            is_for_training
            and has_held_out_word(name)
            and not has_held_out_word(self._archive.label.rpartition("/")[2])
        )

    @cached
    def _unwanted(self) -> dict[str, str]:
        selection, choice = self._all_sorted
        if selection.is_code:
            return {}
        names, reasons = {file: selection.names[file] for file in choice.kept}, {}
        if any(map(self._may_be_held_out, names.values())):
            reasons = also_held_out(names, self._neighbours.names)
            warn_of_doubt([file for file in choice.doubtful if file not in reasons])
        for aside in set_aside(names_below(common_folder([file.label for file in names]), names)):
            reasons |= dict.fromkeys(aside.files if aside.is_clear else (), aside.reason)
        return {file.path: reason for file, reason in reasons.items()}

    def _verdict(self, name: str) -> _Verdict:
        if self._is_excluded(name):
            return None, EXCLUDED
        return self._guess(name) or self._all[name]

    def _guess(self, name: str) -> _Verdict | None:
        by_name, by_extension = self._first
        return by_name.get(name) or (by_extension.get(extension(name)) if self._is_ordinary(name) else None)

    def _is_ordinary(self, name: str) -> bool:
        inner = name[len(self._archive.label) :]
        return not (has_split_word(inner) and self._source.split != "all") and not is_suspect(inner)

    @cached
    def _first(self) -> tuple[dict[str, _Verdict], dict[tuple[str, bool], _Verdict]]:
        files, is_complete = _list(self._archive, self._source, is_short=True)
        if is_complete:
            return _verdicts(*self._sort_out(files)), {}
        if any(has_split_word(file.path[len(self._archive.label) :]) for file in files) and self._source.split != "all":
            return {}, {}
        by_name, verdicts = _verdicts(*self._sort_out(files)), dict[tuple[str, bool], set[_Verdict]]()
        last = files[-1].path.rpartition(".")[0]  # its namesakes may not have been seen
        by_name = {
            name: verdict for name, verdict in by_name.items() if name.rpartition(".")[0] != last or len(files) == 1
        }
        for name in filter(self._is_ordinary, by_name):
            verdicts.setdefault(extension(name), set()).add(by_name[name])
        return by_name, {ending: found.pop() for ending, found in verdicts.items() if len(found) == 1}

    @cached
    def _all_sorted(self) -> tuple[Selection, Choice]:
        files = _list(self._archive, self._source, is_short=False)[0]
        # What a guess has let in is read in any case, so its copies must not be.
        return self._sort_out(files, {file.path for file in files if (self._guess(file.path) or [None])[0]})

    @cached
    def _all(self) -> dict[str, _Verdict]:
        return _verdicts(*self._all_sorted)

    def _sort_out(self, files: list[File], preferred: Container[str] = ()) -> tuple[Selection, Choice]:
        selection = Selection(files, self._source.format, label := self._archive.label)
        selection.sort_out(is_folder=True, preferred=preferred)
        names = {file: selection.names[file] for file in selection.kept}
        choice = choose_split(names, self._source.split, default=self._default, is_code=selection.is_code, is_part=True)
        if not self._source.allow_copies:
            Shards(choice.kept).refuse_two_exports(names, label)
            if any("/_delta_log/" in file.path for file in files):
                raise DataError(
                    f"{label} holds a Delta Lake table, whose old versions would be trained on too. Unpack it, and "
                    f"name the folder. {WHILE_RUNNING} To read every version, pass Source(..., allow_copies=True)."
                )
        return selection, choice


def _verdicts(selection: Selection, choice: Choice) -> dict[str, _Verdict]:
    verdicts: dict[str, _Verdict] = {file.path: (selection.kept[file], "") for file in choice.kept}
    return {file.path: (None, reason) for file, reason in (selection.left_out | choice.left_out).items()} | verdicts


def _list(archive: File, source: Source, is_short: bool) -> tuple[list[File], bool]:
    """The members, and whether they are all. A zip file has its list, so that is never cut short."""
    files: list[File] = []
    nowhere, is_excluded = Missing(), member_matcher(source)
    is_short &= extension(archive.label)[0] != "zip"
    with suppress(DamagedFileError):  # reading meets it again, after the members before it
        for file, offset, _ in members(archive, source.max_row_bytes):
            if not is_excluded(file.path):
                files.append(File(nowhere, file.path, file.size))
                if is_short and (len(files) == _FIRST_MEMBERS or offset + file.size > _FIRST_BYTES):
                    return files, False
    return files, True
