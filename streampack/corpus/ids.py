"""Document ids."""

from typing import NamedTuple

import numpy as np

from .._util.arrays import Array

MOST_LATER_PARTS = 1 << 22
_FIRST_LATER_ID = 1 << 62


class DocumentIds(NamedTuple):
    """An id holds a part, numbered through all the sources of a run, and a place in that part.

    Parts that were added in mid-run have a range of ids of their own, so that the ids of the others stay as they were.
    """

    first_parts: int  # how many the run began with

    def encode(self, parts: Array, places: Array | int) -> Array:
        later = _FIRST_LATER_ID + places * MOST_LATER_PARTS + parts - self.first_parts
        return np.where(parts < self.first_parts, places * self.first_parts + parts, later)

    def decode(self, ids: Array) -> tuple[Array, Array]:
        """The parts and the places."""
        is_later = ids >= _FIRST_LATER_ID
        places, parts = np.divmod(
            ids - is_later * _FIRST_LATER_ID, np.where(is_later, MOST_LATER_PARTS, self.first_parts)
        )
        return parts + is_later * self.first_parts, places
