"""What the objectives share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..._util.arrays import Array, Columns, empty
from ...tokenization.adapter import TokenizerAdapter
from ...tokenization.processors.base import Processor
from ..packing.buffer import SpecialTokens
from ..packing.packers import Packer

EXTRAS = ("offsets", "word_ids", "special_tokens_mask", "document_ids", "source_ids")
ISOLATIONS = ("positions", "flash", "flex", "mask")
_LONGEST_MASKED = 1 << 15  # its mask takes 4 GB


@dataclass(frozen=True)
class BlockConfig:
    """The arguments of `PackedDataset` that say what a block looks like."""

    block_size: int
    packing: str
    isolate: str | None
    first_position: int
    extras: tuple[str, ...]
    skips_repetition: bool = False
    max_documents: int | None = None

    def __post_init__(self) -> None:
        if self.isolate == "mask" and self.block_size > _LONGEST_MASKED:
            raise ValueError(
                f"With isolate='mask', each block of {self.block_size:,} tokens would need a mask of "
                f"{4 * self.block_size**2 >> 30:,} GB. Pass isolate='flex', whose mask is small, and use FlexAttention."
            )


class Labeler(ABC):
    """Turns packed blocks into a model's inputs. A subclass makes the labels; isolation and extras are added here."""

    is_causal = False  # whether a token may see only those before it
    predicts_next = False  # whether the labels are the tokens themselves, so that a loss mask can apply to them
    keeps_places = True  # whether the inputs and the labels have an entry for each token of the block
    target_share = 0.0  # about how many targets a block gives for each of its tokens

    def __init__(self, config: BlockConfig, head_size: int = 0) -> None:
        self.config, self._head_size = config, head_size
        self.columns = {*config.extras, *(["boundaries"] if config.isolate else [])}  # that it needs beside the ids

    @abstractmethod
    def label(self, columns: Columns, key: int, numbers: Array) -> tuple[Columns, Array]:
        """The model's fields and the count of targets, for blocks that have these numbers in their lane.

        The column `ids` is of int64, and may be altered or handed out.
        """

    def render(self, columns: Columns, key: int, numbers: Array) -> tuple[Columns, Array]:
        """As `label`, with isolation and the extras."""
        if self.config.isolate:
            columns["boundaries"][:, : self._head_size + 1] = False
            columns["boundaries"][:, 0] = True
        fields, targets = self.label(columns, key, numbers)
        if self.config.isolate:
            fields["position_ids"] = self._positions(columns["boundaries"])
        return fields | {name: columns[name].astype(np.int64) for name in self.config.extras}, targets

    def input_sizes(self, filled: Array) -> Array:
        """The positions of the model's input that are no padding, for blocks with so many tokens."""
        return filled

    def is_padding(self, columns: Columns) -> Array:
        padding: Array = (
            np.arange(self.config.block_size, dtype=np.int32) >= columns["filled"].astype(np.int32)[:, None]
        )
        return padding

    def hide_padding(self, columns: Columns) -> Columns:
        """For a model that looks both ways: an attention mask, or when isolating a boundary before the padding."""
        if self.config.isolate:
            padded = np.flatnonzero(columns["filled"] < self.config.block_size)
            columns["boundaries"][padded, columns["filled"][padded]] = True
            return {}
        is_full = (columns["filled"] == self.config.block_size).all()
        np.copyto(mask := empty(columns["ids"].shape, np.int64), 1 if is_full else ~self.is_padding(columns))
        mask[:, 0] = 1  # attention over nothing can be NaN, and so the filler's gradient
        return {"attention_mask": mask}

    def _positions(self, boundaries: Array) -> Array:
        starts = np.flatnonzero(boundaries)
        positions = np.arange(boundaries.size)
        positions -= np.repeat(starts - self.config.first_position, np.diff(starts, append=boundaries.size))
        return positions.reshape(boundaries.shape)


class Stages(NamedTuple):
    """The three steps from text to a model's inputs."""

    processor: Processor[Any]  # documents to tokens
    packer: Packer  # tokens to blocks
    labeler: Labeler  # blocks to inputs and labels


class Objective(ABC):
    """The options of an objective, as a user gives them. A subclass is a frozen dataclass."""

    name: ClassVar[str]
    # The options that a state remembers. A state from before an option existed stands for the option's default.
    saved_options: ClassVar[tuple[str, ...]]

    @abstractmethod
    def stages(self, tokenizer: TokenizerAdapter, config: BlockConfig) -> Stages:
        """Choose the steps for this tokenizer and kind of block, or raise ValueError if they do not suit."""


def around_documents(tokenizer: TokenizerAdapter) -> SpecialTokens:
    """A BOS before each document if there is to be one, and the separator after it."""
    if tokenizer.starts_separate:
        assert tokenizer.bos is not None
        return SpecialTokens(tokenizer.bos if tokenizer.pad is None else tokenizer.pad, tokenizer.bos)
    separator = tokenizer.end_of_text if tokenizer.separator is None else tokenizer.separator
    if separator is None and tokenizer.has_separator and tokenizer.mask is not None:
        raise ValueError(
            "This tokenizer has a mask token and no EOS token, as BERT's does, so you probably want objective='mlm'. "
            "To predict the next token all the same, name a token to end each document, such as separator='[SEP]'."
        )
    if separator is None and tokenizer.has_separator:
        raise ValueError(
            "The tokenizer has no EOS token to put after each document. Name one with separator=, "
            "such as separator='[SEP]'."
        )
    pad = (separator or 0) if tokenizer.pad is None else tokenizer.pad
    if not tokenizer.has_separator:
        return SpecialTokens(pad, tokenizer.bos)
    stop = tokenizer.eos if tokenizer.separator is None and tokenizer.eos != separator else None
    return SpecialTokens(pad, tokenizer.bos, separator, stop=stop)
