"""One lane's rows from one source, epoch after epoch."""

from .._util.randomness import key_of
from ..order.bookmarks import Cursor, GroupCursor, LaneId
from ..order.resources import Resources
from ..order.rotation import Rotation
from ..order.schedule import Assignment, Schedule, Strides, open_files
from ..order.segments import ALL_READ, GoneError, Reading, RowChunk
from ..order.tracks import Tracks
from .spec import StreamSpec


class SourceIterator:
    """Reads one lane's shard of a source in each epoch, and can say at any time where it stands.

    Each group of the source's files counts its own epochs, so files that join late are read as often as the others.
    Without a last epoch, the groups go through their epochs equally fast. With one, they are paced to end together.
    """

    def __init__(
        self, spec: StreamSpec, number: int, lane: LaneId, cursor: Cursor, resources: Resources, gone: frozenset[int]
    ) -> None:
        self._source, self._order = spec.sources[number], spec.order
        self._lane, self._resources, self._gone = lane, resources, gone
        self._key = key_of(spec.order.seed, "segments", lane.pass_number, number)
        groups = self._source.groups
        self._epochs = [spec.epochs_of(self._source, group, lane.pass_number) for group in groups]
        self.stage, self.tokens, self.bytes = cursor.stage, cursor.tokens, cursor.bytes
        self._cursors = [*cursor.groups, *(GroupCursor(group.repeats.start) for group in groups[len(cursor.groups) :])]
        self._schedules: dict[int, Schedule] = {}  # each is made at its first use, as it may open files
        self._live = self._unfinished()

    @property
    def cursor(self) -> Cursor:
        groups = list(self._cursors)
        for number, schedule in self._schedules.items():
            groups[number] = GroupCursor(groups[number].epoch, *schedule.place, groups[number].origin)
        return Cursor(tuple(groups), self.stage, self.tokens, self.bytes)

    @property
    def epoch(self) -> int:
        """How often all of the source has been read."""
        live = [self._cursors[number].epoch for number in self._live]
        return min(live, default=max(cursor.epoch for cursor in self._cursors))

    @property
    def epochs_read(self) -> float:
        """With the fraction of the present one. It is less than the truth until a row has been taken."""
        total = weights = 0.0
        for number, group in enumerate(self._source.groups):
            if self._epochs[number] != 0:
                schedule, corpus = self._schedules.get(number), len(self._source.groups) > 1 and group.find()
                weight = corpus.total_weight if corpus else 1
                total += weight * (self._cursors[number].epoch + (schedule.progress if schedule else 0))
                weights += weight
        return total / (weights or 1)

    @property
    def is_done(self) -> bool:
        return not self._live

    def begin_stage(self, stage: int) -> None:
        """Count from zero, or the mixture would go on chasing the shares of the stage before."""
        self.stage, self.tokens, self.bytes = stage, 0, 0
        for number in self._live if len(self._live) > 1 else ():
            self._cursors[number] = self._cursors[number]._replace(origin=int(self._epochs_read(number) * ALL_READ))

    def take(self, window_bytes: int) -> tuple[RowChunk, bool]:
        """The next rows, and whether an epoch has ended with them."""
        number = min(self._live, key=self._clock) if len(self._live) > 1 else self._live[0]
        source, schedule, cursor = self._source, self._schedule(number), self._cursors[number]
        chunks = max(128, int(4 / source.weights[self.stage]))
        chunk = schedule.take(max(1, window_bytes // chunks))
        chunk.source, chunk.may_repeat = source.index, cursor.epoch in source.groups[number].repeats
        if schedule.is_finished:
            if corpus := source.find():
                corpus.check_not_empty()
            self._cursors[number] = GroupCursor(cursor.epoch + 1, origin=cursor.origin)
            del self._schedules[number]
            self._live = self._unfinished()
        return chunk, schedule.is_finished

    def _unfinished(self) -> list[int]:
        return [
            number for number, last in enumerate(self._epochs) if last is None or self._cursors[number].epoch < last
        ]

    def _epochs_read(self, number: int) -> float:
        """Without shuffling, the groups take turns by whole epochs."""
        return self._cursors[number].epoch + (self._schedule(number).progress if self._order.shuffle else 0)

    def _clock(self, number: int) -> float:
        origin, last = self._cursors[number].origin / ALL_READ, self._epochs[number]
        return (self._epochs_read(number) - origin) / (1 if last is None else max(1e-9, last - origin))

    def _schedule(self, number: int) -> Schedule:
        if number not in self._schedules:
            self._schedules[number] = self._plan_epoch(number)
        return self._schedules[number]

    def _plan_epoch(self, number: int) -> Schedule:
        source, order, lane, cursor = self._source, self._order, self._lane, self._cursors[number]
        group = source.groups[number]
        if self._gone.issuperset(group.parts) or (corpus := group.find()) is None:
            raise GoneError(group.parts.start)
        share = max(source.weights) * len(group.parts) / sum(len(other.parts) for other in source.groups)
        key = key_of(self._key, "group", number) if number else self._key
        assignment = Assignment(
            Reading(
                corpus,
                lane.number,
                self._resources,
                group.parts.start,
                source.removed,
                self._gone,
                source.processor,
                key_of(key, "rows", cursor.epoch),
            ),
            key_of(key, cursor.epoch) if order.shuffle else None,
            (lane.number + cursor.epoch) % lane.lanes,  # so that a lane whose shard is empty gets rows sooner or later
            lane.lanes,
            (corpus.source.open_files or open_files(lane.lanes, share)) if order.shuffle else 1,
            int(self._resources.bytes_ahead * share),
            Strides.of(corpus, lane.lanes),
        )
        kind = Tracks if order.shuffle and corpus.strata else Rotation
        return kind(assignment, cursor.opened, cursor.open)
