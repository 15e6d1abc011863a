"""Plain text."""

from ..._util.arrays import Array
from ..encoder import Encoder
from .base import Processed, Processor


class PlainText(Processor[list[str]]):
    """Tokenizes each document as it is."""

    def prepare(self, texts: list[str]) -> list[str]:
        return texts

    def encode(self, encoder: Encoder, prepared: list[str], seeds: Array) -> Processed:
        tokens = encoder.encode(prepared)
        return Processed(tokens, encoder.spot_check(prepared, tokens))
