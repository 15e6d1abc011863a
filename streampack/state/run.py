"""A run, which is its record bound to the dataset that reads it now, and a position in it."""

import dataclasses
import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from .._util.threads import cached
from ..blocks.objectives.base import BlockConfig, Objective, Stages
from ..blocks.spec import Group, OrderConfig, SourceSpec, StreamSpec
from ..blocks.stats import SourceProgress
from ..config import Request
from ..corpus.copies import HeldOutRows, HeldOutTexts
from ..corpus.corpus import Corpus
from ..corpus.drift import NO_DRIFT
from ..corpus.filter_checks import check_columns
from ..corpus.functions import check_repeatable
from ..corpus.held_out import portion_of
from ..corpus.ids import DocumentIds
from ..corpus.line_rows import check_rows
from ..corpus.segments import ALL_READ
from ..errors import DataError
from ..order.bookmarks import Bookmark, next_block
from ..order.phases import Stretch
from ..storage.base import Missing
from ..tokenization.processors import Function
from ..tokenization.processors.base import Processor
from .records import FUNCTION, NO_HISTORY, History, RunRecord, Settings, SourceRecord, SpecRecord
from .relocate_files import SourceFinder
from .snapshot import describe_new_run, describe_source
from .validity import parsing


class Run:
    """A run that begins with this dataset. Its record is made when a state is first asked for."""

    has_changed = False  # whether it differs from the state that it was made from
    settled: Collection[str] = ()  # the sources for which the state says what the names of control tokens mean
    finders: Sequence[SourceFinder] = ()

    def __init__(self, request: Request) -> None:
        self.request = request
        self.unchecked = [listed.corpus for listed in request.sources if listed.corpus]  # those new to the run
        self.with_unchecked_filters = list(self.unchecked)

    def check_sources(self) -> None:
        """Before the first batch, raise if the user has to say how a source is meant."""
        while self.with_unchecked_filters:
            check_columns(self.with_unchecked_filters[0])
            del self.with_unchecked_filters[0]
        for listed in self.request.sources:
            has_function = callable(listed.options.given_text) or isinstance(listed.processor_options, Function)
            if listed.corpus and has_function and listed.corpus in self.unchecked:
                check_repeatable(listed.corpus)
        while self.unchecked:
            check_rows(self.unchecked[0])
            del self.unchecked[0]
        self._check_control_tokens()

    @cached
    def record(self) -> RunRecord:
        return describe_new_run(self.request)

    @cached
    def spec(self) -> StreamSpec:
        """The stream as it is since the last change."""
        spec = self.request.new_stream()
        return _without_copies(spec, self.record.specs[0], self.request) if self.request.side else spec

    @property
    def as_new(self) -> StreamSpec:
        """The stream of the sources as they are now, with no past."""
        return self.spec

    def in_another_pass(self) -> "Run":
        return self

    def take_over(self, other: "Run") -> None:
        """A running job does not check again what it has checked before a change."""
        checked = {listed.corpus for listed in other.request.sources} - set(other.with_unchecked_filters)
        self.with_unchecked_filters = [corpus for corpus in self.with_unchecked_filters if corpus not in checked]

    def _check_control_tokens(self) -> None:
        """Raise if a source seems to hold control tokens on purpose, and nothing says how to read them."""
        for listed in self.request.sources:
            if listed.corpus and listed.name not in self.settled and (evidence := listed.open_question()):
                raise DataError(
                    f"{listed.corpus.label}: {evidence}. They would be trained on as ordinary characters. If they are "
                    "meant as tokens, as when a chat template has been applied, pass Source(..., "
                    "special_tokens='parse'). If the text only mentions them, pass Source(..., special_tokens='text')."
                )


class ResumedRun(Run):
    """A run that a state describes. There is a finder for each of its sources."""

    def __init__(
        self, request: Request, record: RunRecord, finders: Sequence[SourceFinder], settled: Collection[str]
    ) -> None:
        super().__init__(request)
        self._record, self.finders, self.settled, self.unchecked = record, finders, settled, []

    @cached
    def record(self) -> RunRecord:
        return self._record

    @cached
    def spec(self) -> StreamSpec:
        specs: list[StreamSpec] = []
        held_out: dict[bytes, HeldOutTexts | None] = {}  # it takes long to find for many files, and seldom changes
        for record, fold in zip_longest(self.record.specs, self.record.folds, fillvalue=()):
            assert isinstance(record, SpecRecord)
            spec = self._spec_of(record, tuple(specs), fold)
            if self.request.side and not fold:
                sources = [replace(source, weights=(source.is_active,)) for source in record.sources]
                if (key := msgspec.json.encode([sources, record.idle_digests])) not in held_out:
                    held_out[key] = _without_copies(spec, record, self.request).held_out
                spec = dataclasses.replace(spec, held_out=held_out[key])
            specs.append(spec)
        return specs[-1]

    @property
    def as_new(self) -> StreamSpec:
        spec = self.request.new_stream({source.index: source.corpus for source in self.spec.active})
        return dataclasses.replace(spec, held_out=self.spec.held_out)

    def in_another_pass(self) -> Run:
        """A pass begins with the settings that the last one ended with, and needs nothing else of it."""
        *earlier, last = self.record.specs
        sources = []
        for number, source in enumerate(last.sources):
            plan_of, drift_of = self.finders[number].plan_for_new_pass, self.finders[number].drift_for_new_pass
            groups = [replace(group, plan=plan_of(group), repeats=(0, 0), rotation=None) for group in source.groups]
            if source.is_active:
                groups = [replace(group, drift=drift_of(group)) for group in groups]
            elif read_in := [spec for spec in earlier if spec.reads(number)]:
                limits = read_in[-1].settings.epochs, source.most_epochs  # a pass that was cut short counts in full
                groups = [
                    replace(group, count=group.count.before(group.count.pass_number + 1, *limits)) for group in groups
                ]
            sources.append(replace(source, groups=tuple(groups)))
        spec = replace(last, sources=tuple(sources), first_slot=0, gone=frozenset())
        if (spec,) == self.record.specs and not self.record.foreign_slots:
            return self
        record = replace(self.record, specs=(spec,), foreign_slots=0, unspread_slots=0, folds=())
        return ResumedRun(self.request, record, self.finders, self.settled)

    def _spec_of(self, record: SpecRecord, earlier: tuple[StreamSpec, ...], fold: tuple[Stretch, ...]) -> StreamSpec:
        request, settings = self.request, record.settings
        return StreamSpec(
            tuple(self._source_of(number, source) for number, source in enumerate(record.sources)),
            record.thresholds,
            DocumentIds(self.record.first_parts),
            request.tokenizer,
            request.encoder,
            *stages_for(request, settings),
            OrderConfig(
                settings.shuffle, settings.seed, settings.epochs, settings.buffer_bytes, request.order.is_evaluation
            ),
            record.first_slot,
            earlier,
            record.gone,
            self.record.foreign_slots,
            fold=fold,
            may_spread=record.first_slot >= self.record.unspread_slots,
        )

    def _source_of(self, number: int, record: SourceRecord) -> SourceSpec:
        finder = self.finders[number]
        return SourceSpec(
            self.record.specs[-1].sources[number].name,
            finder.listed.index if finder.listed else len(self.request.sources) + number,
            record.weights,
            tuple(
                Group(
                    one.parts,
                    partial(finder.filtered, one, record.options.filters),
                    one.count,
                    range(*one.repeats),
                    one.rotation,
                    one.drift or NO_DRIFT,
                    one.drift is None,
                )
                for one in record.groups
            ),
            finder.whole,
            record.most_epochs,
            record.removed,
            finder.processor(record),
            record.parses,
            record.options.filters,
        )


def _without_copies(spec: StreamSpec, record: SpecRecord, request: Request) -> StreamSpec:
    """On the training side of a split, a stream knows the held-out rows of all the sources that were listed with it.

    Each spec of a pass goes by its own files, so a window from before a change can be built again.
    """
    if not request.side or request.is_held_out:
        return spec
    found = [
        _held_out_rows(corpus, source.processor, described, {part - group.parts.start for part in source.removed})
        for source, described in zip(spec.sources, record.sources, strict=True)
        for group in (source.groups if source.is_active else ())
        if (corpus := group.find()) and not source.removed.issuperset(group.parts)
    ]
    for listed in (*(each for each in request.sources if each.name in record.idle_digests), *request.others):
        paused = (source.find() for source in spec.sources if source.index == listed.index)  # at the run's commit
        if corpus := listed.measured and (next(paused, None) or listed.measured):
            found.append(_held_out_rows(corpus, listed.processor, describe_source(listed, corpus, (), None), set()))
    found.sort(key=lambda rows: rows.key)
    known = request.held_out_texts.setdefault(tuple(rows.key for rows in found), HeldOutTexts(found))
    return dataclasses.replace(spec, held_out=known)


def _held_out_rows(
    corpus: Corpus, processor: Processor[Any] | None, record: SourceRecord, removed: set[int]
) -> HeldOutRows:
    assert corpus.options.side is not None
    side = dataclasses.replace(corpus.options.side, is_held_out=True)
    corpus = corpus.with_options(dataclasses.replace(corpus.options, side=side))
    # What is missing cannot be read. If a window held a copy of it, its lane goes back as for any file that is gone.
    files = corpus.listing.files if corpus.listing else []
    removed = {part for part, file in enumerate(files) if part in removed or isinstance(file.storage, Missing)}
    facts = corpus.label, corpus.identity, side.rule, portion_of(side), record.options, record.processor, record.facts
    plan = corpus.plan("")
    key = json.dumps(msgspec.to_builtins([*facts, removed, plan and plan.text], order="deterministic"))
    return HeldOutRows(corpus, processor.convert if processor else None, frozenset(removed), key)


def stages_for(request: Request, settings: Settings) -> tuple[Objective, Stages, BlockConfig]:
    """The dataset's stages, with the packer that these settings had.

    The processor and the labeler stay the dataset's: an old window is only built to see what is left of it.
    """
    options = {name: value for name, value in settings.objective_options.items() if value != FUNCTION}
    objective: Any = request.objective
    with parsing():
        objective = dataclasses.replace(
            objective, **{name: options[name] for name in objective.saved_options if name in options}
        )
    blocks = dataclasses.replace(request.blocks, block_size=settings.block_size, packing=settings.packing)
    if (objective, blocks) == (request.objective, request.blocks):
        return request.objective, request.stages, blocks
    return objective, request.stages._replace(packer=objective.stages(request.tokenizer, blocks).packer), blocks


@dataclass(frozen=True, eq=False)
class Position:
    """A pass and a slot in it. The bookmarks only make it quicker to get there."""

    run: Run
    lanes: int | None = None  # None until the first start, unless the user chose
    pass_number: int = 0
    slot: int = 0
    worker: tuple[int, int] | None = None  # index and count, if this is one DataLoader worker's position
    bookmarks: tuple[Bookmark, ...] = ()
    tokens_before: int | None = 0  # trained in earlier passes over all ranks, if that is known
    history: History = NO_HISTORY

    def start_of(self, pass_number: int, tokens_in_pass: int | None = None) -> "Position":
        """`tokens_in_pass` is the length of this pass, if it has ended and the next one is meant."""
        tokens = self.tokens_before if pass_number == self.pass_number else None if pass_number else 0
        if tokens_in_pass is not None and self.tokens_before is not None:
            tokens = self.tokens_before + tokens_in_pass
        history = replace(self.history, gaps=0)
        return Position(self.run.in_another_pass(), self.lanes, pass_number, tokens_before=tokens, history=history)


def progress_at(position: Position, slot: int, bookmarks: Iterable[Bookmark]) -> dict[str, SourceProgress]:
    """How much of each source the run has had. A lane with no bookmark here counts as the mean of the others."""
    spec, lanes, latest = position.run.spec, position.lanes or 1, dict[int, Bookmark]()
    for mark in sorted(bookmarks, key=lambda mark: mark.window):
        if mark.first_block < next_block(slot, mark.lane, lanes):
            latest[mark.lane] = mark
    totals = np.zeros((len(spec.sources), 2))
    for lane, mark in latest.items():
        totals[: len(mark.before)] += [
            (one.tokens, one.epochs) for one in mark.tallies_at(next_block(slot, lane, lanes))
        ]
    scale = min(slot, lanes) / max(1, len(latest))
    earlier, found = [*position.history.tokens, *[0] * len(spec.sources)], {}
    for source, before, (tokens, epochs) in zip(spec.sources, earlier, (totals * scale).tolist(), strict=False):
        each_pass = spec.order.epochs if source.is_active else 0
        passed = source.groups[0].count.before(position.pass_number, each_pass, source.most_epochs).epochs
        found[source.name] = SourceProgress(before + round(tokens), passed + epochs / ALL_READ / lanes)
    return found | {
        listed.name: SourceProgress(0, 0.0) for listed in position.run.request.sources if listed.name not in found
    }
