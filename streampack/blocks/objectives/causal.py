"""Predicting the next token."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ..._util.arrays import Array, Columns
from ...tokenization.adapter import TokenizerAdapter
from ...tokenization.encoded import IGNORED
from ...tokenization.processors.text import PlainText
from ..packing.packers import PACKERS
from .base import BlockConfig, Labeler, Objective, Stages, around_documents


@dataclass(frozen=True)
class CausalLM(Objective):
    """Causal language modelling.

    Args:
        shift: Give `shift_labels`, each position's next token, instead of `labels` for the model to shift.
            A block's last position then has a target too.
    """

    shift: bool = False
    name: ClassVar[str] = "clm"
    saved_options: ClassVar[tuple[str, ...]] = ("shift",)

    def stages(self, tokenizer: TokenizerAdapter, config: BlockConfig) -> Stages:
        packer = PACKERS[config.packing](config.block_size, around_documents(tokenizer), look_ahead=int(self.shift))
        return Stages(PlainText(), packer, _NextTokenLabeler(config, self.shift))


class _NextTokenLabeler(Labeler):
    """Makes every token a target, except padding, those outside a loss mask, and when isolating a document's first."""

    is_causal = predicts_next = True
    target_share = 1.0

    def __init__(self, config: BlockConfig, shifts: bool) -> None:
        super().__init__(config)
        self._shifts = shifts

    def label(self, columns: Columns, key: int, numbers: Array) -> tuple[Columns, Array]:
        ids, filled = columns["ids"].astype(np.int64), columns["filled"]
        labels = ids.copy()
        if (filled < self.config.block_size).any():
            labels[self.is_padding(columns)] = IGNORED
        if self.config.isolate:
            np.copyto(labels, IGNORED, where=columns["boundaries"])
            targets = np.maximum(filled - np.count_nonzero(columns["boundaries"], axis=1), 0)
        else:
            targets = np.maximum(filled - 1, 0)
        if "trained" in columns:
            np.copyto(labels, IGNORED, where=~columns["trained"])
            targets = np.count_nonzero(labels[:, 1:] != IGNORED, axis=1)
        if not self._shifts:
            return {"input_ids": ids, "labels": labels}, targets
        labels[:, :-1] = labels[:, 1:]
        labels[:, -1] = next_ids = columns.get("next_id", IGNORED)  # only a full block's text goes on
        return {"input_ids": ids, "shift_labels": labels}, targets + (next_ids != IGNORED)
