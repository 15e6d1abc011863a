"""Offsets and words, worked out from a fast engine's ids."""

from abc import abstractmethod
from collections.abc import Callable

import numpy as np

from .._util.arrays import Array, run_sums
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
        characters = np.frombuffer("".join(texts).encode("utf-32-le"), "<u4")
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
            for code in np.unique(characters[found == 0]).tolist():
                self._table[code] = self._find(chr(code))
            found = self._table.take(characters)
        return found


def any_in(flags: Array, lengths: Array) -> Array:
    """For each run: whether it has a flag that is set."""
    return run_sums(flags, lengths) > 0 if flags.any() else np.zeros(len(lengths), bool)
