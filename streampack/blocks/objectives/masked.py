"""Predicting masked tokens."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

from ..._util.arrays import Array, Columns
from ..._util.randomness import below, hashes, key_of, uniform
from ...tokenization.adapter import TokenizerAdapter
from ...tokenization.encoded import IGNORED
from ...tokenization.processors.base import Processor
from ...tokenization.processors.text import PlainText
from ...tokenization.processors.words import WithWordStarts
from ..packing.buffer import SpecialTokens
from ..packing.packers import PACKERS
from .base import BlockConfig, Labeler, Objective, Stages
from .masking import choose_tokens, choose_words


@dataclass(frozen=True)
class MaskedLM(Objective):
    """Masked language modelling.

    Args:
        probability: The share of a block's unpadded length to predict; at least one token.
        whole_word: Choose all the pieces of a word together.
        mask_share: The share of chosen tokens that become the mask token.
        random_share: The share that become a random token. The rest stay as they are.
        max_predictions: The most targets in a block.
    """

    probability: float = 0.15
    whole_word: bool = False
    _: KW_ONLY
    mask_share: float = 0.8
    random_share: float = 0.1
    max_predictions: int | None = None
    name: ClassVar[str] = "mlm"
    saved_options: ClassVar[tuple[str, ...]] = (
        "probability",
        "whole_word",
        "mask_share",
        "random_share",
        "max_predictions",
    )

    def __post_init__(self) -> None:
        if not 0 < self.probability <= 1:
            raise ValueError(f"probability must be above 0 and at most 1, not {self.probability!r}")
        if not (min(self.mask_share, self.random_share) >= 0 and self.mask_share + self.random_share <= 1 + 1e-9):
            raise ValueError("mask_share and random_share must be at least 0, and together at most 1")
        if self.max_predictions is not None and self.max_predictions < 1:
            raise ValueError(f"max_predictions must be at least 1, or None, not {self.max_predictions!r}")

    def stages(self, tokenizer: TokenizerAdapter, config: BlockConfig) -> Stages:
        labeler = MaskLabeler(self, tokenizer, config)
        packer = PACKERS[config.packing](config.block_size, frame(tokenizer, separates=config.packing == "concat"))
        return Stages(self._with_words(PlainText(), tokenizer), packer, labeler)

    def _with_words(self, processor: Processor[Any], tokenizer: TokenizerAdapter) -> Processor[Any]:
        return WithWordStarts(processor, tokenizer) if self.whole_word else processor


def frame(tokenizer: TokenizerAdapter, separates: bool) -> SpecialTokens:
    """The tokenizer's own tokens around a block, such as [CLS] and [SEP], and perhaps one after each document."""
    choices = (tokenizer.separator, *tokenizer.suffix, tokenizer.eos)
    if (separator := next((id for id in choices if id is not None), None)) is None:
        raise ValueError("The tokenizer has no token that ends a text. Name one with separator=.")
    pad = separator if tokenizer.pad is None else tokenizer.pad
    return SpecialTokens(
        pad,
        after=separator if separates and tokenizer.has_separator else None,
        head=tuple(tokenizer.prefix),
        tail=(separator,),
    )


class MaskLabeler(Labeler):
    """Chooses some of a block's tokens as targets, and hides most of those in the input."""

    def __init__(self, objective: MaskedLM, tokenizer: TokenizerAdapter, config: BlockConfig) -> None:
        if tokenizer.mask is None:
            raise ValueError("The tokenizer has no mask token. Add one: add_special_tokens({'mask_token': '<mask>'}).")
        super().__init__(config, head_size=len(tokenizer.prefix))
        self._objective, self._mask = objective, tokenizer.mask
        self.target_share = objective.probability
        self._is_ordinary = tokenizer.is_ordinary
        self._ordinary_ids = np.flatnonzero(self._is_ordinary)
        if objective.whole_word:
            self.columns.add("word_starts")

    def label(self, columns: Columns, key: int, numbers: Array) -> tuple[Columns, Array]:
        objective, width = self._objective, self.config.block_size
        ids, filled = columns["ids"].astype(np.int64), columns["filled"]
        places = numbers[:, None] * width + np.arange(width)
        ranks, maskable = hashes(key, places), self._is_ordinary[ids]  # padding and the frame are special
        counts = np.clip(np.rint(filled * objective.probability), 1, objective.max_predictions).astype(np.int64)
        if objective.whole_word:
            chosen = choose_words(ranks, maskable, columns["word_starts"], counts, objective.max_predictions)
        else:
            chosen = choose_tokens(ranks, maskable, counts)

        at = np.flatnonzero(chosen)
        places, originals = places.ravel()[at], ids.ravel()[at]
        fate = uniform(key_of(key, "fate"), places)
        drawn = self._ordinary_ids[below(key_of(key, "drawn"), places, len(self._ordinary_ids))]
        unmasked = np.where(fate < objective.mask_share + objective.random_share, drawn, originals)
        labels = np.full(ids.shape, IGNORED)
        labels.ravel()[at] = originals
        ids.ravel()[at] = np.where(fate < objective.mask_share, self._mask, unmasked)

        fields = {"input_ids": ids, "labels": labels, **self.hide_padding(columns)}
        return fields, np.bincount(at // width, minlength=len(ids))
