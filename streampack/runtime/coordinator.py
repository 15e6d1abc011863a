"""What the ranks of one pass tell each other. None of it is a collective."""

import atexit
import os
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakSet

from .._util.packed_json import pack_arrays, unpack_arrays
from .._util.threads import LONGEST_WAIT, STALL_SECONDS, Pool, pause
from ..blocks.rendering import Blocks
from ..errors import StreamPackError, logger
from ..order.bookmarks import Bookmark
from ..state.codec import read_bookmarks, write_bookmarks
from .store import HEARTBEAT_SECONDS, Listener, Store

_RECENT_OPENINGS = 64
_PASSES_KEPT = 8  # after the slowest rank has gone past them
_SWEEP_SECONDS = 5.0
_STEPS_OFFERED = 32  # spare blocks stay in the store for so many steps, and for as long as a rank would wait for them
_WINDOWS_LENT = 2  # the same for a lane's windows: the one that its owner is in, and the next
_LONGEST_VALUE = 4 << 20  # torch's store refuses one of 8 MB
_COUNTS = ""  # the name of a block's counts among its fields


@dataclass
class Visit:
    """One rank's part in one pass. It outlives a loop, since another loop may go through the same pass."""

    ranks: int
    keys: set[str] = field(default_factory=set)
    lengths: dict[int, tuple[int, bool]] = field(default_factory=dict)  # as it has published them, by lane
    number: int = 0  # of passes that this process had begun when it last joined this one
    users: WeakSet[Any] = field(default_factory=WeakSet)

    def is_long_before(self, passes: int) -> bool:
        return not self.users and self.number + _PASSES_KEPT <= passes


class Place(NamedTuple):
    """Where a batch begins."""

    run: int = 0  # a digest
    pass_number: int = 0
    slot: int = 0


def place_key(process: int) -> str:
    return f"place/{process}"


def polls(purpose: str) -> Iterator[float]:
    """The seconds waited so far, at growing intervals and without end. A long wait is logged."""
    began = logged = time.monotonic()
    while True:
        yield (now := time.monotonic()) - began
        if now - logged > STALL_SECONDS:
            logged = now
            logger.warning("streampack: waited %.0f s for the other ranks %s", now - began, purpose)
        time.sleep(min(0.5, 0.001 + (now - began) / 10))


class Peers:
    """What this process keeps in the store: a heartbeat, the passes that it has begun, and their keys."""

    def __init__(self, store: Store, process_rank: int) -> None:
        self.store, self.process_rank = store, process_rank
        self.openings: dict[str, None] = {}  # each place at which a loop has begun
        self._instances: Counter[str] = Counter()
        self._visits: dict[tuple[str, int], Visit] = {}
        self._passes = 0
        self.began = time.time()
        self._heartbeats: set[str] = set()  # one for each rank and world size that it has had
        self.place = list(Place())  # of the batch that it took last; a heartbeat has this very list as its note
        self.expiring: dict[str, float] = {}  # keys, each with the time from which it may be deleted
        self._farewells: dict[str, Any] = {}
        self._process = os.getpid()
        Pool(1).submit(self._keep_sweeping)
        atexit.register(self._wait_for_farewells)

    def name_stream(self, digest: str) -> str:
        """Two datasets can look alike and differ, in a text function say, so they are also counted."""
        self._instances[digest] += 1
        return f"{digest}.{self._instances[digest]}"

    def visit(self, name: str, rank: int, ranks: int, user: Any) -> Visit:
        self.store.forget()
        if (visit := self._visits.get((name, rank))) is None:
            visit, self._passes = Visit(ranks), self._passes + 1
        visit.number = self._passes
        visit.users.add(user)
        self._visits[name, rank] = visit
        self._heartbeats.add(_heartbeat_key(rank, ranks))
        for key in self._heartbeats.copy():
            self.store.beat(key, note=self._passes)
        return visit

    def show(self, place: Place) -> None:
        self.place[:] = place
        self.store.beat(place_key(self.process_rank), self.place)

    def open(self, opening: str) -> None:
        self.openings.pop(opening, None)
        self.openings[opening] = None
        self.store.put(f"openings/{self.process_rank}", list(self.openings)[-_RECENT_OPENINGS:])

    def _keep_sweeping(self) -> None:
        """Delete our keys that have expired, and those of the passes that every rank has long left."""
        listener = Listener(self.store)
        while True:
            pause(_SWEEP_SECONDS)
            expired = [key for key, due in self.expiring.copy().items() if due < time.monotonic()]
            self.store.delete(key for key in expired if self.expiring.pop(key, None))
            old = {at: visit for at, visit in self._visits.copy().items() if visit.is_long_before(self._passes)}
            sizes = {visit.ranks for visit in old.values()}
            with suppress(RuntimeError):
                heartbeats = listener.listen([_heartbeat_key(rank, size) for size in sizes for rank in range(size)])
                slowest = min((beat.note if beat.changed_at > listener.began else 0 for beat in heartbeats), default=0)
                for at, visit in old.items():
                    if visit.is_long_before(slowest):
                        del self._visits[at]
                        self.store.delete(visit.keys)

    def stay_for(self, keys: list[str], value: Any = True) -> None:
        """Rank 0 may host the store, so it must not exit before the others have read what they wait for."""
        if self.process_rank == 0:
            self._farewells = dict.fromkeys(keys, value)

    def _wait_for_farewells(self) -> None:
        deadline = time.monotonic() + STALL_SECONDS
        with suppress(RuntimeError):
            while os.getpid() == self._process and self.store.get(self._farewells) != self._farewells:
                if time.monotonic() > deadline:
                    return
                time.sleep(0.02)


def _heartbeat_key(rank: int, ranks: int) -> str:
    return f"alive/{ranks}/{rank}"


class Neighbour(NamedTuple):
    """The next process of the job, which must begin where this one does. It may be of the same replica."""

    process: int
    rank: int
    slot: int


class PassCoordinator:
    """Lets the ranks of one pass share their bookmarks, the lengths of their lanes, and blocks.

    What they publish is a fact of the stream, so it never goes stale.
    """

    def __init__(
        self, peers: Peers, name: str, rank: int, ranks: int, timeout: float, neighbour: Neighbour | None, start: Place
    ) -> None:
        """There is no `neighbour` if the ranks need not agree."""
        self._peers, self._store, self._name, self._rank, self._ranks = peers, peers.store, name, rank, ranks
        self.timeout = self._store.timeout = timeout
        self.patience = timeout / 6  # after which a rank makes for itself what another has not sent
        self._visit = peers.visit(name, rank, ranks, self)
        self._ended: set[int] = set()  # the lanes whose holders have said that they end
        self._offered: deque[tuple[float, list[str]]] = deque()  # when, and under which keys
        self._lent: defaultdict[int, deque[list[str]]] = defaultdict(deque)  # by lane, the keys of each window
        self._opening = f"{name}/{neighbour.slot}" if neighbour else None
        self._next_check = 0.0
        self._disagreeing_since: float | None = None
        self._neighbour, self._listener = neighbour, Listener(self._store)
        self._pass = start[:2]
        peers.show(Place())
        if self._opening:
            peers.open(self._opening)

    def note_batch(self, slot: int) -> None:
        """A rank that waits for this one to change the run can then see that it has gone on."""
        self._peers.place[:] = *self._pass, slot

    def _put(self, key: str, value: Any) -> None:
        self._visit.keys.add(f"{self._name}/{key}")
        self._store.put(f"{self._name}/{key}", value)

    def publish_bookmarks(self, bookmarks: list[Bookmark]) -> None:
        self._put(f"lane/{bookmarks[0].lane}", [write_bookmarks([mark]) for mark in bookmarks])

    def bookmarks(self, lanes: Iterable[int]) -> list[Iterable[Bookmark]]:
        """For each of the lanes that has any: its published bookmarks, the newest first. They are decoded lazily."""
        with suppress(RuntimeError):  # a state without them is slower to resume, and just as exact
            found = self._store.get(f"{self._name}/lane/{lane}" for lane in lanes)
            return [(read_bookmarks(text)[0] for text in reversed(history)) for history in found.values()]
        return []

    def publish_length(self, lane: int, blocks: int, is_all: bool) -> None:
        """Tell how many of a lane's blocks have been built, and whether it has no more."""
        if (blocks, is_all) > self._visit.lengths.get(lane, (-1, False)):
            self._visit.lengths[lane] = blocks, is_all
            self._put(f"length/{lane}", [blocks, is_all])

    def lengths(self, lanes: Collection[int]) -> dict[int, tuple[int, bool]]:
        """As they were published, for each of the lanes that has one."""
        found = self._get("length", lanes)
        self._ended.update(lane for lane, (_, is_all) in found.items() if is_all)
        return found

    def offer(self, blocks: Mapping[int, Blocks]) -> None:
        """Publish one step's spare blocks, by slot."""
        values = {
            f"{self._name}/block/{slot}": pack_arrays(fields | {_COUNTS: counts})
            for slot, (fields, counts) in blocks.items()
        }
        self._offered.append((now := time.monotonic(), list(values)))
        while len(self._offered) > _STEPS_OFFERED and self._offered[0][0] < now - self.timeout / 3:
            self._visit.keys.difference_update(keys := self._offered.popleft()[1])
            self._store.delete(keys)
        self._visit.keys.update(values)
        self._store.put_all(values)

    def blocks(self, slots: Collection[int]) -> dict[int, Blocks]:
        """Those of the slots that are on offer."""
        found = {slot: unpack_arrays(text) for slot, text in self._get("block", slots).items()}
        self._store.forget()
        return {slot: Blocks(fields, fields.pop(_COUNTS)) for slot, fields in found.items()}

    def lend(self, lane: int, loans: Mapping[str, tuple[Any, str]]) -> None:
        """Publish the parts of one window, by name. Each is a short value and a text of any length."""
        values = {}
        for name, (facts, text) in loans.items():
            starts = range(0, len(text), _LONGEST_VALUE)
            for start in reversed(starts):  # the first piece says that all are there
                values[f"{self._name}/loan/{name}/{start}"] = facts, len(text), text[start : start + _LONGEST_VALUE]
        for key in values:
            self._peers.expiring.pop(key, None)
        self._lent[lane].append(list(values))
        self._store.put_all(values)
        self.end_loans(kept=_WINDOWS_LENT)

    def end_loans(self, kept: int = 0) -> None:
        """They stay for as long as a rank would wait for them."""
        for windows in list(self._lent.values()):
            with suppress(IndexError):  # the thread that lends and the one that closes may both be here
                while len(windows) > kept:
                    self._peers.expiring |= dict.fromkeys(windows.popleft(), time.monotonic() + 2 * self.patience)

    def loan(self, name: str) -> tuple[Any, str] | None:
        """As it was lent, if all of it is there."""
        self._store.forget()
        if not (pieces := self._get(f"loan/{name}", [0])):
            return None
        facts, length, _ = pieces[0]
        pieces |= self._get(f"loan/{name}", range(_LONGEST_VALUE, length, _LONGEST_VALUE))
        text = "".join(pieces[start][2] for start in sorted(pieces))
        return (facts, text) if len(text) == length else None

    def _get(self, kind: str, numbers: Collection[int]) -> dict[int, Any]:
        keys = {f"{self._name}/{kind}/{number}": number for number in numbers}
        return {keys[key]: value for key, value in self._store.get(keys).items()}

    def polls(self) -> Iterator[float]:
        for waited in polls("to reach this step"):
            yield waited
            self.check_agreement()

    def finish(self, lanes: int, owner: Callable[[int], int]) -> None:
        """Wait until every lane's owner has said that it ends. A rank that never does has not had its share."""
        listener = Listener(self._store)
        for _ in self.polls():
            try:
                self.lengths(set(range(lanes)) - self._ended)
                if not (awaited := sorted({owner(lane) for lane in range(lanes) if lane not in self._ended})):
                    break
                self._check_alive(awaited, listener)
            except RuntimeError as error:
                raise StreamPackError(f"Lost the other ranks while waiting for the end of the pass: {error}") from error
        self._put(f"done/{self._rank}", True)
        self._peers.stay_for([f"{self._name}/done/{rank}" for rank in range(self._ranks)])

    def _check_alive(self, awaited: list[int], listener: Listener) -> None:
        heartbeats = listener.listen([_heartbeat_key(rank, self._ranks) for rank in awaited])
        for rank, heartbeat in zip(awaited, heartbeats, strict=True):
            # One that has not beaten since we began may still be starting, so it gets longer.
            patience = self.timeout * (1 if heartbeat.sent_at > self._peers.began else 4)
            if (silence := listener.silence(heartbeat)) > patience:
                raise StreamPackError(
                    f"Rank {rank} has given no sign of life for {silence:.0f} s, while this rank waits "
                    "for it at the end of the pass. It has died, or it does not iterate this loader: for a loader "
                    "on one rank alone, make the dataset with rank=0, world_size=1."
                )
        if (waited := time.monotonic() - listener.began) > max(LONGEST_WAIT, self.timeout):
            raise StreamPackError(f"Rank(s) {awaited[:8]} have not reached this step in {waited:.0f} s.")

    def check_agreement(self) -> None:
        """Raise if the next rank has started something that we have not, and we something that it has not, for long."""
        if not (self._opening and self._neighbour) or (now := time.monotonic()) < self._next_check:
            return
        self._next_check = now + HEARTBEAT_SECONDS
        (neighbour, rank, _), ours = self._neighbour, self._peers.openings
        try:
            theirs = self._store.get([f"openings/{neighbour}"]).get(f"openings/{neighbour}", [])
            (heartbeat,) = self._listener.listen([_heartbeat_key(rank, self._ranks)])
        except RuntimeError:  # only a rank that has to wait needs the store
            return
        # A rank that is far ahead no longer lists where we are. It checks its own neighbour all the same.
        is_out_of_sight = len(theirs) == _RECENT_OPENINGS and theirs[0] not in ours
        if self._opening in theirs:
            self._opening = None
        elif ours.keys() >= set(theirs) or is_out_of_sight:
            self._disagreeing_since = None
        elif self._disagreeing_since is None:
            self._disagreeing_since = time.monotonic()
        elif now - self._disagreeing_since > self.timeout and heartbeat.changed_at > self._disagreeing_since:
            raise StreamPackError(
                f"Ranks {self._peers.process_rank} and {neighbour} are not at the same place in the same stream, so "
                "data would be lost and repeated. Give every rank the same files, tokenizer, seed and settings, and "
                "load the same state on all of them."
            )
