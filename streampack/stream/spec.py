"""Everything that the stream is a function of."""

from dataclasses import dataclass
from itertools import accumulate
from math import fsum

from ..formats.options import ReadOptions, Text
from ..formats.reader import Reader
from ..objectives.base import BlockConfig, Objective, Stages
from ..sources.corpus import Corpus
from ..sources.opening import open_corpus
from ..sources.source import Source
from ..tokenization.adapter import TokenizerAdapter
from ..tokenization.cutting import Cutter
from ..tokenization.encoder import Encoder
from .rules import NEWEST_RULES, OrderRules


@dataclass(frozen=True)
class OrderConfig:
    """The arguments of `PackedDataset` that say in which order the text comes."""

    shuffle: bool
    seed: int
    epochs: int | None
    buffer_bytes: int
    rules: OrderRules = NEWEST_RULES


@dataclass(frozen=True)
class SourceSpec:
    """One source of a stream."""

    name: str
    index: int  # in the user's list, which is what the extra `source_ids` shows
    weight: float  # its share of the tokens
    corpus: Corpus


@dataclass(frozen=True)
class StreamSpec:
    """The corpora, the tokenizer and the settings. It can be pickled, and gives the same stream in any process."""

    sources: tuple[SourceSpec, ...]
    tokenizer: TokenizerAdapter
    encoder: Encoder
    objective: Objective
    stages: Stages
    blocks: BlockConfig
    order: OrderConfig

    @property
    def is_finite(self) -> bool:
        """Whether a pass ever ends."""
        return self.order.epochs is not None

    @property
    def first_parts(self) -> list[int]:
        """Parts are numbered through all the corpora: each one's first, and then their number."""
        return list(accumulate((len(source.corpus.counts) for source in self.sources), initial=0))

    def locate(self, document_id: int) -> tuple[SourceSpec, Reader, int]:
        """A document's source, the reader of its part, and its place in that part."""
        first_parts = self.first_parts
        place, part = divmod(document_id, first_parts[-1])
        index = sum(first <= part for first in first_parts) - 1
        return self.sources[index], self.sources[index].corpus.reader(part - first_parts[index]), place


def make_spec(
    sources: list[Source],
    text: Text,
    tokenizer: TokenizerAdapter,
    objective: Objective,
    blocks: BlockConfig,
    order: OrderConfig,
    allow_fast: bool,
) -> StreamSpec:
    """Look up the sources, and choose the stages."""
    stages, cutter = objective.stages(tokenizer, blocks), Cutter(tokenizer)
    in_detail = stages.processor.needs_detail or bool({"offsets", "word_ids"} & set(blocks.extras))
    encoder = Encoder(tokenizer, cutter, allow_fast, in_detail)
    names = [source.name or f"source{index}" for index, source in enumerate(sources)]
    if len(set(names)) < len(names):
        raise ValueError(f"The sources need different names, not {names}")
    weights = [1.0 if source.weight is None else source.weight for source in sources]
    specs = []
    for index, (name, source, weight) in enumerate(zip(names, sources, weights, strict=True)):
        if weight:
            sample_by = source.sample_by or stages.packer.sample_by
            options = ReadOptions(
                source.text or text, sample_by, source.encoding, source.quoted, source.max_row_bytes, cutter
            )
            corpus = open_corpus(source, options, order.buffer_bytes)
            specs.append(SourceSpec(name, index, float(f"{weight / fsum(weights):.12g}"), corpus))
    return StreamSpec(tuple(specs), tokenizer, encoder, objective, stages, blocks, order)
