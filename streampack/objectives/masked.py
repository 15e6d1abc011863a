"""Predicting masked tokens."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from ..arrays import Array, Columns
from ..packing.table import Marks
from ..randomness import below, hashes, key_of, uniform
from ..tokenization.encoded import Encoded
from ..tokenization.encoder import Encoder
from ..tokenization.engines import Tokenizers
from ..tokenization.vocabulary import Vocabulary
from .masking import choose_tokens, choose_words
from .recipe import IGNORED, Recipe, Shape


@dataclass(frozen=True)
class MaskedLM:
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

    def __post_init__(self) -> None:
        if not 0 < self.probability <= 1:
            raise ValueError(f"probability must be above 0 and at most 1, not {self.probability!r}")
        if not (min(self.mask_share, self.random_share) >= 0 and self.mask_share + self.random_share <= 1 + 1e-9):
            raise ValueError("mask_share and random_share must be at least 0, and together at most 1")
        if self.max_predictions is not None and self.max_predictions < 1:
            raise ValueError(f"max_predictions must be at least 1, or None, not {self.max_predictions!r}")

    def _recipe(self, vocabulary: Vocabulary, shape: Shape) -> Recipe:
        return Masked(self, vocabulary, shape, separates=shape.packing == "concat")


class Masked(Recipe):
    def __init__(self, objective: MaskedLM, vocabulary: Vocabulary, shape: Shape, separates: bool) -> None:
        if vocabulary.mask is None:
            raise ValueError("The tokenizer has no mask token. Add one: add_special_tokens({'mask_token': '<mask>'}).")
        choices = (vocabulary.separator, *vocabulary.suffix, vocabulary.eos)
        if (separator := next((id for id in choices if id is not None), None)) is None:
            raise ValueError("The tokenizer has no token that ends a text. Name one with separator=.")
        pad = separator if vocabulary.pad is None else vocabulary.pad
        after = separator if separates else None
        super().__init__(shape, Marks(pad, after=after, head=tuple(vocabulary.prefix), tail=(separator,)))
        self.objective, self._mask = objective, vocabulary.mask
        self._is_ordinary = vocabulary.is_ordinary
        self._ordinary_ids = np.flatnonzero(self._is_ordinary)
        self._starts_word = None
        if objective.whole_word:
            self.columns.add("word_starts")
            self._starts_word = _word_starts_by_id(vocabulary)
            self.needs_detail |= self._starts_word is None

    def encode(self, encoder: Encoder, texts: list[str]) -> tuple[Encoded, int | None]:
        encoded, wrong = super().encode(encoder, texts)
        if self._starts_word is not None:
            encoded.columns["word_starts"] = self._starts_word[encoded.ids]
        elif self.objective.whole_word:
            encoded.columns["word_starts"] = encoded.columns["word_steps"] > 0
        return encoded, wrong

    def label(self, columns: Columns, key: int, numbers: Array) -> tuple[Columns, Array]:
        objective, width = self.objective, self.shape.block_size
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

        fields = {"input_ids": ids, "labels": labels}
        if self.shape.isolate:
            padded = np.flatnonzero(filled < width)
            columns["boundaries"][padded, filled[padded]] = True  # or the last document would see the padding
        else:
            fields["attention_mask"] = (~self.is_padding(columns)).astype(np.int64)
            fields["attention_mask"][:, 0] = 1  # attention over nothing can be NaN, and so the filler's gradient
        return fields, np.bincount(at // width, minlength=len(ids))


def _word_starts_by_id(vocabulary: Vocabulary) -> Array | None:
    """Whether each token starts a word; or None where only the tokenizer's own word ids can tell."""
    reference = vocabulary.reference
    if isinstance(reference, Tokenizers):
        model = reference.backend.model
        if type(model).__name__ == "WordPiece" and (prefix := model.continuing_subword_prefix):
            return np.array([not token.startswith(prefix) for token in vocabulary.tokens])
        if reference.encode_in_detail(["one two three"]).columns["word_steps"].sum() >= 3:
            return None
    starts = np.array([token.startswith("\u2581") for token in vocabulary.tokens])
    if not starts.any():
        raise ValueError("This tokenizer does not tell where words start, so whole_word=True cannot be right.")
    return starts
