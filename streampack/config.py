"""What the user asks for. A saved state may then say that the run has a past."""

from collections.abc import Collection, Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from operator import is_
from typing import Any

from ._util import limits
from .blocks.objectives.base import BlockConfig, Objective
from .blocks.spec import Group, OrderConfig, SourceSpec, StreamSpec
from .corpus.control_tokens import ControlSample
from .corpus.copies import HeldOutTexts
from .corpus.corpus import Corpus
from .corpus.ids import DocumentIds
from .corpus.open_corpus import open_corpus
from .errors import DataError
from .formats.filters import Filter, saved_form
from .formats.options import Portion, ReadOptions, Side, Text, TextPlan, TokenRules
from .formats.rows import WholeRow
from .order.phases import shares_of
from .source import BalancedWeight, Source
from .tokenization.adapter import TokenizerAdapter
from .tokenization.cutting import Cutter
from .tokenization.encoder import Encoder
from .tokenization.processors import FillInMiddle, ProcessorOptions, TokenIds, options_of
from .tokenization.processors.base import Processor, Setting
from .tokenization.processors.text import PlainText


@dataclass(frozen=True)
class ListedSource:
    """A source in the user's list."""

    name: str
    index: int
    source: Source
    options: ReadOptions
    weights: tuple[float, ...]  # its share of the tokens in each step of the weight schedule
    corpus: Corpus | None  # None if it has no weight
    processor_options: ProcessorOptions | None  # these two are None for plain text
    processor: Processor[Any] | None
    special_tokens: str | None  # as the source or the tokenizer has it
    sample: ControlSample | None  # of the whole corpus, so that both sides of a split find the same
    found: Corpus | None = None  # the same as `corpus`; but without a weight, it is only looked up to be measured
    failure: str | None = None  # why that did not work

    @property
    def portion(self) -> Portion | None:
        return self.options.side.portion if self.options.side else None

    @property
    def is_left_out(self) -> bool:
        return bool(self.options.side and self.name in self.options.side.left_out)

    @property
    def measured(self) -> Corpus | None:
        return None if self.is_left_out else self.found

    def open_question(self) -> str:
        """Why the user has to say what the names of control tokens mean in this source; or "" if there is no need."""
        return self.sample.evidence if self.sample and not self.special_tokens else ""

    def describe(self) -> str:
        if self.corpus is None:
            return f"{self.name}: not read"
        facts = [f"{self.corpus.label} ({self.corpus.identity.summary})"]
        facts += ["weight " + " then ".join(f"{weight:.3g}" for weight in self.weights)] * (self.weights != (1.0,))
        facts += [f"processor {self.processor_options.name}"] if self.processor_options else []
        facts += [f"filters {self.options.filter}"] if self.options.filter else []
        if side := self.options.side:
            facts.append(f"{'only' if side.is_held_out else 'without'} the rows of {side.describe()}")
        return f"{self.name}: {', '.join(facts)}"


class Request:
    """The arguments of a `PackedDataset`, with its sources looked up and its stages chosen."""

    def __init__(
        self,
        sources: list[Source],
        text: Text,
        processor: Any,
        tokenizer: TokenizerAdapter,
        objective: Objective,
        blocks: BlockConfig,
        order: OrderConfig,
        allow_fast: bool,
    ) -> None:
        if len(sources) > limits.SOURCES:
            raise ValueError(
                f"The mixture has {len(sources):,} sources, and it may have {limits.SOURCES:,}. Those that need no "
                "weight of their own can be one: Source([path, path, ...])."
            )
        self.tokenizer, self.objective, self.blocks, self.order = tokenizer, objective, blocks, order
        chosen = [options_of(processor if source.processor is None else source.processor) for source in sources]
        if sentinels := [name for one in chosen if isinstance(one, FillInMiddle) for name in one.sentinels or ()]:
            tokenizer.add_control_tokens({tokenizer.id_of(name, "Each sentinel") for name in sentinels})
        self.stages, self.cutter = objective.stages(tokenizer, blocks), Cutter(tokenizer)
        in_detail = self.stages.processor.needs_detail or bool({"offsets", "word_ids"} & set(blocks.extras))
        self.encoder = Encoder(tokenizer, self.cutter, allow_fast, in_detail)
        names = [source.name or f"source{index}" for index, source in enumerate(sources)]
        if len(set(names)) < len(names):
            raise ValueError(f"The sources need different names, not {names}")
        self.thresholds, shares = shares_of([source.schedule for source in sources])
        self.sources: list[ListedSource] = []
        self._source_count = len(sources)
        self.others: list[ListedSource] = []  # of the mixture that its one source was taken from
        self.held_out_texts: dict[tuple[str, ...], HeldOutTexts] = {}  # those of one split, so that each is read once
        for index, (name, source, weights, given) in enumerate(zip(names, sources, shares, chosen, strict=True)):
            bound = self.processor_for(given)
            # The dataset's column is that of its plain sources, unless the dataset's processor is meant to read it.
            is_for_others = bound and bound.convert and (source.processor is not None or text == "text")
            options = self.options_for(source, source.text or ("" if is_for_others else text), bound)
            corpus = self._open(source, options) if any(weights) else None
            meaning = source.special_tokens or ("text" if tokenizer.splits_special_tokens else None)
            sample = self._sample_of(corpus, given)
            self.sources.append(
                ListedSource(name, index, source, options, weights, corpus, given, bound, meaning, sample, corpus)
            )

    def _open(self, source: Source, options: ReadOptions) -> Corpus:
        """Sources that differ only in their filters, as those of `by` do, look up their files once."""
        for other in self.sources:
            if options.filter and other.corpus and other.source.has_rows_of(source):
                return other.corpus.with_filter(options.filter)
        return open_corpus(source, options, self.order.buffer_bytes)

    def _sample_of(self, corpus: Corpus | None, given: ProcessorOptions | None) -> ControlSample | None:
        has_text = self.tokenizer.control_tokens and not isinstance(given, TokenIds)
        return ControlSample(corpus, self.tokenizer.control_pattern) if corpus and has_text else None

    def processor_for(self, given: ProcessorOptions | None, date: str | None = None) -> Processor[Any] | None:
        if given is None:
            return None
        if type(self.stages.processor) is not PlainText:
            raise ValueError(
                f"Sentence pairs and whole-word masks need plain text, and not the processor {given.name!r}."
            )
        if isinstance(given, TokenIds) and self.encoder.in_detail:
            raise ValueError("Rows of token ids have no offsets or words. Leave those extras out.")
        return given.processor(Setting(self.tokenizer, self.stages.labeler.predicts_next, date))

    def options_for(self, source: Source, text: Text, processor: Processor[Any] | None) -> ReadOptions:
        convert, last = processor.convert if processor else None, self.stages.packer.special.last
        if convert and source.join_rows:
            raise ValueError(
                "join_rows= joins plain text, and this source's processor takes whole rows. Leave one out."
            )
        return ReadOptions(
            text=WholeRow(text or None) if convert else text,
            sample_by=source.sample_by or ("line" if source.join_rows else self.stages.packer.sample_by),
            encoding=source.encoding,
            delimiter=source.delimiter,
            field=source.field,
            csv_options=dict(source.csv_options or {}),
            max_row_bytes=source.max_row_bytes,
            cutter=self.cutter,
            end_marker="<|endoftext|>" if last is None else self.tokenizer.decode([last]),
            text_plan=TextPlan.of(
                self.blocks.block_size, source.sample_by in (None, "document") and not source.join_rows
            ),
            convert=convert,
            filter=Filter.of(source.filters),
            tokens=self._token_rules(source),
            sources=self._source_count,
        )

    def _token_rules(self, source: Source) -> TokenRules:
        starts, ends = self.tokenizer.document_marks
        blanks = (*starts, *ends, *[pad for pad in [self.tokenizer.pad] if pad is not None])
        needs_text = type(self.stages.processor) is not PlainText or self.encoder.in_detail
        vocabulary, takes_masks = self.tokenizer.size, self.stages.labeler.predicts_next
        return TokenRules(source.dtype, vocabulary, starts, ends, blanks, takes_masks, needs_text)

    @property
    def side(self) -> Side | None:
        """Without any source's portion."""
        side = self.sources[0].options.side
        return side and replace(side, portion=None)

    @property
    def is_held_out(self) -> bool:
        return bool(self.side and self.side.is_held_out)

    def with_sources(self, sources: list[ListedSource]) -> "Request":
        other = copy(self)
        other.sources = sources
        return other

    def with_idle_sources(self) -> "Request":
        """Look up the sources that have no weight too. One that cannot be found matters only once it is needed."""

        def looked_up(listed: ListedSource) -> ListedSource:
            try:
                return replace(listed, found=open_corpus(listed.source, listed.options, self.order.buffer_bytes))
            except DataError as error:
                return replace(listed, failure=str(error))

        return self.with_sources([each if each.found or each.failure else looked_up(each) for each in self.sources])

    def on_side(self, side: Side, portions: Mapping[int, Portion | None] = {}) -> "Request":
        """One side of a split, with the portions by the sources' indices.

        The held-out one has every source's rows once, in the order of the files.
        """
        sources = []
        for listed in self.sources:
            options = replace(listed.options, side=replace(side, portion=portions.get(listed.index)))
            found = listed.found and listed.found.with_options(options)
            sources.append(replace(listed, options=options, found=found, corpus=listed.corpus and found))
        other = self.with_sources(sources)
        if side.is_held_out:
            other = other.evenly()
            other.order = replace(self.order, shuffle=False, epochs=1, is_evaluation=True)
        return other

    def evenly(self) -> "Request":
        """All of every source, whatever its weight and its own epochs."""
        corpora = [listed.measured if listed.measured and listed.measured.segments else None for listed in self.sources]
        share = 1 / max(1, sum(map(bool, corpora)))
        other = self.with_sources(
            [
                replace(
                    listed, source=replace(listed.source, epochs=None), weights=(share * bool(corpus),), corpus=corpus
                )
                for listed, corpus in zip(self.sources, corpora, strict=True)
            ]
        )
        other.thresholds = (0,)
        other.order = replace(self.order, epochs=self.order.epochs or 1, is_evaluation=True)
        return other

    def with_held_out_rows_of(self, saved: Side | None, portions: Mapping[int, Portion | None]) -> "Request":
        """A run keeps what chose its held-out rows, whatever a new run would choose. Its new sources have no entry."""
        if not ((side := self.side) and saved and side.is_like(saved)):
            return self
        own = {listed.index: listed.portion for listed in self.sources}
        portions = {index: portions.get(index, own[index] if side.rule == saved.rule else None) for index in own}
        has_weight = {listed.name for listed in self.sources if any(listed.source.schedule.values())}
        has_weight |= {listed.name for listed in self.sources if listed.corpus and not self.is_held_out}
        left_out = tuple(name for name in saved.left_out if name not in has_weight)
        if (kept := replace(side, rule=saved.rule, left_out=left_out)) == side and portions == own:
            return self
        return self.on_side(kept, portions)

    def at_revisions(self, revisions: Mapping[str, str | None]) -> "Request":
        """For the held-out side of a split: with its Hub datasets at these commits, by the sources' names."""

        def moved(listed: ListedSource) -> ListedSource:
            if not listed.found or (revision := revisions.get(listed.name)) in (None, listed.found.revision):
                return listed
            return replace(listed, found=open_corpus(listed.source, listed.options, self.order.buffer_bytes, revision))

        sources = list(map(moved, self.sources))
        return self if all(map(is_, sources, self.sources)) else self.with_sources(sources).evenly()

    def check_measured_sources(self) -> None:
        """Those with the weight 0 have so far been allowed to be missing."""
        for listed in (*self.sources, *self.others):
            if listed.failure and not listed.is_left_out:
                raise DataError(
                    f"The source {listed.name} has the weight 0, but it is measured like the others, and it cannot be "
                    f"read. Take it out of the list of sources, or mend this: {listed.failure}"
                )

    def with_parsed(self, names: Collection[str]) -> "Request":
        """A run goes on taking the names of control tokens for tokens in these sources, unless the user says else."""
        if not (unsaid := {one.name for one in self.sources if one.name in names and not one.special_tokens}):
            return self
        other = copy(self)
        other.sources = [replace(one, special_tokens="parse") if one.name in unsaid else one for one in self.sources]
        return other

    def with_shares(self, shares: list[tuple[float, ...]]) -> "Request":
        """Those of a state, as they are. Dividing them by their sum once more could change their last digits."""
        other = copy(self)
        other.sources = [replace(listed, weights=own) for listed, own in zip(self.sources, shares, strict=True)]
        return other

    @property
    def balanced(self) -> dict[str, float]:
        """The weights that `balance` gave, by their keys."""
        weights = (listed.source.weight for listed in self.sources)
        return {weight.key: float(weight) for weight in weights if isinstance(weight, BalancedWeight)}

    def with_balanced(self, saved: Mapping[str, float]) -> "Request":
        """A run keeps those, though a newer commit on the Hub or another release may give other estimates."""
        if self.order.is_evaluation or all(saved.get(key, weight) == weight for key, weight in self.balanced.items()):
            return self
        sources = list(self.sources)
        for at, listed in enumerate(sources):
            if isinstance(now := listed.source.weight, BalancedWeight) and now.key in saved:
                sources[at] = replace(
                    listed, source=replace(listed.source, weight=BalancedWeight(saved[now.key], now.key))
                )
        return self.with_sources(sources).with_shares(shares_of([listed.source.schedule for listed in sources])[1])

    def with_weights(self, schedules: list[dict[int, float]]) -> "Request":
        """As if the sources had these. Only one that gets its first weight is looked up."""
        other = self.with_sources([])
        other.thresholds, shares = shares_of(schedules)
        for listed, weights in zip(self.sources, shares, strict=True):
            found, sample, failure = listed.found, listed.sample, listed.failure
            if any(weights) and not listed.corpus:
                if not found or (found.may_hold_text_files and found.options.text_plan != listed.options.text_plan):
                    found, failure = open_corpus(listed.source, listed.options, self.order.buffer_bytes), None
                sample = sample or self._sample_of(found, listed.processor_options)
            corpus = found if any(weights) else None
            other.sources.append(
                replace(listed, weights=weights, corpus=corpus, sample=sample, found=found, failure=failure)
            )
        return other

    def with_block_size(self, size: int) -> "Request":
        """Text files that have been looked up keep their passages, as a run's do until its next pass."""
        if size == self.blocks.block_size:
            return self
        other = self.with_sources([])
        other.blocks = replace(self.blocks, block_size=size)
        other.stages = self.objective.stages(self.tokenizer, other.blocks)
        for listed in self.sources:
            plan = TextPlan.of(size, listed.options.text_plan.by_stories)
            other.sources.append(replace(listed, options=replace(listed.options, text_plan=plan)))
        return other

    def only(self, listed: ListedSource) -> "Request":
        other = copy(self)
        other.thresholds, other.sources = (0,), [replace(listed, weights=(1.0,), corpus=listed.measured)]
        other.others = [*self.others, *(each for each in self.sources if each is not listed)]
        return other

    def with_extra(self, extra: str) -> "Request":
        """The same blocks, with one more entry for each token if the objective allows it."""
        if extra in self.blocks.extras or not self.stages.labeler.keeps_places:
            return self
        other = copy(self)
        other.blocks = replace(self.blocks, extras=(*self.blocks.extras, extra))
        other.stages = self.objective.stages(self.tokenizer, other.blocks)
        return other

    def new_stream(self, corpora: dict[int, Corpus] | None = None) -> StreamSpec:
        """The stream of a run that begins now. `corpora` stand in for those of the sources with these indices."""
        found = [(listed, (corpora or {}).get(listed.index, listed.corpus)) for listed in self.sources if listed.corpus]
        edges = list(accumulate((len(corpus.counts) for _, corpus in found), initial=0))
        sources = []
        for number, (listed, corpus) in enumerate(found):
            group = Group(range(edges[number], edges[number + 1]), partial(_itself, corpus))
            sources.append(
                SourceSpec(
                    listed.name,
                    listed.index,
                    listed.weights,
                    (group,),
                    group.find,
                    listed.source.epochs,
                    processor=listed.processor,
                    parses=listed.special_tokens == "parse",
                    filters=saved_form(listed.options.filter),
                )
            )
        rest = self.tokenizer, self.encoder, self.objective, self.stages, self.blocks, self.order
        return StreamSpec(tuple(sources), self.thresholds, DocumentIds(edges[-1]), *rest)


def _itself(corpus: Corpus) -> Corpus:
    return corpus
