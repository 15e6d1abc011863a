"""The phases of a pass: stretches of slots in which the weights and the settings stay the same.

A phase begins where the user changed the run, and at each step of a weight schedule. Both kinds are in one list, and a
lane goes from each phase to the next in the same way.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import fsum, inf
from typing import NamedTuple

from .._util import limits
from ..errors import StreamPackError


class Stretch(NamedTuple):
    """Phases in a row that have one block size."""

    first_slot: int
    block_size: int
    phases: int


class WeightSchedule(NamedTuple):
    """The weights that the user asked for, from one slot of a pass on."""

    first_slot: int
    block_size: int
    thresholds: tuple[int, ...]  # the trained tokens from which each step holds
    weights: list[tuple[float, ...]]  # for each source, its share in each step
    fold: tuple[Stretch, ...] = ()  # if it stands for many old schedules, whose weights are forgotten


class Phase(NamedTuple):
    """One step of one of those schedules."""

    first_slot: int
    schedule: int  # its place in the list
    threshold: int
    weights: tuple[float, ...]  # for each source; none if they are forgotten
    block_size: int


def phases_of(schedules: Sequence[WeightSchedule], tokens_before: int | None) -> list[Phase]:
    """A step that is over or overtaken stays in the list, with no slot, so that the phases keep their numbers."""
    if tokens_before is None and any(len(schedule.thresholds) > 1 for schedule in schedules):
        raise StreamPackError(
            "A weight schedule goes by the tokens trained so far, and the length of the passes before this one is not "
            "known. That happens after set_epoch jumps to a pass, with DataLoader workers, and on ranks without a "
            "process group. Make the whole run one pass, with epochs=None or the number of epochs that you want. A run "
            "that has begun can go on with plain weights and allow_changes='weights'."
        )
    phases, tokens = [], tokens_before or 0
    for number, (first_slot, block_size, thresholds, weights, fold) in enumerate(schedules):
        end = schedules[number + 1].first_slot if number + 1 < len(schedules) else None
        if fold:
            for stretch in fold:
                phases += [Phase(stretch.first_slot, number, 0, (), stretch.block_size)] * stretch.phases
            tokens += tokens_in(fold, end or 0)
            continue
        for threshold, shares in zip(thresholds, zip(*weights, strict=True), strict=True):
            slot = first_slot + max(0, -((tokens - threshold) // block_size))
            phases.append(Phase(int(min(slot, inf if end is None else end)), number, threshold, shares, block_size))
        tokens += ((end or first_slot) - first_slot) * block_size
    return phases


def tokens_in(stretches: Sequence[Stretch], end: int) -> int:
    """From the first one's start up to a slot, padding included."""
    edges = pairwise([*(min(end, stretch.first_slot) for stretch in stretches), end])
    return sum((last - first) * stretch.block_size for stretch, (first, last) in zip(stretches, edges, strict=True))


def shares_of(schedules: list[dict[int, float]]) -> tuple[tuple[int, ...], list[tuple[float, ...]]]:
    """The tokens at which the mixture changes, and each source's share from each of those on."""
    steps: dict[int, list[float]] = {}
    weights = [0.0] * len(schedules)
    for tokens in sorted({tokens for schedule in schedules for tokens in schedule}):
        weights = [schedule.get(tokens, weight) for schedule, weight in zip(schedules, weights, strict=True)]
        if not any(weights):
            raise ValueError(f"From {tokens:,} tokens on, every source has the weight 0. Give one a weight above it.")
        total = fsum(weights)
        shares = [float(f"{max(weight / total, bool(weight) / limits.WEIGHT):.12g}") for weight in weights]
        if [shares] != list(steps.values())[-1:]:
            steps[tokens] = shares
    return tuple(steps), list(zip(*steps.values(), strict=True))
