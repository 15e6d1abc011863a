"""A file's text from its start, as UTF-8 bytes, however it was compressed or encoded."""

import bz2
import codecs
import lzma
import re
import sys
from collections.abc import Iterator
from itertools import chain
from typing import Any

from isal import igzip_lib

from .._util.threads import pause
from ..errors import DamagedFileError, DataError, warn_once
from .base import STREAM_BYTES, UNKNOWN_SIZE, File

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

HEAD_BYTES = 8 << 10
ENCODING_REMEDY = "If the file has another encoding, name it, such as Source(..., encoding='cp1252')"

_CHUNK_BYTES = 256 << 10
_PACKED_CHUNK_BYTES = 64 << 10
_STEPS, _LEAST_STEP = 64, 4 << 10
_LEAST_CHUNK_BYTES = 64 << 10
_CORRUPT: Any = (OSError, igzip_lib.IsalError, lzma.LZMAError, zstd.ZstdError)
_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bzip2": rb"BZh\d(1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
}
_MARKS = [  # UTF-32 first: its little-endian mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
]


def check_not_pointer(file: File, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise DataError(f"{file.label} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")


def is_plain_utf8(file: File, head: bytes, encoding: str | None) -> bool:
    """Whether the stored bytes are the text itself, so that reading can start anywhere."""
    return not _compression(head) and _encoding(file, head, encoding) == "utf-8" and not _ends_lines_with_cr(head)


class Content:
    """Iterates once over chunks of bounded size, so that a decompression bomb is never unpacked whole.

    The chunks, and `stored_bytes` at each, are the same wherever the file is stored: they set the pace of reading.
    """

    def __init__(self, file: File) -> None:
        self._file = file
        self.stored_bytes = 0  # how much of the stored file the chunks so far came from
        self._given_bytes = 0  # in those chunks

    def stored_before(self, offset: float) -> float:
        """For a reader that lags behind the chunks: about how much of the stored file its first `offset` bytes took."""
        return offset * (self.stored_bytes / self._given_bytes)

    def unpacked(self) -> Iterator[bytes]:
        return self._given(self._unpacked())

    def _unpacked(self) -> Iterator[bytes]:
        head, chunks = peek(self._file.storage.stream(self._file), HEAD_BYTES)
        if not (compression := _compression(head)):
            return self._counted(chunks, STREAM_BYTES)
        if compression == "zstd":
            self._warn_of_long_window(head)
        # A decompressor does not say how much of its input it has used, so a small file goes in by small steps.
        step = _PACKED_CHUNK_BYTES if self._file.size == UNKNOWN_SIZE else max(_LEAST_STEP, self._file.size // _STEPS)
        return _joined(self._decompress(self._counted(chunks, min(step, _PACKED_CHUNK_BYTES)), compression))

    def text(self, encoding: str | None) -> Iterator[bytes]:
        head, chunks = peek(self._unpacked(), HEAD_BYTES)
        encoding = _encoding(self._file, head, encoding)
        if encoding != "utf-8":
            head, chunks = peek(self._transcode(chunks, encoding), HEAD_BYTES)
        chunks = filter(None, chain([next(chunks, b"").removeprefix(codecs.BOM_UTF8)], chunks))
        return self._given(_with_line_feeds(chunks) if _ends_lines_with_cr(head) else chunks)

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
        # The file classes of bz2 and lzma end in silence at a damaged second member, hence this loop.
        member: Any = None
        for data in chunks:
            while (member and not member.needs_input) or (data := data if member else data.lstrip(b"\0")):
                pause(0)
                member = member or _decompressor(compression)
                try:
                    unpacked, data = member.decompress(data, _CHUNK_BYTES), b""
                except _CORRUPT as error:
                    raise self._damaged(f"its {compression} data is corrupt ({error})") from error
                if member.eof:
                    member, data = None, member.unused_data
                if unpacked:
                    yield unpacked
        if member:
            raise self._damaged(f"the {compression} archive is truncated")

    def _damaged(self, cause: str) -> DataError:
        where = f"near byte {self.stored_bytes:,}"
        return DamagedFileError(f"{self._file.label}, {where}: {cause}. Download or write the file again.")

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
        has_window_byte = len(head) > 5 and head[0] == 0x28 and not head[4] & 0x20
        if has_window_byte and (window := 1 << (10 + (head[5] >> 3))) > 128 << 20 and self._file.size > 16 << 20:
            warn_once(
                f"{self._file.label} needs up to {window >> 20:,} MB of memory to unpack, as may each file that "
                "is open beside it. Source(open_files=...) sets how many are.",
                topic="zstd window",
            )


def peek(chunks: Iterator[bytes], size: int) -> tuple[bytes, Iterator[bytes]]:
    """The first `size` bytes, and all the chunks still."""
    first, rest = _gather(chunks, size)
    return first[:size], chain([first] if first else [], rest)


def _joined(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Small chunks joined, since each costs its reader a round of calls."""
    while True:
        data, chunks = _gather(chunks, _LEAST_CHUNK_BYTES)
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


def _compression(head: bytes) -> str | None:
    return next((name for name, signature in _SIGNATURES.items() if re.match(signature, head)), None)


def _decompressor(compression: str) -> Any:
    if compression == "gzip":
        return igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP)
    if compression == "zstd":
        longest = zstd.DecompressionParameter.window_log_max
        return zstd.ZstdDecompressor(options={longest: longest.bounds()[1]})
    return bz2.BZ2Decompressor() if compression == "bzip2" else lzma.LZMADecompressor()


def _encoding(file: File, head: bytes, named: str | None) -> str:
    check_not_pointer(file, head)
    marked = next((encoding for mark, encoding in _MARKS if head.startswith(mark)), None)
    encoding = codecs.lookup(marked or named or "utf-8").name.removesuffix("-sig")
    if encoding == "utf-8" and head.count(0) * 20 > len(head):
        raise DamagedFileError(
            f"{file.label}, line 1: NUL bytes, so this is no UTF-8 text. Leave a binary file out; for UTF-16 "
            "without a byte-order mark pass Source(..., encoding='utf-16-le'); for a table, name its format."
        )
    return encoding


def _ends_lines_with_cr(head: bytes) -> bool:
    return b"\n" not in head and b"\r" in head[: HEAD_BYTES - 1]


def _with_line_feeds(chunks: Iterator[bytes]) -> Iterator[bytes]:
    after_cr = False
    for chunk in chunks:
        if rest := chunk.removeprefix(b"\n") if after_cr else chunk:
            yield rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        after_cr = chunk.endswith(b"\r")
