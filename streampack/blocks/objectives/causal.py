"""Predicting the next token."""

from dataclasses import dataclass
from functools import reduce
from typing import ClassVar

import numpy as np

from ..._util.arrays import Array, Columns, copied
from ..._util.checks import check_fields
from ...tokenization.adapter import TokenizerAdapter
from ...tokenization.encoded import IGNORED
from ...tokenization.processors.text import PlainText
from ..packing.packers import PACKERS
from .base import BlockConfig, Labeler, Objective, Stages, around_documents


@dataclass(frozen=True)
class CausalLM(Objective):
    """Predict each next token, as GPT does. A batch has `input_ids` and `labels`, which are -100 on padding.

    Padding is known by its place and never by its id, so the end-of-text token stays a target even if it also pads.

    Args:
        shift: Give `shift_labels`, each position's next token, instead of `labels` for the model to shift. A block's
            last position then has a target too.
    """

    shift: bool = False
    name: ClassVar[str] = "clm"
    saved_options: ClassVar[tuple[str, ...]] = ("shift",)

    def __post_init__(self) -> None:
        check_fields(self, CausalLM)

    def stages(self, tokenizer: TokenizerAdapter, config: BlockConfig) -> Stages:
        packer = PACKERS[config.packing](config.block_size, around_documents(tokenizer), look_ahead=int(self.shift))
        return Stages(PlainText(), packer, _NextTokenLabeler(config, self.shift, tokenizer))


class _NextTokenLabeler(Labeler):
    """Makes every token a target, except padding, those outside a loss mask, and when isolating a document's first.

    Without a separator, only the next document's start token tells the model that a document is over. It is the same
    whichever document follows, so it stays a target when isolating.
    """

    is_causal = predicts_next = True
    target_share = 1.0

    def __init__(self, config: BlockConfig, shifts: bool, tokenizer: TokenizerAdapter) -> None:
        super().__init__(config)
        self._shifts, self._bos = shifts, tokenizer.bos if around_documents(tokenizer).after is None else None
        self._own_starts: list[int] = []  # tokens with which the rows themselves may begin
        if self._bos is not None:
            self.columns.add("stops")
        elif not tokenizer.has_separator:
            names = tokenizer.token_names.get("bos_token"), tokenizer.token_names.get("eos_token")
            self._own_starts = [
                id for id, name in tokenizer.control_tokens.items() if name in names or id == tokenizer.end_of_text
            ]

    def label(self, columns: Columns, key: int, numbers: Array) -> tuple[Columns, Array]:
        ids, labels, filled = columns["ids"], copied(columns["ids"]), columns["filled"]
        next_ids = columns.get("next_id", IGNORED)  # only a full block's text goes on
        # This runs in the training process, so the reasons are joined as flags, which are an eighth of the labels.
        reasons = [self.is_padding(columns)] if (filled < self.config.block_size).any() else []
        if self.config.isolate:
            reasons.append(columns["boundaries"].copy())
            if self._own_starts:
                reasons[-1][:, 1:] &= ~np.isin(columns["ids"][:, 1:], self._own_starts)
        if "trained" in columns:
            reasons.append(~columns["trained"])
        is_hidden = reduce(np.logical_or, reasons) if reasons else None
        if is_hidden is not None:
            np.copyto(labels, IGNORED, where=is_hidden)
        # In plain running text, the next document's BOS is that target already.
        if self._bos is not None and (self.config.isolate or self.config.packing != "concat" or "trained" in columns):
            labels[:, 1:][columns["stops"][:, :-1]] = self._bos
            next_ids = np.where(columns["stops"][:, -1], self._bos, next_ids)
            is_hidden = labels == IGNORED
        targets = np.full(len(ids), ids.shape[1] - 1)
        if is_hidden is not None:
            targets -= is_hidden[:, 1:].view(np.uint8).sum(axis=1, dtype=np.uint32)
        if not self._shifts:
            return {"input_ids": ids, "labels": labels}, targets
        labels[:, :-1] = labels[:, 1:]
        labels[:, -1] = next_ids
        return {"input_ids": ids, "shift_labels": labels}, targets + (next_ids != IGNORED)
