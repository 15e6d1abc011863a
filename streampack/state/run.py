"""A run: the record of its phases, bound to the dataset that reads it now."""

from dataclasses import replace
from functools import partial
from typing import Any

from .._util.threads import cached
from ..blocks.objectives.base import BlockConfig, Objective, Stages
from ..blocks.spec import Group, OrderConfig, Phase, SourceSpec, StreamSpec
from ..config import Request
from ..corpus.ids import DocumentIds
from .records import FUNCTION, PhaseRecord, RunRecord, Settings
from .relocate_files import SourceFinder
from .snapshot import describe_new_run


class Run:
    """A run that begins with this dataset. Its record is made when a state is first asked for."""

    has_changed = False  # whether it differs from the state that it was made from

    def __init__(self, request: Request) -> None:
        self.request = request

    @cached
    def record(self) -> RunRecord:
        return describe_new_run(self.request)

    @cached
    def spec(self) -> StreamSpec:
        """The stream of the last phase."""
        return self.request.new_stream()

    @property
    def as_new(self) -> StreamSpec:
        """The stream of the sources as they are now, with no past."""
        return self.spec

    def in_another_pass(self) -> "Run":
        return self


class ResumedRun(Run):
    """A run that a state describes. There is a finder for each of its sources."""

    def __init__(self, request: Request, record: RunRecord, finders: list[SourceFinder]) -> None:
        super().__init__(request)
        self._record, self._finders = record, finders

    @cached
    def record(self) -> RunRecord:
        return self._record

    @cached
    def spec(self) -> StreamSpec:
        specs: list[StreamSpec] = []
        for phase in self.record.phases:
            specs.append(self._spec_of(phase, tuple(specs)))
        return specs[-1]

    @property
    def as_new(self) -> StreamSpec:
        return self.request.new_stream({source.index: source.corpus for source in self.spec.active})

    def in_another_pass(self) -> Run:
        """A pass begins with the settings that the last one ended with, and needs nothing else of it."""
        *earlier, last = self.record.phases
        if not earlier and not any(group.repeats for source in last.sources for group in source.groups):
            return self
        sources = []
        for number, source in enumerate(last.sources):
            groups = [replace(group, repeats=range(0)) for group in source.groups]
            if not source.is_active and (read_in := [phase for phase in earlier if phase.reads(number)]):
                limits = read_in[-1].settings.epochs, source.most_epochs  # a pass that was cut short counts in full
                groups = [
                    replace(group, count=group.count.before(group.count.pass_number + 1, *limits)) for group in groups
                ]
            sources.append(replace(source, groups=tuple(groups)))
        phase = replace(last, sources=tuple(sources), first_slot=0, gone=frozenset())
        return ResumedRun(self.request, replace(self.record, phases=(phase,)), self._finders)

    def _spec_of(self, phase: PhaseRecord, earlier: tuple[StreamSpec, ...]) -> StreamSpec:
        request, settings = self.request, phase.settings
        sources = tuple(self._source_of(phase, number, earlier) for number in range(len(phase.sources)))
        before = earlier[-1].sources if earlier else ()
        removes = any(
            old.removed != new.removed or old.is_active > new.is_active
            for old, new in zip(before, sources, strict=False)
        )
        return StreamSpec(
            sources,
            phase.thresholds,
            DocumentIds(self.record.first_parts),
            request.tokenizer,
            request.encoder,
            *stages_for(request, settings),
            OrderConfig(
                settings.shuffle,
                settings.seed,
                settings.epochs,
                settings.buffer_bytes,
                request.order.is_evaluation,
            ),
            Phase(phase.first_slot, earlier, phase.gone, removes),
        )

    def _source_of(self, phase: PhaseRecord, number: int, earlier: tuple[StreamSpec, ...]) -> SourceSpec:
        record, finder = phase.sources[number], self._finders[number]
        read_in = [at for at, before in enumerate(self.record.phases[: len(earlier)]) if before.reads(number)]
        return SourceSpec(
            self.record.phases[-1].sources[number].name,
            finder.listed.index if finder.listed else len(self.request.sources) + number,
            record.weights,
            tuple(
                Group(group.parts, partial(finder.corpus, group), group.count, group.repeats) for group in record.groups
            ),
            finder.whole,
            record.most_epochs,
            record.removed,
            max(read_in, default=None),
            finder.processor(record),
        )


def stages_for(request: Request, settings: Settings) -> tuple[Objective, Stages, BlockConfig]:
    """The dataset's stages, with the packer that these settings had.

    The processor and the labeler stay the dataset's: an earlier phase is only built to hand its text on to them.
    """
    options = {name: value for name, value in settings.objective_options.items() if value != FUNCTION}
    objective: Any = request.objective
    objective = replace(objective, **{name: options[name] for name in objective.saved_options if name in options})
    blocks = replace(request.blocks, block_size=settings.block_size, packing=settings.packing)
    if (objective, blocks) == (request.objective, request.blocks):
        return request.objective, request.stages, blocks
    return objective, request.stages._replace(packer=objective.stages(request.tokenizer, blocks).packer), blocks
