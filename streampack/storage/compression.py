"""Unpacking compressed bytes, a bounded amount at a time."""

import bz2
import lzma
import re
import sys
from collections.abc import Iterator
from typing import Any

from isal import ISAL_VERSION, igzip_lib

from .._util.threads import pause
from .base import Sequential

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

EXTENSIONS = frozenset({"gz", "gzip", "zst", "zstd", "bz2", "xz", "lz4", "br"})
CORRUPT: Any = (EOFError, OSError, igzip_lib.IsalError, lzma.LZMAError, zstd.ZstdError)

_CHUNK_BYTES = 256 << 10
# A bzip2 block is read whole first, so only all its text together tells how far the file is read.
_BZIP2_BLOCK_BYTES = 2 << 20
_LONGEST_GZIP_HEADER = 1 << 20
_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bzip2": rb"BZh\d(1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    "lz4": rb"\x04\x22\x4d\x18",
}


def compression_of(name: str, head: bytes) -> str | None:
    """Goes by a file's first bytes. Brotli has no signature, so it goes by the name of a file that is no UTF-8."""
    if found := next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, head)), None):
        return found
    return "brotli" if name.lower().endswith(".br") and "\ufffd" in head.decode("utf-8", "replace")[:-1] else None


def decompress(chunks: Iterator[bytes], compression: str, most: int | None = None) -> Iterator[bytes]:
    """In chunks of at most `most` bytes, or by default of a size that suits the compression. Damage raises CORRUPT."""
    most = most or (_BZIP2_BLOCK_BYTES if compression == "bzip2" else _CHUNK_BYTES)
    if compression in ("lz4", "brotli"):
        return _with_pyarrow(chunks, compression, most)
    return (unpacked for _, unpacked in members(chunks, compression, most))


def describe_decompressors() -> str:
    return f"isal {ISAL_VERSION}, zstd {zstd.zstd_version}, reads of {_CHUNK_BYTES}"


def zstd_window(head: bytes) -> int:
    """The memory that unpacking a zstd file takes, or 0 if its first bytes do not say."""
    has_window_byte = len(head) > 5 and head[0] == 0x28 and not head[4] & 0x20
    return 1 << (10 + (head[5] >> 3)) if has_window_byte else 0


def _with_pyarrow(chunks: Iterator[bytes], compression: str, most: int) -> Iterator[bytes]:
    import pyarrow as pa  # it is slow to import

    stream = pa.CompressedInputStream(Sequential(chunks), compression)
    while data := stream.read(most):
        pause(0)
        yield data


def members(stored: Iterator[bytes], compression: str, most: int = _CHUNK_BYTES) -> Iterator[tuple[int, bytes]]:
    """As `decompress`, with the offset of the member, frame or stream that each chunk comes from."""
    fed = start = 0

    def counted() -> Iterator[bytes]:
        nonlocal fed
        for chunk in stored:
            fed += len(chunk)
            yield chunk

    # The file classes of bz2 and lzma end in silence at a damaged second member. pyarrow has no xz, refuses zstd's
    # long windows, and takes nearly three times as long for gzip. Hence this loop.
    member: Any = None
    chunks = counted()
    for data in chunks:
        while (member and not member.needs_input) or (data := data if member else data.lstrip(b"\0")):
            pause(0)
            if member is None:
                member, start = _decompressor(compression), fed - len(data)
                data = _with_whole_header(data, chunks) if compression == "gzip" else data
            unpacked, data = member.decompress(data, most), b""
            if member.eof:
                member, data = None, member.unused_data
            if unpacked:
                yield start, unpacked
    if member:
        raise EOFError("it ends too early")


def _decompressor(compression: str) -> Any:
    if compression == "gzip":
        return igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP)
    if compression == "zstd":
        longest = zstd.DecompressionParameter.window_log_max
        return zstd.ZstdDecompressor(options={longest: longest.bounds()[1]})
    return bz2.BZ2Decompressor() if compression == "bzip2" else lzma.LZMADecompressor()


def _with_whole_header(data: bytes, chunks: Iterator[bytes]) -> bytes:
    """isal takes a gzip header for corrupt if it has several optional fields and comes in two parts."""
    while len(data) < min(_header_size(data), _LONGEST_GZIP_HEADER) and (more := next(chunks, b"")):
        data += more
    return data


def _header_size(data: bytes) -> int:
    """Of a gzip member (RFC 1952). It is more than `len(data)` if the header goes on."""
    flags, size = int.from_bytes(data[3:4], "little"), 10
    if flags & 4:  # an extra field, after its length
        size += 2 + int.from_bytes(data[10:12], "little")
    for flag in (8, 16):  # a name and a comment, each ended by NUL
        if flags & flag:
            size = data.find(0, size) + 1 or max(size, len(data)) + 1
    return size + (flags & 2)  # a checksum
