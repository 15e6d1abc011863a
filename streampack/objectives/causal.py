"""Predicting the next token."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ..arrays import Array, Columns
from ..packing.table import Marks
from ..tokenization.vocabulary import Vocabulary
from .recipe import IGNORED, Recipe, Shape


@dataclass(frozen=True)
class CausalLM:
    """Causal language modelling.

    Args:
        shift: Give `shift_labels`, each position's next token, instead of `labels` for the model to shift.
            A block's last position then has a target too.
    """

    shift: bool = False
    name: ClassVar[str] = "clm"

    def _recipe(self, vocabulary: Vocabulary, shape: Shape) -> Recipe:
        return _Causal(self, vocabulary, shape)


class _Causal(Recipe):
    def __init__(self, objective: CausalLM, vocabulary: Vocabulary, shape: Shape) -> None:
        separator = vocabulary.eos if vocabulary.separator is None else vocabulary.separator
        if separator is None:
            raise ValueError(
                "The tokenizer has no EOS token to put after each document. Name one with separator=, "
                "such as separator='[SEP]'."
            )
        pad = separator if vocabulary.pad is None else vocabulary.pad
        super().__init__(shape, Marks(pad, before=vocabulary.bos, after=separator))
        self.look_ahead = int(objective.shift)

    def label(self, columns: Columns, key: int, numbers: Array) -> tuple[Columns, Array]:
        ids, filled = columns["ids"].astype(np.int64), columns["filled"]
        labels = ids.copy()
        if filled.min() < self.shape.block_size:
            labels[self.is_padding(columns)] = IGNORED
        if self.shape.isolate:
            np.copyto(labels, IGNORED, where=columns["boundaries"])
            targets = np.maximum(filled - np.count_nonzero(columns["boundaries"], axis=1), 0)
        else:
            targets = np.maximum(filled - 1, 0)
        if not self.look_ahead:
            return {"input_ids": ids, "labels": labels}, targets
        labels[:, :-1] = labels[:, 1:]
        labels[:, -1] = next_ids = columns.get("next_id", IGNORED)  # only a full block's text goes on
        return {"input_ids": ids, "shift_labels": labels}, targets + (next_ids != IGNORED)
