"""What `PackedLoader.change` has set, and what that means for a job that is started again.

The script of such a job still has the values that the run began with. The state knows them, so it can tell that script,
which goes on with the changed values, from one that has been edited, which asks for a change of its own.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from ..config import Request
from ..order.phases import shares_of
from .diff import match_sources
from .records import LiveValues, SourceRecord, Weights
from .run import Run

_PAUSED = ((0, 0.0),)


def with_change(run: Run, weights: Mapping[str, Any] | None, size: int | None) -> LiveValues:
    """A source that `weights` does not name keeps its own."""
    live, request = run.record.live or LiveValues(), run.request
    if size is not None:
        live = replace(live, block_size=size, scripts_block_size=live.scripts_block_size or request.blocks.block_size)
    if weights is None:
        return live
    scripts = {
        listed.name: tuple((tokens, float(weight)) for tokens, weight in listed.source.schedule.items())
        for listed in request.sources
    }
    if unknown := [name for name in weights if name not in scripts]:
        raise ValueError(f"The dataset has no source called {unknown[0]!r}. Its sources are {list(scripts)}.")
    given = {name: ((0, float(weight)),) for name, weight in weights.items()}
    return replace(live, weights=(live.weights or scripts) | given, scripts_weights=scripts)


def describe(live: LiveValues) -> str:
    """With every digit, so that ranks can compare it."""
    weights = {name: dict(steps) if len(steps) > 1 else steps[0][1] for name, steps in live.weights.items()}
    found = [f"weights={weights}"] * bool(weights) + [f"block_size={live.block_size}"] * bool(live.block_size)
    return " and ".join(found) or "no change"


def still_in_force(live: LiveValues, request: Request, sources: Sequence[SourceRecord]) -> LiveValues:
    """Those for which this script has what the last one had. They then go by this one's names."""
    if live.scripts_block_size != request.blocks.block_size:
        live = replace(live, block_size=None, scripts_block_size=None)
    if not live.weights:
        return live
    matches = zip(sources, match_sources(sources, request.sources), strict=True)
    renamed = {listed.name: old.name for old, listed in matches if listed}
    names = {listed.name: renamed.get(listed.name, listed.name) for listed in request.sources}  # each with its old one
    scripts, weights = (
        {name: old.get(was, _PAUSED) for name, was in names.items()} for old in (live.scripts_weights, live.weights)
    )
    has_all = _read(live.scripts_weights) | _read(live.weights) <= set(names.values())
    asked = request.thresholds, [listed.weights for listed in request.sources]
    if has_all and shares_of([dict(schedule) for schedule in scripts.values()]) == asked:
        return replace(live, weights=weights, scripts_weights=scripts)
    return replace(live, weights={}, scripts_weights={})


def _read(weights: Weights) -> set[str]:
    return {name for name, schedule in weights.items() if any(weight for _, weight in schedule)}


def applied(live: LiveValues, request: Request) -> Request:
    """The request of a script that had these values."""
    if live.block_size:
        request = request.with_block_size(live.block_size)
    if live.weights:
        request = request.with_weights([dict(live.weights[listed.name]) for listed in request.sources])
    return request
