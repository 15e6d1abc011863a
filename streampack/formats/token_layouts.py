"""What the header of a token file, or an index beside it, says about its tokens."""

import io
import math
import struct
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from .._util.arrays import Array
from ..errors import DamagedFileError, DataError
from ..storage.base import UNKNOWN_SIZE, File
from ..storage.compression import compression_of
from ..storage.content import HEAD_BYTES, check_not_pointer
from .kinds import TOKEN_FILES, kind_by_content

NUMPY_MAGIC = b"\x93NUMPY"

_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLMC_TYPES = {struct.pack("<2i", 20240520, 1): "<u2", struct.pack("<2i", 20240801, 7): "<u4"}
_LLMC_HEADER_BYTES = 1024
_BY_WIDTH = {8: "int64", 4: "uint32", 2: "uint16"}
_PAGE = 2048  # entries of an index that are read at once
_LARGEST_ID = 1 << 20  # of any tokenizer in use
_FEWEST_TO_TELL = 8  # different ids
_AGAIN = "Download or write it again."


class SortedColumn(NamedTuple):
    """Ascending 64-bit numbers in an index, which may be too large to load."""

    file: File
    offset: int
    size: int
    top: int  # no number is larger

    def read(self, start: int, end: int) -> Array:
        values = np.frombuffer(self.file.read(self.offset + 8 * start, self.offset + 8 * min(end, self.size)), "<i8")
        if len(values) and (values[0] < 0 or values[-1] > self.top or (values[1:] < values[:-1]).any()):
            raise DamagedFileError(f"{self.file.label} is corrupt: its entries are out of order. {_AGAIN}")
        return values

    def between(self, low: int, high: int) -> tuple[int, Array]:
        """How many numbers are below `low`, and those from there to below `high`."""
        start, end, least, most = 0, self.size, 0, self.top
        for step in count():
            # Interpolation mostly hits the right page at once. Halving now and then bounds the worst case.
            share = 0.5 if step % 3 == 2 else (low - least) / max(1, most - least)
            first = max(start, min(start + int((end - start) * share) - _PAGE // 4, end - _PAGE))
            page = self.read(first, min(first + _PAGE, end))
            below = int(page.searchsorted(low))
            if below == 0 and first > start:
                end, most = first, int(page[0])
            elif below == len(page) and first + below < end:
                start, least = first + below, int(page[-1])
            else:
                break
        first, values = first + below, page[below:]
        while (end := first + len(values)) < self.size and not (len(values) and values[-1] >= high):
            values = np.append(values, self.read(end, end + max(_PAGE, len(values))))
        return first, values[: values.searchsorted(high)]


@dataclass(frozen=True)
class MegatronIndex:
    """A document is one sequence or several."""

    offsets: SortedColumn  # of the sequences, in bytes
    firsts: SortedColumn  # each document's first sequence
    width: int

    def starts(self, low: int, high: int) -> tuple[int, Array]:
        """How many documents start before the token `low`, and where those start that do so before `high`."""
        first, offsets = self.offsets.between(low * self.width, high * self.width)
        if self.firsts.size == self.offsets.size + 1:  # each is one, which spares a read
            return first, offsets // self.width
        before, sequences = self.firsts.between(first, first + len(offsets))
        return before, offsets[sequences - first] // self.width


@dataclass(frozen=True)
class DatatroveIndex:
    """It has each document's end."""

    ends: SortedColumn

    def starts(self, low: int, high: int) -> tuple[int, Array]:
        before, ends = self.ends.between(low, high)
        return (before + 1, ends) if low else (0, np.append(0, ends))


@dataclass(frozen=True)
class Layout:
    """Where a file's tokens lie."""

    dtype: np.dtype[Any]
    offset: int  # of the first, in bytes
    tokens: int
    index: MegatronIndex | DatatroveIndex | None = None  # without one, the separators tell where documents start
    row_length: int = 0  # of an array with several rows
    mask: File | None = None  # with a byte for each token, which is 0 if it is no target


def layout_of(file: File, dtype: str | None, vocabulary: int) -> Layout:
    """`dtype` is the user's, which must agree with what the file says."""
    head = file.read(0, HEAD_BYTES)
    check_not_pointer(file, head)
    if file.size == UNKNOWN_SIZE or not file.storage.has_ranges:
        raise DataError(f"{file.label} is a token file, and its server does not answer range requests. Download it.")
    if head.startswith(NUMPY_MAGIC):
        layout = _numpy(file, head)
    elif head[:8] in _LLMC_TYPES:
        layout = Layout(np.dtype(_LLMC_TYPES[head[:8]]), _LLMC_HEADER_BYTES, int.from_bytes(head[8:12], "little"))
    elif file.label.endswith(".bin") and (index := file.beside(".bin", ".idx")):
        layout = _megatron(index)
    elif file.label.endswith(".ds"):
        layout = _datatrove(file, head, dtype, vocabulary)
    else:
        layout = _bare(file, head, dtype, vocabulary)
    if dtype and np.dtype(dtype).itemsize != layout.dtype.itemsize:
        raise DataError(f"{file.label} says that its ids are {layout.dtype.name}, and not {dtype}. Leave dtype= out.")
    source = "index" if layout.index else "metadata" if file.label.endswith(".ds") else "header"
    _check_size(file, layout.offset + layout.tokens * layout.dtype.itemsize, f"its {source}")
    return layout


def _check_size(file: File, expected: int, source: str) -> None:
    if file.size != expected:
        cause = "it is truncated" if file.size < expected else "the two do not belong together"
        raise DamagedFileError(
            f"{file.label} has {file.size:,} bytes, but {source} calls for {expected:,}, so {cause}. {_AGAIN}"
        )


def _numpy(file: File, head: bytes) -> Layout:
    stream, library = io.BytesIO(head), np.lib.format
    try:
        is_first_version = library.read_magic(stream) == (1, 0)
        read_header = library.read_array_header_1_0 if is_first_version else library.read_array_header_2_0
        shape, is_by_columns, dtype = read_header(stream)
    except Exception as error:  # NumPy runs Python's own parser on it, and lets any of its errors out
        raise DamagedFileError(f"{file.label} has a NumPy header that is truncated or corrupt. {_AGAIN}") from error
    if dtype.kind not in "iu" or len(shape) not in (1, 2):
        raise DataError(
            f"{file.label} is an array of {dtype.name} with the shape {shape}, and token ids are whole numbers in one "
            "or two dimensions. Leave it out with Source(exclude=...)."
        )
    if is_by_columns:
        raise DataError(f"{file.label} is stored column by column. Save np.ascontiguousarray(array) instead.")
    return Layout(dtype, stream.tell(), math.prod(shape), row_length=shape[1] if len(shape) == 2 else 0)


def _megatron(index: File) -> Layout:
    header = index.read(0, HEAD_BYTES)
    check_not_pointer(index, header)
    magic, version, code, sequences, entries = _MEGATRON_HEADER.unpack_from(header.ljust(_MEGATRON_HEADER.size, b"\0"))
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES:
        raise DamagedFileError(f"{index.label} is truncated, or is no Megatron index of token ids. {_AGAIN}")
    dtype, offsets_at = np.dtype(_MEGATRON_TYPES[code]), _MEGATRON_HEADER.size + 4 * sequences
    firsts_at = offsets_at + 8 * sequences
    _check_size(index, firsts_at + 8 * entries, "its header")
    last_length = int.from_bytes(index.read(offsets_at - 4, offsets_at), "little")
    last_offset = int.from_bytes(index.read(firsts_at - 8, firsts_at), "little")
    size = last_offset + last_length * dtype.itemsize if sequences else 0
    columns = SortedColumn(index, offsets_at, sequences, size), SortedColumn(index, firsts_at, entries, sequences)
    return Layout(dtype, 0, size // dtype.itemsize, MegatronIndex(*columns, dtype.itemsize))


def _datatrove(file: File, head: bytes, dtype: str | None, vocabulary: int) -> Layout:
    index, metadata, mask = (file.beside(".ds", f".ds.{ending}") for ending in ("index", "metadata", "loss"))
    if metadata:
        try:
            first, second, *_ = metadata.read(0, HEAD_BYTES).decode().splitlines()
            layout = Layout(np.dtype(_BY_WIDTH[int(first.rpartition("|")[2])]), 0, int(second))
        except (ValueError, KeyError):  # early releases wrote no width
            metadata = None
    if index:
        last = int.from_bytes(index.read(max(0, index.size - 8), index.size), "little")
    if not metadata:
        has_width = index and file.size in (2 * last, 4 * last)
        layout = _bare(file, head, _BY_WIDTH[file.size // last if last else 2] if has_width else dtype, vocabulary)
    if index:
        if index.size % 8 or last < layout.tokens:
            raise DamagedFileError(f"{index.label} ends before the tokens do, so it is truncated. {_AGAIN}")
        layout = replace(layout, tokens=last, index=DatatroveIndex(SortedColumn(index, 0, index.size // 8, last)))
    if mask:
        _check_size(mask, layout.tokens, "the number of tokens")
    return replace(layout, mask=mask)


def _bare(file: File, head: bytes, dtype: str | None, vocabulary: int) -> Layout:
    """Nothing but ids. Almost any bytes can be read as such, so a sample has to look like them."""
    kind = kind_by_content("", head, None)
    if packing := compression_of(file.label, head):
        raise DataError(f"{file.label} is compressed with {packing}, and tokens are read in place. Unpack it first.")
    if kind and kind.signature and kind is not TOKEN_FILES:
        raise DataError(f"{file.label} is {kind.name}, and no file of token ids. Leave it out, or name its format=.")
    if len(head) > 64 and min(head) >= ord("\t") and "\ufffd" not in head.decode(errors="replace")[:-1]:
        raise DataError(f"{file.label} holds text, and no token ids. To train on it, pass Source(..., format='text').")
    if len(head) > 64 and max(head) == 1:
        raise DataError(
            f"{file.label} holds only zeros and ones, as OLMo's label masks do, which streampack does not read. To "
            "train on all tokens of the other files, leave it out with Source(exclude=...)."
        )
    likely = _likely_type(head, vocabulary)
    if dtype is None:
        lack = f", and no {'.idx' if file.label.endswith('.bin') else 'index'} lies beside it"
        raise DataError(
            f"{file.label} does not say how wide its token ids are: it has no header{lack}. If Megatron or datatrove "
            f"wrote it, fetch that file too. Otherwise pass the type that it was written with, which seems to be "
            f"Source(..., dtype={likely or 'uint16'!r})."
        )
    width = np.dtype(dtype).itemsize
    if likely and np.dtype(likely).itemsize != width:
        shown = np.frombuffer(head, np.dtype(dtype).newbyteorder("<"), min(6, len(head) // width)).tolist()
        raise DataError(
            f"{file.label} does not hold ids of the type {dtype}: they would begin with {shown}. "
            f"Pass Source(..., dtype={likely!r})."
        )
    if file.size % width:
        raise DamagedFileError(f"{file.label} ends inside an id of {width} bytes, so it is truncated. {_AGAIN}")
    return Layout(np.dtype(dtype).newbyteorder("<"), 0, file.size // width)


def _likely_type(head: bytes, vocabulary: int) -> str | None:
    """The widest that gives plausible ids. A narrower one does too, with zeros between them. None for too few ids."""
    for width, name in _BY_WIDTH.items():
        ids = np.unique(np.frombuffer(head, f"<u{width}", len(head) // width))
        if len(ids) and np.mean(ids < max(vocabulary, _LARGEST_ID)) > 0.75:
            return name if len(ids) >= _FEWEST_TO_TELL else None
    return None
