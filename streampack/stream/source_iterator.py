"""One lane's rows from one source, epoch after epoch."""

from .._util.randomness import key_of
from ..formats.reader import Segment
from .bookmarks import Cursor, LaneId, SegmentCursor
from .resources import Resources
from .rotation import Rotation
from .schedule import Assignment, Schedule
from .segments import OpenSegment, RowChunk
from .spec import OrderConfig, SourceSpec
from .tracks import Tracks


class SourceIterator:
    """Reads one lane's shard of a source in each epoch, and can say at any time where it stands."""

    def __init__(
        self, source: SourceSpec, order: OrderConfig, key: int, lane: LaneId, cursor: Cursor, resources: Resources
    ) -> None:
        self._source, self._order, self._key, self._lane, self._resources = source, order, key, lane, resources
        self.epoch, self.tokens, self.bytes = cursor.epoch, cursor.tokens, cursor.bytes
        self._schedule: Schedule | None = None  # made at the first chunk, as it may open files
        self._place = cursor.opened, cursor.open

    @property
    def cursor(self) -> Cursor:
        opened, open = self._schedule.place if self._schedule else self._place
        return Cursor(self.epoch, opened, self.tokens, self.bytes, open)

    @property
    def is_done(self) -> bool:
        return self.epoch == self._order.epochs

    def take(self) -> RowChunk:
        schedule = self._schedule = self._schedule or self._plan_epoch()
        chunks = self._order.rules.chunks_a_window(self._source.weight)
        chunk = schedule.take(max(1, self._order.buffer_bytes // chunks))
        if schedule.is_finished:
            self._source.corpus.check_not_empty()
            self.epoch, self._schedule, self._place = self.epoch + 1, None, (0, ())
        return chunk

    def _plan_epoch(self) -> Schedule:
        corpus, order, lane, resources = self._source.corpus, self._order, self._lane, self._resources

        def open(segment: Segment, cursor: SegmentCursor) -> OpenSegment:
            opened = OpenSegment(corpus, segment, cursor, lane.number, resources)
            opened.start()
            return opened

        width = corpus.source.open_files or order.rules.open_files(lane.lanes, self._source.weight)
        assignment = Assignment(
            corpus,
            key_of(self._key, self.epoch) if order.shuffle else None,
            (lane.number + self.epoch) % lane.lanes,  # so that a lane whose shard holds no row gets one sooner or later
            lane.lanes,
            width if order.shuffle else 1,
            open,
            int(resources.bytes_ahead * self._source.weight),
        )
        kind = Tracks if order.shuffle and order.rules.paces_files and corpus.strata else Rotation
        return kind(assignment, *self._place)
