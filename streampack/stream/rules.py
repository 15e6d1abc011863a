"""Order rules: the choices that turn files into batches, and that a release must therefore never alter.

A new run takes the newest rules. A run that began under older ones keeps them for good, and its states say so.
Everything in which the rules differ is a value here, so that no other code asks for their number.
"""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class OrderRules:
    """One version of those choices."""

    number: int
    paces_files: bool  # read on `Tracks` where the corpus allows it, and not by `Rotation`
    keeps_misreadings: bool  # train on held-out files, on markup and on doubled BOS and EOS, with a warning
    splits_prose: bool  # into sentences, for sentence pairs; otherwise each line is one
    open_files: Callable[[int, float], int]  # for a lane and a source, from the lanes and the source's share
    chunks_a_window: Callable[[float], int]  # a chunk's size as a part of a window, from its source's share
    stride_bytes: Callable[[int, int], int]  # the most that is read in a row from one file, by the lanes and the files
    staggers_below: float  # a source with a smaller share reaches each lane at another time


def _open_files_1(lanes: int, share: float) -> int:
    return max(16, 32 // lanes)


def _open_files_2(lanes: int, share: float) -> int:
    """A step's batch draws on all the lanes, so many lanes need only a few files each."""
    return max(1, round(share * min(32, max(4, 128 // lanes))))


def _chunks_1(share: float) -> int:
    return 128


def _chunks_2(share: float) -> int:
    """A rare source comes in small chunks, so that most windows have some of it."""
    return max(128, int(4 / share))


def _stride_bytes_1(lanes: int, files: int) -> int:
    return 0


def _stride_bytes_2(lanes: int, files: int) -> int:
    """The Hub counts a request for each file that a rank turns to. If those are many, it stays longer at each."""
    return 64 << 20 if lanes * files > 4096 else 0


RULES = {
    1: OrderRules(1, False, True, False, _open_files_1, _chunks_1, _stride_bytes_1, staggers_below=0.0),
    2: OrderRules(2, True, False, True, _open_files_2, _chunks_2, _stride_bytes_2, staggers_below=1 / 16),
}
NEWEST_RULES = RULES[max(RULES)]
