"""Plain text, and where its words start."""

import numpy as np

from ..._util.arrays import Array
from ..adapter import TokenizerAdapter
from ..encoder import Encoder
from ..engines import Tokenizers
from ..libraries import Tiktoken
from .base import Prepared, Processed, Processor


class PlainText(Processor[list[str]]):
    """Tokenizes each document as it is."""

    def encode(self, encoder: Encoder, prepared: list[str], seeds: Array) -> Processed:
        tokens = encoder.encode(prepared)
        return Processed(tokens, encoder.spot_check(prepared, tokens))


class WithWordStarts(Processor[Prepared]):
    """Adds the column `word_starts` to the tokens of another processor, for whole-word masks."""

    def __init__(self, inner: Processor[Prepared], tokenizer: TokenizerAdapter) -> None:
        self._inner, self._by_id = inner, _word_starts_by_id(tokenizer)
        self.needs_detail = inner.needs_detail or self._by_id is None

    def prepare(self, texts: list[str]) -> Prepared:
        return self._inner.prepare(texts)

    def encode(self, encoder: Encoder, prepared: Prepared, seeds: Array) -> Processed:
        processed = self._inner.encode(encoder, prepared, seeds)
        columns = processed.tokens.columns
        columns["word_starts"] = columns["word_steps"] > 0 if self._by_id is None else self._by_id[columns["ids"]]
        return processed


def _word_starts_by_id(tokenizer: TokenizerAdapter) -> Array | None:
    """Whether each token starts a word; or None where only the tokenizer's own word ids can tell."""
    reference = tokenizer.reference
    if isinstance(reference, Tiktoken):
        return None
    if isinstance(reference, Tokenizers):
        model = reference.backend.model
        if type(model).__name__ == "WordPiece" and (prefix := model.continuing_subword_prefix):
            return np.array([not token.startswith(prefix) for token in tokenizer.tokens])
        if reference.encode_in_detail(["one two three"]).columns["word_steps"].sum() >= 3:
            return None
    starts = np.array([token.startswith("\u2581") for token in tokenizer.tokens])
    if not starts.any():
        raise ValueError("This tokenizer does not tell where words start, so whole_word=True cannot be right.")
    return starts
