"""From a window's packed blocks to a model's inputs, with what each of them adds to the statistics."""

from typing import NamedTuple

import numpy as np

from .._util.arrays import Array, Columns
from .._util.randomness import key_of
from ..tokenization.encoded import IGNORED
from .packing.plan import PackingPlan
from .repetition import is_repetitive
from .spec import StreamSpec

TOKENS, TARGETS, WITHOUT_TARGETS, REPETITIVE, BY_SOURCE = range(5)
_LABELS = ("labels", "shift_labels", "next_sentence_label")


class Blocks(NamedTuple):
    """Rows for the model."""

    fields: Columns
    counts: Array  # for each: the columns above, where BY_SOURCE begins the tokens and targets of each active source

    def row(self, index: int) -> "Blocks":
        rows = slice(index, index + 1)
        return Blocks({name: values[rows] for name, values in self.fields.items()}, self.counts[rows])


def mask_key(spec: StreamSpec, pass_number: int, lane: int) -> int:
    return key_of(spec.order.seed, "masks", pass_number, lane)


def render(spec: StreamSpec, plan: PackingPlan, blocks: Array, key: int, numbers: Array) -> Blocks:
    """`blocks` are their places in the plan, and `numbers` those in their lane."""
    labeler, columns = spec.stages.labeler, plan.fill(blocks, np.int64)
    is_masked = is_repetitive(columns["ids"], columns["filled"]) if spec.blocks.skips_repetition else None
    fields, targets = labeler.render(columns, key, numbers)
    counts = np.zeros((len(blocks), BY_SOURCE + 2 * len(spec.active)), np.int64)
    counts[:, TOKENS], counts[:, TARGETS] = labeler.input_sizes(columns["filled"]), targets
    if labeler.predicts_next:
        counts[:, WITHOUT_TARGETS] = (targets == 0) & (columns["filled"] > 0)
    if is_masked is not None:
        counts[:, REPETITIVE] = is_masked
        counts[is_masked, TARGETS] = 0
        for name in fields.keys() & _LABELS:
            fields[name][is_masked] = IGNORED
    if len(spec.active) == 1:
        counts[:, BY_SOURCE:] = counts[:, TOKENS : TARGETS + 1]
    elif "source_ids" in columns:
        _count_sources(spec, columns, fields, counts)
    return Blocks(fields, counts)


def _count_sources(spec: StreamSpec, columns: Columns, fields: Columns, counts: Array) -> None:
    """By the runs of one source's tokens, which are few. What is left over goes to each block's main source."""
    owners, labeler, labels = (
        columns["source_ids"],
        spec.stages.labeler,
        fields.get("labels", fields.get("shift_labels")),
    )
    (count, width), sources = owners.shape, [source.index for source in spec.active]
    is_first = np.ones(owners.shape, bool)
    np.not_equal(owners[:, 1:], owners[:, :-1], out=is_first[:, 1:])
    starts = np.flatnonzero(is_first)
    numbers = np.full(max(sources) + 2, len(sources))
    numbers[sources] = np.arange(len(sources))
    cells = starts // width * (len(sources) + 1) + numbers[owners.ravel()[starts]]

    def by_source(values: Array) -> Array:
        return np.bincount(cells, values, count * (len(sources) + 1)).reshape(count, -1)[:, :-1]

    tokens = by_source(np.diff(starts, append=owners.size))
    shares = tokens / np.maximum(1, tokens.sum(axis=1, keepdims=True))
    targets = shares * counts[:, [TARGETS]]
    if not labeler.keeps_places:
        tokens = shares * counts[:, [TOKENS]]
    elif labels is not None and labels.shape == owners.shape:
        is_target = labels != IGNORED
        if "shift_labels" in fields:
            is_target = np.roll(is_target, 1, axis=1)
        if labeler.predicts_next:
            is_target[:, 0] = False
        targets = by_source(np.add.reduceat(is_target.ravel(), starts, dtype=np.int32))
    for column, found in ((TOKENS, tokens), (TARGETS, targets)):
        whole = found.astype(np.int64)
        whole[np.arange(count), shares.argmax(axis=1)] += counts[:, column] - whole.sum(axis=1)
        counts[:, BY_SOURCE + column :: 2] = whole
