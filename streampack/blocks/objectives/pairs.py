"""Predicting masked tokens, and whether a second segment follows the first."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from ..._util.arrays import Array, Columns
from ...tokenization.adapter import TokenizerAdapter
from ...tokenization.encoded import IGNORED
from ...tokenization.processors.sentences import Sentences
from ..packing.pairs import PairPacker
from .base import BlockConfig, Stages
from .masked import MaskedLM, MaskLabeler, frame


@dataclass(frozen=True)
class SentencePairs(MaskedLM):
    """Masked language modelling with next-sentence prediction. It takes the arguments of `MaskedLM`, and:

    Args:
        sentences: A function from a document to its sentences. By default it is cut at its line ends, and at the
            stops inside lines of prose.
        short_probability: How often a document's pairs aim at a random, shorter length.
        random_next_probability: How often the second segment comes from another document, given a choice.
    """

    _: KW_ONLY
    sentences: Callable[[str], Iterable[str]] | None = None
    short_probability: float = 0.1
    random_next_probability: float = 0.5
    name: ClassVar[str] = "mlm-nsp"
    saved_options: ClassVar[tuple[str, ...]] = (
        *MaskedLM.saved_options,
        "sentences",
        "short_probability",
        "random_next_probability",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (0 <= self.short_probability <= 1 and 0 <= self.random_next_probability <= 1):
            raise ValueError("short_probability and random_next_probability must lie between 0 and 1")

    def stages(self, tokenizer: TokenizerAdapter, config: BlockConfig) -> Stages:
        if config.packing != "concat" or config.isolate:
            raise ValueError("Sentence pairs fill their blocks themselves: leave out packing= and isolate=.")
        labeler = _PairLabeler(self, tokenizer, config)
        special = frame(tokenizer, separates=False)
        packer = PairPacker(config.block_size, special, self.short_probability, self.random_next_probability)
        processor = Sentences(self.sentences, keeps_offsets="offsets" in config.extras)
        return Stages(self._with_words(processor, tokenizer), packer, labeler)


class _PairLabeler(MaskLabeler):
    """Masks tokens, and also says where the second segment lies and whether it is a random one."""

    def label(self, columns: Columns, key: int, numbers: Array) -> tuple[Columns, Array]:
        fields, targets = super().label(columns, key, numbers)
        is_second = np.arange(self.config.block_size) >= columns.get("second", columns["filled"])[:, None]
        fields["token_type_ids"] = (is_second & ~self.is_padding(columns)).astype(np.int64)
        fields["next_sentence_label"] = columns.get("is_random", np.full(len(targets), IGNORED)).astype(np.int64)
        return fields, targets
