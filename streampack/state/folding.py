"""Keeping a run's record small, however often the run changes.

A lane goes on from its newest bookmark, so old phases are never built again. Two things are still asked of them: how
many tokens they had, and how a row was tokenized that still waits in a backlog. Neither depends on the weights. So old
specs that differ only in weights and block size are *folded* into one, with a short list of their stretches of slots.
The phases keep their numbers, and all ranks fold alike.
"""

from msgspec.structs import replace

from ..order.phases import Stretch
from .records import RunRecord, SpecRecord

_KEPT = 32  # specs that stay whole, for `peek` and for bookmarks that lag behind


def folded(run: RunRecord, lanes: int) -> RunRecord:
    specs, folds = list(run.specs), list(run.folds)
    # After so many slots, each lane has a bookmark of a later phase.
    while len(specs) - len(folds) > _KEPT and specs[len(folds) + 1].first_slot + lanes <= specs[-1].first_slot:
        spec = specs[len(folds)]
        stretch = Stretch(spec.first_slot, spec.settings.block_size, len(spec.thresholds))
        if folds and _shape(specs[len(folds) - 1]) == _shape(spec):
            del specs[len(folds)]
            *before, last = folds[-1]
            is_same_size = last.block_size == stretch.block_size
            ends = [last._replace(phases=last.phases + stretch.phases)] if is_same_size else [last, stretch]
            folds[-1] = (*before, *ends)
        else:
            folds.append((stretch,))
        into = specs[len(folds) - 1]
        sources = (  # what is left of the weights is whether the source was read
            replace(source, weights=(float(source.is_active or spec.reads(number)),))
            for number, source in enumerate(into.sources)
        )
        specs[len(folds) - 1] = replace(into, sources=tuple(sources), thresholds=(0,))
    return replace(run, specs=tuple(specs), folds=tuple(folds))


def _shape(spec: SpecRecord) -> object:
    return replace(spec.settings, block_size=0), [replace(source, weights=()) for source in spec.sources]
