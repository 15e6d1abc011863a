"""What the user asks for. A saved state may then say that the run has a past."""

from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

from ..formats.options import ReadOptions, Text
from ..objectives.base import BlockConfig, Objective
from ..sources.corpus import Corpus
from ..sources.opening import open_corpus
from ..sources.source import Source
from ..tokenization.adapter import TokenizerAdapter
from ..tokenization.cutting import Cutter
from ..tokenization.encoder import Encoder
from .ids import DocumentIds
from .rules import OrderRules
from .spec import Group, OrderConfig, SourceSpec, StreamSpec, shares_of


@dataclass(frozen=True)
class ListedSource:
    """A source in the user's list."""

    name: str
    index: int
    source: Source
    options: ReadOptions
    weights: tuple[float, ...]  # its share of the tokens in each stage of the weight schedule
    corpus: Corpus | None  # None if it has no weight, as it is then not looked up


class Request:
    """The arguments of a `PackedDataset`, with its sources looked up and its stages chosen."""

    def __init__(
        self,
        sources: list[Source],
        text: Text,
        tokenizer: TokenizerAdapter,
        objective: Objective,
        blocks: BlockConfig,
        order: OrderConfig,
        allow_fast: bool,
    ) -> None:
        self.tokenizer, self.objective, self.blocks, self.order = tokenizer, objective, blocks, order
        self.stages, self.cutter = objective.stages(tokenizer, blocks), Cutter(tokenizer)
        in_detail = self.stages.processor.needs_detail or bool({"offsets", "word_ids"} & set(blocks.extras))
        self.encoder = Encoder(tokenizer, self.cutter, allow_fast, in_detail)
        names = [source.name or f"source{index}" for index, source in enumerate(sources)]
        if len(set(names)) < len(names):
            raise ValueError(f"The sources need different names, not {names}")
        self.thresholds, shares = shares_of([source.schedule for source in sources])
        self.sources: list[ListedSource] = []
        for index, (name, source, weights) in enumerate(zip(names, sources, shares, strict=True)):
            options = self.options_for(source, text)
            corpus = open_corpus(source, options, order.buffer_bytes) if any(weights) else None
            self.sources.append(ListedSource(name, index, source, options, weights, corpus))

    def options_for(self, source: Source, text: Text) -> ReadOptions:
        sample_by = source.sample_by or self.stages.packer.sample_by
        special = self.stages.packer.special
        return ReadOptions(
            source.text or text,
            sample_by,
            source.encoding,
            source.quoted,
            source.delimiter,
            source.field,
            dict(source.csv_options or {}),
            source.max_row_bytes,
            self.cutter,
            self.tokenizer.decode([special.last]),
        )

    def under(self, rules: OrderRules) -> "Request":
        """The same request under other order rules, which may choose other files."""
        other = copy(self)
        other.order, other.sources = replace(self.order, rules=rules), []
        for listed in self.sources:
            options, corpus = replace(listed.options, keeps_misreadings=rules.keeps_misreadings), listed.corpus
            if corpus and corpus.listing:
                corpus = open_corpus(listed.source, options, self.order.buffer_bytes, corpus.revision, corpus.listing)
            other.sources.append(replace(listed, options=options, corpus=corpus))
        return other

    def new_stream(self, corpora: dict[int, Corpus] | None = None) -> StreamSpec:
        """The stream of a run that begins now. `corpora` stand in for those of the sources with these indices."""
        found = [(listed, (corpora or {}).get(listed.index, listed.corpus)) for listed in self.sources if listed.corpus]
        edges = list(accumulate((len(corpus.counts) for _, corpus in found), initial=0))
        sources = []
        for number, (listed, corpus) in enumerate(found):
            group = Group(range(edges[number], edges[number + 1]), partial(_itself, corpus))
            sources.append(
                SourceSpec(listed.name, listed.index, listed.weights, (group,), group.find, listed.source.epochs)
            )
        rest = self.tokenizer, self.encoder, self.objective, self.stages, self.blocks, self.order
        return StreamSpec(tuple(sources), self.thresholds, DocumentIds(edges[-1]), *rest)


def _itself(corpus: Corpus) -> Corpus:
    return corpus
