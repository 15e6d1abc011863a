"""How large Arrow's compressed batches say they are. pyarrow unpacks one whole, and does not tell that beforehand.

The numbers of the fields are those of Message.fbs and File.fbs in Arrow's format.
"""

import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..storage.content import check_expansion

Read = Callable[[int, int], Any]  # gives the bytes from a start to an end, or as many of them as there are

TAIL_BYTES = 10  # of the file format: the size of the index, and the magic again
_DICTIONARY, _BATCH = 2, 3
REMEDY = "write it again without compression or shared values"


class _Table:
    """Of FlatBuffers. Where it is broken, a struct.error is raised."""

    def __init__(self, data: Any, pointer: int = 0) -> None:
        self._data = data
        self._start = pointer + self._at("<I", pointer)

    def _at(self, kind: str, place: int) -> int:
        return int(struct.unpack_from(kind, self._data, place)[0])

    def place_of(self, field: int) -> int:
        """0 if it is absent."""
        fields = self._start - self._at("<i", self._start)
        offset = self._at("<H", fields + 4 + 2 * field) if 4 + 2 * field < self._at("<H", fields) else 0
        return offset and self._start + offset

    def number(self, field: int, kind: str) -> int:
        return (place := self.place_of(field)) and self._at(kind, place)

    def table(self, field: int) -> "_Table":
        return _Table(self._data, self.place_of(field))

    def structs(self, field: int, kind: str) -> list[tuple[int, ...]]:
        if not (place := self.place_of(field)):
            return []
        start = place + self._at("<I", place) + 4
        return list(struct.iter_unpack(kind, self._data[start:][: self._at("<I", start - 4) * struct.calcsize(kind)]))


def check_next_batch(label: str, read: Read, start: int) -> None:
    """With the dictionaries before it. A broken message is left to pyarrow, which says what is wrong."""
    kind, stored, unpacked = 0, 0, 0
    with suppress(struct.error):
        while kind != _BATCH:
            start += 4 * (read(start, start + 4) == b"\xff" * 4)  # early versions wrote no such mark
            if (size := struct.unpack("<i", read(start, start + 4))[0]) <= 0:
                return
            message, body = _Table(read(start + 4, start + 4 + size)), start + 4 + size
            kind, start = message.number(1, "<B"), body + max(0, message.number(3, "<q"))
            batch = message.table(2).table(1) if kind == _DICTIONARY else message.table(2)
            if kind in (_DICTIONARY, _BATCH) and batch.place_of(3):  # each compressed buffer begins with its size
                data = read(body, start)
                buffers = (at for at, length in batch.structs(2, "<qq") if length >= 8 and 0 <= at <= len(data) - 8)
                stored += len(data)
                unpacked += sum(max(0, struct.unpack_from("<q", data, at)[0]) for at in buffers)
                check_expansion(label, stored, unpacked, REMEDY)


def blocks_of(read: Read, size: int) -> list[list[tuple[int, int]]]:
    """Where the dictionaries, and the batches, start and end. It is for a file whose index pyarrow has accepted."""
    end = size - TAIL_BYTES
    footer = _Table(read(end - int.from_bytes(read(end, end + 4), "little"), end))
    return [[(at, at + head + body) for at, head, body in footer.structs(field, "<qi4xq")] for field in (2, 3)]
