"""A block for a batch that would have nothing to predict, since the mean of no losses is NaN."""

from bisect import bisect_right
from contextlib import closing
from dataclasses import replace
from itertools import islice

import numpy as np

from .._util.arrays import Columns
from .._util.randomness import key_of
from ..corpus.resources import Resources
from ..errors import DataError
from ..order.bookmarks import LaneId
from .phases import LaneWindows
from .rendering import TARGETS, TOKENS, Blocks, render
from .spec import StreamSpec

_WINDOW_BYTES = 16 << 10
_MOST_WINDOWS = 1000


def needed_count(spec: StreamSpec, fields: Columns) -> int:
    """Which of a batch's counts must not be 0. Without labels, the user makes targets of the tokens."""
    return TARGETS if spec.stages.labeler.predicts_next or "labels" in fields else TOKENS


def stand_in(spec: StreamSpec, pass_number: int, tokens: int, key: int) -> Blocks:
    """A random block of the mixture that holds after so many trained tokens. `spec` is that of the start of a pass.

    It comes from a small stream of its own, so it depends on no window that a resume would have to build again.
    """
    seed = key_of(spec.order.seed, "stand-in", pass_number, key)
    size = min(spec.order.buffer_bytes, _WINDOW_BYTES)
    order = replace(spec.order, shuffle=True, seed=seed, buffer_bytes=size, is_sample=True)
    lane = LaneId(pass_number, 0, 1, spec.thresholds[bisect_right(spec.thresholds, tokens) - 1])
    with closing(Resources(threads=1)) as resources:
        for window in islice(LaneWindows(replace(spec, order=order), lane, None, resources), _MOST_WINDOWS):
            for number in range(len(window.order)):
                block = render(spec, window.plan, window.order[[number]], seed, np.array([number]))
                if block.counts[0, needed_count(spec, block.fields)]:
                    return block
    raise DataError(
        "This dataset has nothing to predict: every label in a large sample of its blocks is -100, so the loss would "
        "be NaN. To see which tokens are targets, run `streampack inspect` with the same options."
    )
