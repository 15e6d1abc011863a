"""Offsets and words, worked out from a fast engine's ids."""

from abc import abstractmethod
from collections.abc import Callable
from itertools import accumulate, pairwise

import numpy as np

from .._util.arrays import Array
from .encoded import Encoded
from .engines import Engine, Tokenizers, by_either


class Detailed(Engine):
    """A fast engine with what `tokenizers` gives beside the ids. It raises ValueError if that cannot be worked out."""

    def __init__(self, fast: Engine, reference: Tokenizers) -> None:
        self._fast, self._reference, self.name = fast, reference, fast.name
        self.job_bytes = 256 << 10  # so that the arrays with an entry for each character stay in the CPU's cache

    def encode(self, texts: list[str]) -> Encoded:
        return self._fast.encode(texts)

    def encode_in_detail(self, texts: list[str]) -> Encoded:
        encoded = self._fast.encode(texts)
        if not len(encoded.ids):
            return self._reference.encode_in_detail(texts)
        sizes = np.fromiter(map(len, texts), np.int64, len(texts))
        characters = np.frombuffer(b"".join([text.encode("utf-32-le") for text in texts]), "<u4")
        is_odd = self._add_details(encoded, texts, characters, sizes)
        if not is_odd.any():
            return encoded
        return by_either(is_odd, self.encode_in_detail, self._reference.encode_in_detail, texts)

    @abstractmethod
    def _add_details(self, encoded: Encoded, texts: list[str], characters: Array, sizes: Array) -> Array:
        """Add the two columns, unless some texts do not allow it. Gives, for each text, whether it is such a one."""


class CharacterTable:
    """A number above 0 for each character. The reference is asked about each new one, so Unicode's version agrees."""

    def __init__(self, find: Callable[[str], int]) -> None:
        self._find, self._table = find, np.zeros(0x110000, np.uint8)

    def of(self, characters: Array) -> Array:
        found = self._table.take(characters)
        if not found.all():
            new = np.flatnonzero(found == 0)
            for code in np.unique(characters[new]).tolist():
                self._table[code] = self._find(chr(code))
            found[new] = self._table[characters[new]]
        return found


def with_gaps(values: Array, sizes: Array, last: int) -> Array:
    """The runs of these sizes, each after a 0, and with `last` more at the end. It is quicker than `np.insert`."""
    view, zero, width = values.data.cast("B"), bytes(values.itemsize), values.itemsize
    runs = [view[start * width : end * width] for start, end in pairwise(accumulate(sizes.tolist(), initial=0))]
    return np.frombuffer(bytearray(zero).join([b"", *runs, zero * (last - 1)]), values.dtype)


def as_offsets(starts: Array, ends: Array) -> Array:
    offsets = np.empty((len(starts), 2), np.int32)
    offsets[:, 0], offsets[:, 1] = starts, ends
    return offsets
