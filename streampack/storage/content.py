"""A file's text from its start, as UTF-8 bytes, however it was compressed or encoded."""

import codecs
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import msgspec

from .._util import limits
from ..errors import DamagedFileError, DataError, warn_once
from .base import STREAM_BYTES, UNKNOWN_SIZE, File
from .compression import CORRUPT, compression_of, decompress, zstd_window

HEAD_BYTES = 8 << 10
ENCODING_REMEDY = "If the file has another encoding, name it, such as Source(..., encoding='cp1252')"
NUL_RUN = bytes(8)
NUL_RUN_CAUSE = "a run of NUL bytes, as a crash or a broken download leaves behind. Download or write the file again"

_PACKED_CHUNK_BYTES = 64 << 10
_STEPS, _LEAST_STEP = 64, 4 << 10
_LEAST_CHUNK_BYTES = 64 << 10
# These decide which rows a `Head` has, so they never change.
_LEAST_PROBE, _MOST_PROBE, _PROBE_STEP, _MOST_EXPANSION = 64 << 10, 1 << 20, 4 << 10, 256
_MARKS = [  # UTF-32 first: its little-endian mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
]


class ReadSizes(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The sizes of a `Content`'s chunks, in bytes."""

    plain: int  # of a file that is not compressed
    packed_steps: int  # a compressed file goes to the decompressor in so many chunks,
    least_packed: int  # but in none smaller than this,
    most_packed: int  # and in none larger than this
    least_unpacked: int  # the decompressor's chunks are joined until they have this size
    most_unpacked: int | None = None  # None leaves these two to the decompressor
    most_unpacked_bzip2: int | None = None


class Head(NamedTuple):
    """The first rows of a file, which a split holds out."""

    share: float  # of the file's bytes
    offset: float  # the row in which that share ends belongs to it if more than this share of the row does


class HeadCounter:
    """Follows a reader's rows to the end of a `Head`. It goes by their sizes alone, however they are batched."""

    def __init__(self, content: "Content") -> None:
        self._content, self._passed = content, 0.0

    def count(self, sizes: Iterable[float]) -> int:
        """How many of the next rows belong to it. Past its end, their sizes are not asked for."""
        count, end = 0, self._content.held_bytes
        for size in sizes if self._passed < end else ():
            if self._passed + self._content.held.offset * size >= end:
                self._passed = math.inf
                break
            self._passed, count = self._passed + size, count + 1
        return count


class MeasuredFile(File):
    """A file with the means to tell which of its first rows are held out.

    That is a `Head`, or the sizes of reads in which `Content.stored_bytes` takes the steps that it took in release 0.2.
    """

    measure: Head | ReadSizes


def measured(file: File, measure: Head | ReadSizes | None) -> File:
    if measure is None:
        return file
    file = MeasuredFile(*file)
    file.measure = measure
    return file


def measure_of(file: File) -> Head | ReadSizes | None:
    return file.measure if isinstance(file, MeasuredFile) else None


def check_not_pointer(file: File, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise DataError(f"{file.label} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")


def check_expansion(what: str, stored: float, unpacked: float, remedy: str = "unpack it first") -> None:
    if unpacked > limits.FREE_BYTES + limits.EXPANSION * stored:
        raise DamagedFileError(
            f"{what}: {stored:,.0f} bytes unpack to {unpacked:,.0f} or more, which is over {limits.EXPANSION} times as "
            f"many. Only broken data, or data that keeps repeating itself, does that. If it is meant, {remedy}."
        )


def is_blank(chunk: bytes) -> bool:
    """Whether it has only blank lines. For text, its first bytes tell."""
    return chunk.isspace() and b"\n" in chunk


def too_blank(label: str) -> DamagedFileError:
    return DamagedFileError(
        f"{label} has more than {limits.BLANK_BYTES:,} bytes of blank lines one after another, so it is probably "
        "broken. Take those lines out."
    )


def is_plain_utf8(file: File, head: bytes, encoding: str | None) -> bool:
    """Whether the stored bytes are the text itself, so that reading can start anywhere."""
    return (
        not compression_of(file.label, head)
        and _encoding(file, head, encoding) == "utf-8"
        and not _ends_lines_with_cr(head)
    )


class Content:
    """Iterates once over chunks of bounded size, so that a decompression bomb is never unpacked whole.

    The chunks, and `stored_bytes` at each, are the same wherever the file is stored: they set the pace of reading.
    With given `ReadSizes` they also decide which rows are held out, so there they must never change.
    """

    def __init__(self, file: File) -> None:
        self._file = file
        usual = ReadSizes(STREAM_BYTES, _STEPS, _LEAST_STEP, _PACKED_CHUNK_BYTES, _LEAST_CHUNK_BYTES)
        self._sizes = measure if isinstance(measure := measure_of(file), ReadSizes) else usual
        self.held = measure if isinstance(measure, Head) else Head(0, 0)
        self._expansion = 1.0  # the bytes of content for each stored byte, at the file's start
        self.stored_bytes = 0  # how much of the stored file the chunks so far came from
        self._given_bytes = 0  # in those chunks

    def stored_before(self, offset: float) -> float:
        """For a reader that lags behind the chunks: about how much of the stored file its first `offset` bytes took."""
        return offset * (self.stored_bytes / self._given_bytes)

    @property
    def held_bytes(self) -> float:
        """Of the content, in the file's `Head`. It is known once the chunks have been asked for."""
        return math.inf if self.held.share >= 1 else self.held.share * self._file.size * self._expansion

    def unpacked(self) -> Iterator[bytes]:
        return self._given(self._unpacked())

    def head(self, size: int = HEAD_BYTES) -> bytes:
        """The first bytes, unpacked."""
        head = self._file.read(0, size)
        if not compression_of(self._file.label, head[:HEAD_BYTES]):
            return head
        return peek(Content(File(*self._file)).unpacked(), size)[0]  # with nothing to measure

    def _unpacked(self) -> Iterator[bytes]:
        head, chunks = peek(self._file.storage.stream(self._file), HEAD_BYTES)
        if not (compression := compression_of(self._file.label, head)):
            return self._counted(chunks, self._sizes.plain)
        if compression == "zstd":
            self._warn_of_long_window(head)
        if 0 < self.held.share < 1:
            chunks = self._probe(chunks, compression)
        # A decompressor does not say how much of its input it has used, so a small file goes in by small steps.
        sizes, size = self._sizes, self._file.size
        step = sizes.most_packed if size == UNKNOWN_SIZE else max(sizes.least_packed, size // sizes.packed_steps)
        packed = self._counted(chunks, min(step, sizes.most_packed))
        return _joined(self._decompress(packed, compression), sizes.least_unpacked)

    def _probe(self, chunks: Iterator[bytes], compression: str) -> Iterator[bytes]:
        """Find the expansion from all that a fixed number of stored bytes unpack to. Gives the chunks back."""
        size = min(max(_LEAST_PROBE, int(self.held.share * self._file.size)), _MOST_PROBE)
        while True:
            data, chunks = peek(chunks, size)
            if (expansion := _expansion_of(data, compression)) or len(data) < size or size >= _MOST_PROBE:
                self._expansion = expansion or 1.0
                return chunks
            size *= 2  # its first block is larger

    def text(self, encoding: str | None) -> Iterator[bytes]:
        head, chunks = peek(self._unpacked(), HEAD_BYTES)
        encoding = _encoding(self._file, head, encoding)
        if encoding != "utf-8":
            self._expansion *= len(head.decode(encoding, "replace").encode("utf-8", "replace")) / max(1, len(head))
            head, chunks = peek(self._transcode(chunks, encoding), HEAD_BYTES)
        chunks = filter(None, chain([next(chunks, b"").removeprefix(codecs.BOM_UTF8)], chunks))
        return self._given(self._unless_blank(with_line_feeds(chunks) if _ends_lines_with_cr(head) else chunks))

    def _unless_blank(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        run = 0
        for chunk in chunks:
            if (run := run + len(chunk) if is_blank(chunk) else 0) > limits.BLANK_BYTES:
                raise too_blank(self._file.label)
            yield chunk

    def _counted(self, chunks: Iterator[bytes], size: int) -> Iterator[bytes]:
        """The same bytes in chunks of exactly `size`, but for the last."""
        held = b""
        for chunk in chain(chunks, [b""]):
            held += chunk
            end = len(held) - len(held) % size if chunk else len(held)
            for start in range(0, end, size):
                self.stored_bytes += min(size, end - start)
                yield held[start : start + size]
            held = held[end:]

    def _given(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self._given_bytes += len(chunk)
            yield chunk

    def _decompress(self, chunks: Iterator[bytes], compression: str) -> Iterator[bytes]:
        most = self._sizes.most_unpacked_bzip2 if compression == "bzip2" else self._sizes.most_unpacked
        unpacked = 0
        try:
            for chunk in decompress(chunks, compression, most):
                check_expansion(self._file.label, self.stored_bytes, unpacked := unpacked + len(chunk))
                yield chunk
        except CORRUPT as error:
            raise DamagedFileError(
                f"{self._file.label}, near byte {self.stored_bytes:,}: its {compression} data is truncated or corrupt "
                f"({error}). Download or write the file again."
            ) from error

    def _transcode(self, chunks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
        decoder = codecs.getincrementaldecoder(encoding)("surrogatepass")
        line = 1
        for chunk in chain(chunks, [b""]):
            before = decoder.getstate()
            try:
                text = decoder.decode(chunk, final=not chunk)
            except UnicodeError as error:
                decoder.setstate(before)
                text = decoder.decode(chunk[: max(0, getattr(error, "start", 0) - len(before[0]))])
                yield text.encode("utf-8", "surrogatepass")
                line += text.count("\n")
                raise DamagedFileError(
                    f"{self._file.label}, line {line}: not valid {encoding}. {ENCODING_REMEDY}."
                ) from error
            line += text.count("\n")
            yield text.encode("utf-8", "surrogatepass")

    def _warn_of_long_window(self, head: bytes) -> None:
        if (window := zstd_window(head)) > 128 << 20 and self._file.size > 16 << 20:
            warn_once(
                f"{self._file.label} needs up to {window >> 20:,} MB of memory to unpack, as may each file that "
                "is open beside it. Source(open_files=...) sets how many are.",
                topic="zstd window",
            )


def _expansion_of(data: bytes, compression: str) -> float:
    """Without the bytes of a last block that is not whole, and so gives nothing."""
    fed = used = unpacked = 0

    def steps() -> Iterator[bytes]:
        nonlocal fed
        while fed < len(data):
            start, fed = fed, min(fed + _PROBE_STEP, len(data))
            yield data[start:fed]

    with suppress(*CORRUPT):
        for chunk in decompress(steps(), compression, 4 * _PROBE_STEP):
            used, unpacked = fed, unpacked + len(chunk)
            if unpacked > _MOST_EXPANSION * len(data):
                return _MOST_EXPANSION
    return min(unpacked / max(1, used), _MOST_EXPANSION)


def peek(chunks: Iterator[bytes], size: int) -> tuple[bytes, Iterator[bytes]]:
    """The first `size` bytes, and all the chunks still."""
    first, rest = _gather(chunks, size)
    return first[:size], chain([first] if first else [], rest)


def _joined(chunks: Iterator[bytes], least: int) -> Iterator[bytes]:
    """Small chunks joined, since each costs its reader a round of calls."""
    while True:
        data, chunks = _gather(chunks, least)
        if not data:
            return
        yield data


def _gather(chunks: Iterator[bytes], size: int) -> tuple[bytes, Iterator[bytes]]:
    """At least `size` bytes if there are so many, and the chunks after them. Damage waits until its turn comes."""
    data = b""
    try:
        while len(data) < size and (chunk := next(chunks, None)) is not None:
            data += chunk
    except DamagedFileError as error:
        if not data:
            raise
        return data, _failing(error)
    return data, chunks


def _failing(error: Exception) -> Iterator[bytes]:
    yield from ()
    raise error


def loosely_decoded(head: bytes, encoding: str | None) -> str:
    """A file's first bytes as text, for a look at what it holds."""
    return head.decode(_marked_encoding(head) or encoding or "utf-8", "replace").removeprefix("\ufeff")


def _marked_encoding(head: bytes) -> str | None:
    return next((encoding for mark, encoding in _MARKS if head.startswith(mark)), None)


def _encoding(file: File, head: bytes, named: str | None) -> str:
    check_not_pointer(file, head)
    encoding = codecs.lookup(_marked_encoding(head) or named or "utf-8").name.removesuffix("-sig")
    if encoding == "utf-8" and head.count(0) * 20 > len(head):
        raise DamagedFileError(_why_no_text(file, head))
    return encoding


def _why_no_text(file: File, head: bytes) -> str:
    for guess in ("utf-16-le", "utf-16-be"):
        if all(map(str.isprintable, (text := head.decode(guess, "ignore")).split())) and len(text.split()) > 1:
            return (
                f"{file.label} has many NUL bytes, as UTF-16 does. If it is that, pass Source(..., encoding={guess!r})."
            )
    if (start := head.find(NUL_RUN)) == head.find(0):
        line = head.count(b"\n", 0, start) + 1
        return f"{file.label}, line {line}: {NUL_RUN_CAUSE}."
    return f"{file.label} has many NUL bytes, so it is a binary file and no text. Leave it out."


def _ends_lines_with_cr(head: bytes) -> bool:
    return b"\n" not in head and b"\r" in head[: HEAD_BYTES - 1]


def with_line_feeds(chunks: Iterator[bytes]) -> Iterator[bytes]:
    after_cr = False
    for chunk in chunks:
        if rest := chunk.removeprefix(b"\n") if after_cr else chunk:
            yield rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        after_cr = chunk.endswith(b"\r")
