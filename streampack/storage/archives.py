"""The members of tar and zip archives, as files. Nothing is unpacked to disk, and no member's name becomes a path."""

import io
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import islice
from typing import IO, Any, NamedTuple

from .._util import limits
from .._util.threads import pause
from ..errors import DamagedFileError, warn_once
from .base import UNKNOWN_SIZE, File, RandomAccess, Sequential, Storage
from .content import Content, Head, check_expansion, check_not_pointer, measure_of, measured, peek

_HELD_BYTES = 1 << 20  # of each member, so that a look at its start does not use up the archive's stream
_LONGEST_ZIP_ENTRY = 200  # as a mean over the most members
_SAMPLED_MEMBERS = 100  # of a tar archive, before its number of members is guessed
_LONGEST_TAR_READ = 4 << 20
_MOST_TAR_PADDING = 66 << 10  # tar pads to 10 KB, or to 64 KB for a tape


class Member(NamedTuple):
    """A file in an archive. It is quick to read only until the next member is asked for."""

    file: File
    offset: int  # the unpacked bytes of the members before it
    stored: Callable[[float], float]  # about how much of the stored archive lies before a byte of this member


class _Entry(NamedTuple):
    """What the library for an archive's format tells of a member."""

    name: str
    size: int
    open: Callable[[], IO[bytes]]
    stored: Callable[[float], float]
    held: float  # the share of it that lies in the archive's `Head`, which may be below 0 or above 1


def members(archive: File, most_held: int) -> Iterator[Member]:
    """In the archive's own order. `most_held` limits the size of a zip file that lies in another archive."""
    offset = 0
    for index, entry in enumerate(_entries(archive, most_held)):
        pause(0)
        _check_members(archive.label, index + 1)
        if archive.size != UNKNOWN_SIZE:
            check_expansion(archive.label, archive.size, offset + entry.size)
        name = f"{archive.label}/{entry.name.removeprefix('./').lstrip('/')}"
        file = File(_MemberStorage(archive, index, entry, most_held), name, entry.size)
        if isinstance(measure := measure_of(archive), Head):
            measure = measure._replace(share=min(1.0, entry.held)) if entry.held > 0 else None
        yield Member(measured(file, measure), offset, entry.stored)
        offset += entry.size


def _check_members(label: str, count: int) -> None:
    if count > limits.MEMBERS:
        raise DamagedFileError(f"{label} has more than {limits.MEMBERS:,} members. Pack them into several archives.")


def held_in_memory(file: File, most: int) -> File:
    """For a format that is not read from start to end, as Parquet and zip are not. A file by itself needs nothing."""
    if isinstance(file.storage, _MemberStorage):
        if file.size > most:
            raise DamagedFileError(
                f"{file.label} can only be read from memory while it lies in an archive, and it is larger than "
                f"{most:,} bytes. Unpack the archive, or raise Source(max_row_bytes=...)."
            )
        file.storage.held_bytes = file.size
    return file


class _MemberStorage(Storage):
    """One member's bytes. Going back to earlier ones opens the archive again."""

    def __init__(self, archive: File, index: int, entry: _Entry, most_held: int) -> None:
        self._archive, self._index, self._entry, self._most_held = archive, index, entry, most_held
        self._handle: IO[bytes] | None = None
        self._head, self._position = b"", 0
        self.held_bytes = _HELD_BYTES

    def read(self, file: File, start: int, end: int) -> bytes:
        if len(self._head) < (wanted := min(file.size, self.held_bytes)):
            self._head += self._take(file, len(self._head), wanted)
        data = self._head[start:end]
        return data + self._take(file, start + len(data), end) if start + len(data) < end else data

    def _take(self, file: File, start: int, end: int) -> bytes:
        if start < self._position:
            self._entry = next(islice(_entries(self._archive, self._most_held), self._index, None))
            self._handle, self._position = None, 0
        with _explained(self._archive):
            self._handle = self._handle or self._entry.open()
            pieces = []
            while self._position < end:  # a little at a time, as `_TarStream` requires
                is_wanted = self._position >= start
                piece = self._handle.read(min((end if is_wanted else start) - self._position, _HELD_BYTES))
                if not piece:
                    raise DamagedFileError(f"{file.label} is truncated. Download or write the archive again.")
                self._position += len(piece)
                pieces += [piece] * is_wanted
        return b"".join(pieces)


def _entries(archive: File, most_held: int) -> Iterator[_Entry]:
    content = Content(archive)
    head, chunks = peek(content.unpacked(), 64)
    check_not_pointer(archive, head)
    with _explained(archive):
        if head.startswith((b"PK\3\4", b"PK\5\6")):
            yield from _of_zip(held_in_memory(archive, most_held), content.held_bytes)
        else:
            yield from _of_tar(archive, content, chunks)


class _ZipBytes(io.BufferedReader):
    """zipfile takes the list of members in one read, and makes an object of each before it says how many there are."""

    def __init__(self, archive: File) -> None:
        super().__init__(RandomAccess(archive), archive.storage.largest_read)
        self._label, self.is_listed = archive.label, False

    def read(self, size: int | None = -1) -> bytes:
        if self.is_listed:
            return super().read(size)
        _check_members(self._label, (size or 0) // _LONGEST_ZIP_ENTRY)
        _check_members(self._label, (data := super().read(size)).count(b"PK\1\2"))
        return data


def _of_zip(archive: File, held_bytes: float) -> Iterator[_Entry]:
    if archive.size == UNKNOWN_SIZE:
        raise zipfile.BadZipFile("the server does not tell its size, so its list of members cannot be found")
    zip_file = zipfile.ZipFile(handle := _ZipBytes(archive))
    handle.is_listed = True
    for info in sorted(zip_file.infolist(), key=lambda info: info.header_offset):

        def open(info: zipfile.ZipInfo = info) -> IO[bytes]:
            # zipfile would unpack the other methods without a bound on memory.
            if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise DamagedFileError(
                    f"{archive.label}/{info.filename} is encrypted, or compressed by another method than deflate. "
                    "Unpack the archive first."
                )
            return zip_file.open(info)

        def stored(offset: float, info: zipfile.ZipInfo = info) -> float:
            return info.header_offset + info.compress_size * offset / max(1, info.file_size)

        if not info.is_dir() and info.external_attr >> 28 != 0o12:  # that is a symbolic link
            held = (held_bytes - info.header_offset) / max(1, info.compress_size)
            yield _Entry(info.filename, info.file_size, open, stored, held)


class _TarStream(Sequential):
    """tarfile loads a header of any size, so a bomb could hide in one."""

    def read(self, size: int = -1) -> bytes:
        if size > _LONGEST_TAR_READ:
            raise tarfile.ReadError(f"a header of {size:,} bytes")
        return super().read(size)


class _Tar(tarfile.TarFile):
    """Counts the zeros since its last member. They mark its end, but joined archives go on after them."""

    zeros = 0
    has_gaps = False


class _CheckedHeader(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, tar: Any) -> Any:
        try:
            header = super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            kind = type(error).__name__
            if not (kind == "EOFHeaderError" or (kind == "EmptyHeaderError" and tar.zeros)):
                raise tarfile.ReadError(f"{error} at byte {tar.offset:,}") from None
            if (zeros := tar.zeros + tarfile.BLOCKSIZE) > _MOST_TAR_PADDING:
                raise tarfile.ReadError(f"a long run of NUL bytes before byte {tar.offset:,}") from None
            tar.zeros = zeros
            raise
        tar.has_gaps, tar.zeros = tar.has_gaps or bool(tar.zeros), 0
        return header


def _is_crowded(archive: File, count: int, stored: float) -> bool:
    """Whether it has too many members if it goes on as in its first stored bytes."""
    return archive.size != UNKNOWN_SIZE and count * archive.size > limits.MEMBERS * stored


@lru_cache(8)
def _refusal_ahead(archive: File, least: int) -> str | None:
    """Counts a tar archive's files, far quicker than tarfile. After `least` it stops if they thin out."""
    content, data, at, count = Content(File(*archive)), b"", 0, 0
    try:
        for chunk in content.unpacked():
            pause(0)
            data, at = data[at:] + chunk, max(0, at - len(data))
            last = len(data) - 512
            while at <= last:
                count += data[at + 156] == 48  # "0" marks a file
                size = int(data[at + 124 : at + 135], 8) if data[at] else 0
                at += 512 + (abs(size) + 511 & -512)
            _check_members(archive.label, count)
            if count > least and not _is_crowded(archive, 2 * count, content.stored_bytes):
                break
    except DamagedFileError as error:
        return None if error.__cause__ else str(error)  # corrupt data waits for its turn, after the rows before it
    except ValueError:  # a header that only tarfile can judge
        pass
    return None


def _of_tar(archive: File, content: Content, chunks: Iterator[bytes]) -> Iterator[_Entry]:
    label, count, may_look = archive.label, 0, not isinstance(archive.storage, _MemberStorage)
    stream: Any = _TarStream(chunks)
    tar: Any = _Tar(fileobj=stream, tarinfo=_CheckedHeader, ignore_zeros=True)  # reads on in joined tars
    while info := tar.next():
        tar.members.clear()  # or memory would grow with their number
        if tar.has_gaps:
            warn_once(f"{label} has NUL bytes between two members. Unless it was joined from several, some are lost.")
        if info.isfile():
            count += 1
            if may_look and count > _SAMPLED_MEMBERS and _is_crowded(archive, count, content.stored_before(tar.offset)):
                may_look = False
                if refusal := _refusal_ahead(archive, count):
                    raise DamagedFileError(refusal)

            def stored(offset: float, start: int = info.offset_data) -> float:
                return content.stored_before(start + offset)

            held = (content.held_bytes - info.offset_data) / max(1, info.size)
            yield _Entry(info.name, info.size, partial(tar.extractfile, info), stored, held)


@contextmanager
def _explained(archive: File) -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError) as error:
        raise DamagedFileError(
            f"{archive.label} is truncated, corrupt or no tar or zip archive ({error}). Download or write it again."
        ) from error
