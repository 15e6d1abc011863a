"""Which members of an archive are data. They are sorted out, and their splits are told, as in a folder."""

from collections.abc import Callable, Container, Iterator

from .._util.threads import cached
from ..errors import DamagedFileError, warn_once
from ..formats.kinds import extension
from ..source import Source
from ..storage.archives import Member, members
from ..storage.base import File, Missing
from .exclusion import EXCLUDED, member_matcher
from .selection import Selection, is_suspect
from .splits import choose_split, has_split_word, warn_of_doubt

_FIRST_MEMBERS, _FIRST_BYTES = 32, 16 << 20

OnLeftOut = Callable[[str, str], None]  # takes a file's name and the reason
_Verdict = tuple[str | None, str]  # the format, or None and the reason


class MemberChooser:
    """A tar archive has no list of its members, and making one means reading all of it.

    So the first few members speak for the others with their extension. The whole list is made only when a member comes
    that is unlike those, or whose name may mean a split.
    """

    def __init__(self, archive: File, source: Source, on_left_out: OnLeftOut, holds_splits: bool) -> None:
        """Without `holds_splits`, a member that names no split belongs to the one that the archive was chosen for."""
        self._default = "train" if holds_splits else source.split or "train"
        self._archive, self._source, self._on_left_out = archive, source, on_left_out
        self._is_excluded = member_matcher(source)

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
        files, is_complete = self._list(is_short=extension(self._archive.label)[0] != "zip")  # a zip file has its list
        if is_complete:
            return self._sort_out(files), {}
        if any(has_split_word(file.path[len(self._archive.label) :]) for file in files) and self._source.split != "all":
            return {}, {}
        by_name, verdicts = self._sort_out(files), dict[tuple[str, bool], set[_Verdict]]()
        last = files[-1].path.rpartition(".")[0]  # its namesakes may not have been seen
        by_name = {
            name: verdict for name, verdict in by_name.items() if name.rpartition(".")[0] != last or len(files) == 1
        }
        for name in filter(self._is_ordinary, by_name):
            verdicts.setdefault(extension(name), set()).add(by_name[name])
        return by_name, {ending: found.pop() for ending, found in verdicts.items() if len(found) == 1}

    @cached
    def _all(self) -> dict[str, _Verdict]:
        files = self._list(is_short=False)[0]
        # What a guess has let in is read in any case, so its copies must not be.
        return self._sort_out(files, {file.path for file in files if (self._guess(file.path) or [None])[0]})

    def _list(self, is_short: bool) -> tuple[list[File], bool]:
        """The members, and whether they are all."""
        files: list[File] = []
        nowhere = Missing()
        try:
            for file, offset, _ in members(self._archive, self._source.max_row_bytes):
                if not self._is_excluded(file.path):
                    files.append(File(nowhere, file.path, file.size))
                    if is_short and (len(files) == _FIRST_MEMBERS or offset + file.size > _FIRST_BYTES):
                        return files, False
        except DamagedFileError:  # reading meets it again, after the members before it
            pass
        return files, True

    def _sort_out(self, files: list[File], preferred: Container[str] = ()) -> dict[str, _Verdict]:
        selection = Selection(files, self._source.format, label := self._archive.label)
        selection.sort_out(is_folder=True, preferred=preferred)
        names = {file: selection.names[file] for file in selection.kept}
        choice = choose_split(names, self._source.split, default=self._default, is_code=selection.is_code, is_part=True)
        if not has_split_word(label.rpartition("/")[2]):  # such a name has been judged with the source's other files
            warn_of_doubt(choice.doubtful)
        if any("/_delta_log/" in file.path for file in files):
            warn_once(f"{label} holds a Delta Lake table, and its old versions are read too. Unpack it to avoid that.")
        verdicts: dict[str, _Verdict] = {file.path: (selection.kept[file], "") for file in choice.kept}
        return {file.path: (None, reason) for file, reason in (selection.left_out | choice.left_out).items()} | verdicts
