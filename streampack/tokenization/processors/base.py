"""What every processor does."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, cast

from ..._util.arrays import Array
from ...formats.rows import Convert
from ..adapter import TokenizerAdapter
from ..encoded import Encoded
from ..encoder import Encoder

Prepared = TypeVar("Prepared")

TOO_LONG = (None, "split", "drop", "truncate")


class Processed(NamedTuple):
    """The tokens of some documents."""

    tokens: Encoded  # with one length for each document
    mistaken: int | None  # the index of a document on which a fast engine was caught giving wrong ids
    is_framed: Array | bool = True  # whether each gets a BOS and an EOS
    is_example: Array | bool = False  # whether each must stay whole, as one with untrained tokens must in any case


class Processor(ABC, Generic[Prepared]):
    """Turns documents into tokens, in two steps.

    `prepare` runs on the one thread that reads, so it is the place to call a user's function. `encode` runs on
    several threads at once. A processor that needs whole rows also has `convert`, which runs as they are read.
    """

    needs_detail = False  # whether the encoder must also give offsets and words
    convert: Convert | None = None
    is_exact = False  # whether a line end after a document's own EOS has to stay
    too_long: str | None = "split"  # what becomes of a document that is longer than a block; None if nobody chose
    least_prompt = 1  # the untrained tokens from which a document counts as an example
    markers: Sequence[int] = ()  # the tokens that it puts between the parts of a text
    facts: Mapping[str, str] = {}  # what its tokens depend on, beside its options

    def prepare(self, texts: list[Any]) -> Prepared:
        """`texts` are strings, or what `convert` has made."""
        return cast(Prepared, texts)

    def for_blocks(self, room: int, before: int | None, after: int | None) -> "Processor[Prepared]":
        """The one to `encode` with for blocks of `room` tokens, where a document gets `before` and `after`."""
        return self

    @abstractmethod
    def encode(self, encoder: Encoder, prepared: Prepared, seeds: Array) -> Processed:
        """`seeds` has a random number for each document, which is another in each epoch.

        There may be no documents, as when all the rows of a chunk are held out.
        """


class Setting(NamedTuple):
    """What a processor has to work with."""

    tokenizer: TokenizerAdapter
    takes_masks: bool  # whether the objective heeds a loss mask
    date: str | None = None  # on which the run began, if it is a resumed one that needs to know


class ProcessorOptions(ABC):
    """A processor as a user gives it. A subclass is a frozen dataclass, and a state remembers its fields."""

    name: ClassVar[str]

    @abstractmethod
    def processor(self, setting: Setting) -> Processor[Any]:
        """Raise ValueError if it does not suit the tokenizer or the objective."""

    def check_takes_masks(self, setting: Setting) -> None:
        if not setting.takes_masks:
            raise ValueError(f"The processor {self.name!r} gives a loss mask, which only objective='clm' can heed.")
