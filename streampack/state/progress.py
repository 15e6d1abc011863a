"""How much of each source a whole run has had, from the tallies in its bookmarks."""

from collections.abc import Iterable

import numpy as np

from ..blocks.stats import SourceProgress
from ..order.bookmarks import Bookmark, next_block
from ..order.segments import ALL_READ
from .position import Position


def progress_at(position: Position, slot: int, bookmarks: Iterable[Bookmark]) -> dict[str, SourceProgress]:
    """Lanes that have no bookmark here are taken to be like the mean of the others."""
    spec, lanes, latest = position.run.spec, position.lanes or 1, dict[int, Bookmark]()
    for mark in sorted(bookmarks, key=lambda mark: (mark.phase, mark.window)):
        if mark.first_block < next_block(slot, mark.lane, lanes):
            latest[mark.lane] = mark
    totals = np.zeros((len(spec.sources), 2))
    for lane, mark in latest.items():
        totals[: len(mark.before)] += mark.tallies_at(next_block(slot, lane, lanes))
    scale = min(slot, lanes) / max(1, len(latest))
    earlier, found = [*position.history.tokens, *[0] * len(spec.sources)], {}
    for source, before, (tokens, epochs) in zip(spec.sources, earlier, (totals * scale).tolist(), strict=False):
        each_pass = spec.order.epochs if source.is_active else 0
        passed = source.groups[0].count.before(position.pass_number, each_pass, source.most_epochs).epochs
        found[source.name] = SourceProgress(before + round(tokens), passed + epochs / ALL_READ / lanes)
    return found | {
        listed.name: SourceProgress(0, 0.0) for listed in position.run.request.sources if listed.name not in found
    }
