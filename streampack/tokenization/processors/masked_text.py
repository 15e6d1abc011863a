"""Texts of which only some parts are trained on."""

from typing import Any

import numpy as np

from ..._util.arrays import Array
from ...formats.rows import Convert, Sample
from ..adapter import TokenizerAdapter
from ..encoder import Encoder
from ..spans import SpanEncoder
from .base import Processed, Processor


class MaskedText(Processor[list[Sample]]):
    """Tokenizes the samples that `convert` makes, and adds the column `trained`."""

    def __init__(self, tokenizer: TokenizerAdapter, convert: Convert, too_long: str = "split") -> None:
        self._spans, self.convert, self.too_long = SpanEncoder(tokenizer), convert, too_long

    def prepare(self, texts: list[Any]) -> list[Sample]:
        return texts

    def encode(self, encoder: Encoder, prepared: list[Sample], seeds: Array) -> Processed:
        texts = [sample.text for sample in prepared]
        edges = [(0, len(sample.text)) if sample.edges is None else sample.edges for sample in prepared]
        tokens = self._spans.encode(encoder, texts, edges)
        return Processed(
            tokens, encoder.spot_check(texts, tokens), np.array([sample.is_framed for sample in prepared], bool)
        )
