"""What every processor does."""

from abc import ABC, abstractmethod
from typing import Generic, NamedTuple, TypeVar

from ..tokenization.encoded import Encoded
from ..tokenization.encoder import Encoder

Prepared = TypeVar("Prepared")


class Processed(NamedTuple):
    """The tokens of some documents."""

    tokens: Encoded  # with one length for each document
    mistaken: int | None  # the index of a document on which a fast engine was caught giving wrong ids


class Processor(ABC, Generic[Prepared]):
    """Turns documents into tokens, in two steps.

    `prepare` runs on the one thread that reads, so it is the place to call a user's function. `encode` runs on
    several threads at once.
    """

    needs_detail = False  # whether the encoder must also give offsets and words

    @abstractmethod
    def prepare(self, texts: list[str]) -> Prepared: ...

    @abstractmethod
    def encode(self, encoder: Encoder, prepared: Prepared) -> Processed: ...
