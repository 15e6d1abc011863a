"""One lane's rows from one source: its backlog, and then epoch after epoch."""

from functools import partial
from typing import Any

from msgspec.structs import replace

from .._util.randomness import key_of
from ..corpus.copies import HeldOutTexts
from ..corpus.drift import NO_DRIFT
from ..corpus.segments import ALL_READ, GoneError, ReadCache, Reading, RowChunk
from ..formats.filters import saved_form
from ..formats.pieces import Piece
from ..order.bookmarks import Cursor, GroupCursor
from ..order.rotation import Rotation
from ..order.schedule import Assignment, Schedule, Strides, open_files
from ..order.tracks import Tracks
from .backlog import Backlog, ReturnedChunk, ReturnedRow
from .packing.documents import WHOLE_ROW
from .spec import LanePhase, StreamSpec


class SourceIterator:
    """Reads one lane's shard of a source in each epoch, and can say at any time where it stands.

    Each group of the source's files counts its own epochs, so files that join late are read as often as the others.
    Without a last epoch, the groups go through their epochs equally fast. With one, they are paced to end together.
    """

    def __init__(self, where: LanePhase, number: int, cursor: Cursor, cache: ReadCache) -> None:
        spec, lane = where.spec, where.lane
        self._where, self._number, self._source, self._order = where, number, spec.sources[number], spec.order
        self._spec, self._weight = spec, where.weights[number]
        self._key = key_of(spec.order.seed, "segments", lane.pass_number, number)
        groups = self._source.groups
        self._epochs = [spec.epochs_of(self._source, group, lane.pass_number) for group in groups]
        self.tokens, self.bytes, self.cache = cursor.tokens or 0, cursor.bytes, cache
        self.is_counting, self.repeated_tokens = cursor.tokens is not None, cursor.repeated_tokens
        self._cursors = [*cursor.groups, *(GroupCursor(group.repeats.start) for group in groups[len(cursor.groups) :])]
        self._schedules: dict[int, Schedule] = {}  # each is made at its first use, as it may open files
        self._live = self._unfinished()
        now = self._source.processor, self._source.removed, where.gone, self._source.filters
        cache.drop_segments(
            lambda old: (old.processor, old.removed, old.gone, saved_form(old.corpus.options.filter)) != now
        )
        self._has_met_copies = self._has_text = False
        self._backlog = Backlog(cursor.backlog)
        if not all(map(self._is_wanted, self._backlog)):
            self._backlog.replace(filter(self._is_wanted, self._backlog))

    @property
    def cursor(self) -> Cursor:
        groups = list(self._cursors)
        for number, schedule in self._schedules.items():
            groups[number] = GroupCursor(groups[number].epoch, *schedule.place, groups[number].origin)
        tokens = self.tokens if self.is_counting else None
        return Cursor(tuple(groups), self._backlog.packed, tokens, self.bytes, self.repeated_tokens)

    @property
    def epoch(self) -> int:
        """How often all of the source has been read."""
        live = [self._cursors[number].epoch for number in self._live]
        return min(live, default=max(cursor.epoch for cursor in self._cursors))

    @property
    def epochs_read(self) -> float:
        """With the fraction of the present one. It is less than the truth until a new row has been taken."""
        if self._backlog:
            return min(self.epoch, self._backlog.first.origin.epoch)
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
        return not (self._live or self._backlog)

    def begin_counting(self) -> None:
        """Count from zero, or the mixture would go on chasing the shares of the phase before."""
        self.is_counting, self.tokens, self.bytes = True, 0, 0
        for number in self._live if len(self._live) > 1 else ():
            self._cursors[number] = replace(self._cursors[number], origin=int(self._epochs_read(number) * ALL_READ))

    def give_back(self, rows: list[ReturnedRow]) -> None:
        """At the end of a phase. They are the next to be taken."""
        self._backlog.replace([*rows, *self._backlog])
        for schedule in self._schedules.values():
            self.cache.keep_segments(schedule.segments)

    def take(self, window_bytes: int) -> tuple[RowChunk, bool]:
        """The next rows, and whether an epoch has ended with them."""
        quota = self._quota(window_bytes)
        chunk, ends_epoch = self._take_returned(quota) if self._backlog else self._take_new(quota)
        chunk.source = self._source.index
        if held_out := self._spec.held_out:
            self._drop_copies(chunk, held_out, ends_epoch)
        return chunk, ends_epoch

    def _quota(self, window_bytes: int) -> int:
        """A rare source comes in small chunks, so that most windows have some of it."""
        return max(1, window_bytes // max(128, int(4 / self._weight)))

    def _drop_copies(self, chunk: RowChunk, held_out: HeldOutTexts, ends_epoch: bool) -> None:
        """It is done to a chunk that has been taken, so that no cursor depends on what is held out elsewhere."""
        if chunk.texts and (is_copy := held_out.copies_among(chunk.texts)).any():
            chunk.issues["held_out_copies"] += int(is_copy.sum())
            chunk.keep((~is_copy).tolist())
            self._has_met_copies = True
        for row, text in enumerate(chunk.texts) if Piece in map(type, chunk.texts) else ():
            if isinstance(text, Piece) and text.cuts:
                chunk.texts[row], count = held_out.without_copied_pieces(text)
                chunk.issues["held_out_copies"] += count
        self._has_text |= bool(chunk.texts)
        if ends_epoch and self._has_met_copies and not self._has_text and (corpus := self._source.find()):
            held_out.check_leaves_text(corpus)

    def _take_new(self, quota: int) -> tuple[RowChunk, bool]:
        number = min(self._live, key=self._clock) if len(self._live) > 1 else self._live[0]
        source, schedule, cursor = self._source, self._schedule(number), self._cursors[number]
        chunk = schedule.take(quota)
        chunk.phase, chunk.may_repeat = self._where.number, cursor.epoch in source.groups[number].repeats
        if schedule.is_finished:
            if corpus := source.find():
                corpus.check_not_empty()
            self._cursors[number] = GroupCursor(cursor.epoch + 1, origin=cursor.origin)
            del self._schedules[number]
            self._live = self._unfinished()
        return chunk, schedule.is_finished

    def _take_returned(self, quota: int) -> tuple[RowChunk, bool]:
        backlog, origin = self._backlog, self._backlog.first.origin
        phase, earlier = treatment = self._treatment(backlog.first)
        spec = self._where.spec_of(phase)
        reading = self._reading(origin.group, origin.epoch, spec.sources[self._number].processor)
        room, was = self._spec.stages.packer.room, None if earlier is None else self._where.spec_of(earlier)
        chunk = ReturnedChunk(phase=phase, spec=spec, room=room, earlier=was)
        while backlog and chunk.weight < quota:
            if (row := backlog.first).origin != origin or self._treatment(row) != treatment:
                break
            wanted = (other.ordinal for other in backlog if other.origin == origin)
            if self.cache.add_row(chunk, reading, origin.segment, row.ordinal, wanted):
                chunk.spans.append(row.spans)
            backlog.pop()
        if not backlog:
            self.cache.forget_rows()
            return chunk, self._cursors[origin.group].epoch > origin.epoch
        return chunk, backlog.first.origin.group == origin.group and backlog.first.origin.epoch > origin.epoch

    def _treatment(self, row: ReturnedRow) -> tuple[int, int | None]:
        """The phase whose settings are to make a returned row's tokens, and its own phase if those may now differ.

        Spans count tokens, so a row that was handed out in part must get the tokens that it had.
        """
        if _tokenize_alike(self._where.spec_of(row.phase), self._spec, self._number):
            return self._where.number, None
        return (self._where.number, row.phase) if row.spans == WHOLE_ROW else (row.phase, None)

    def _is_wanted(self, row: ReturnedRow) -> bool:
        """Its file may have left the run since, or its epoch."""
        (group, epoch, segment), source = row.origin, self._source
        last = self._epochs[group]
        return (last is None or epoch < last) and source.groups[group].parts[segment.part] not in source.removed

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

    def _key_of(self, number: int) -> int:
        return key_of(self._key, "group", number) if number else self._key

    def _reading(self, number: int, epoch: int, processor: Any) -> Reading:
        where, group = self._where, self._source.groups[number]
        if where.gone.issuperset(group.parts) or (corpus := group.find()) is None:
            raise GoneError(group.parts.start)
        return Reading(
            corpus,
            where.lane.number,
            where.resources,
            number,
            epoch,
            group.parts.start,
            self._source.removed,
            where.gone,
            processor,
            key_of(self._key_of(number), "rows", epoch),
        )

    def _schedule(self, number: int) -> Schedule:
        if number not in self._schedules:
            self._schedules[number] = self._plan_epoch(number)
        return self._schedules[number]

    def _plan_epoch(self, number: int) -> Schedule:
        source, order, lane, cursor = self._source, self._order, self._where.lane, self._cursors[number]
        group, reading = source.groups[number], self._reading(number, cursor.epoch, source.processor)
        corpus = reading.corpus
        share = max(source.weights) * len(group.parts) / sum(len(other.parts) for other in source.groups)
        has_tracks = order.shuffle and corpus.strata and not group.rotation
        width = open_files(lane.lanes, share, 0 if group.is_of_old_pass else corpus.in_long_ranges)
        assignment = Assignment(
            corpus,
            partial(self.cache.open, reading),
            key_of(self._key_of(number), cursor.epoch) if order.shuffle else None,
            (lane.number + cursor.epoch) % lane.lanes,  # so that a lane whose shard is empty gets rows sooner or later
            lane.lanes,
            (corpus.source.open_files or group.rotation or width) if order.shuffle else 1,
            int(self._where.resources.bytes_ahead * share),
            Strides(1, 1) if group.rotation else Strides.of(corpus, lane.lanes),
            (group.drift or corpus.drift()) if has_tracks else NO_DRIFT,
            self._quota(order.buffer_bytes) * lane.lanes / max(1, corpus.likely_text_bytes()),
            group.is_of_old_pass,
        )
        if not has_tracks:
            return Rotation(assignment, cursor.opened, cursor.open)
        tracks = Tracks(assignment, cursor.opened, cursor.open)
        if lane.number == 0:
            mixed = tracks.depths * lane.lanes, order.buffer_bytes * lane.lanes
            is_new = not (cursor.epoch or cursor.opened or order.is_evaluation)
            corpus.warn_of_poor_mixing(assignment.drift, *mixed, self._where.resources.later if is_new else None)
        return tracks


def _tokenize_alike(old: StreamSpec, new: StreamSpec, number: int) -> bool:
    processor, was, now = new.sources[number].processor, old.stages.packer, new.stages.packer
    is_cut_alike = processor is None or processor.too_long == "split" or was.room == now.room
    is_read_alike = (
        old.sources[number].processor is processor and old.sources[number].parses == new.sources[number].parses
    )
    return is_read_alike and was.special == now.special and is_cut_alike
