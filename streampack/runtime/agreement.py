"""How the ranks make sure that all of them make the same change, or none does.

It goes through the job's store, since a collective that only some ranks enter would hang, or meet another collective.
Process 0 makes a call, each other process answers it with what it wants, and process 0 gives each the verdict. Calls
and answers have random names, because torchrun's store outlives a restart, with the old ones in it.
"""

import time
import uuid
from collections.abc import Collection, Iterator

from .._util.threads import LONGEST_WAIT
from ..errors import StreamPackError
from .coordinator import Peers, Place, place_key, polls
from .store import Listener

_QUIET_SECONDS = 0.5  # most waits are shorter, and need no look at the heartbeats
_REMEDY = "Nothing has changed. Call loader.change() on every rank, after the same batch and with the same values."


def agree(peers: Peers, processes: int, place: Place, wish: str, timeout: float) -> None:
    """Raise unless all processes come with this wish. `place` is that of the batch that this one would take next."""
    passed = Place(*peers.place)
    peers.show(Place())  # while it waits here, it is past nothing
    try:
        watch = _Watch(peers, place, passed, timeout)
        fault = _lead(peers, processes, wish, watch) if peers.process_rank == 0 else _follow(peers, wish, watch)
    except RuntimeError as error:
        raise StreamPackError(f"Lost the other ranks while waiting for them in loader.change(): {error}") from error
    if fault:
        raise StreamPackError(f"{fault} {_REMEDY}")


def _lead(peers: Peers, processes: int, wish: str, watch: "_Watch") -> str:
    store, call, fault = peers.store, uuid.uuid4().hex, ""
    awaited, answers = {f"change/answer/{process}": process for process in range(1, processes)}, dict[int, list[str]]()
    store.put("change/call", call)
    for fault in watch.faults(awaited.values()):
        answers |= {awaited.pop(key): rest for key, (to, *rest) in store.get(awaited).items() if to == call}
        if fault or not awaited:
            break
    fault *= bool(awaited)
    if other := next((process for process in sorted(answers) if answers[process][1] != wish), None):
        fault = f"The ranks ask for different changes. Rank 0 has {wish}, and rank {other} has {answers[other][1]}."
    store.put_all({f"change/verdict/{process}": [name, fault] for process, (name, _) in answers.items()})
    peers.stay_for([f"change/heard/{process}" for process in answers], call)
    return fault


def _follow(peers: Peers, wish: str, watch: "_Watch") -> str:
    store, own, name, call = peers.store, peers.process_rank, uuid.uuid4().hex, None
    for fault in watch.faults([0]):
        found = store.get(["change/call", f"change/verdict/{own}"])
        to, verdict = found.get(f"change/verdict/{own}", (None, ""))
        if to == name:
            store.put(f"change/heard/{own}", call)
            return str(verdict)
        if fault:
            break
        if call != (call := found.get("change/call")):
            store.put(f"change/answer/{own}", [call, name, wish])
    return fault


class _Watch:
    """Tells a process that is only late, as one that saves a checkpoint is, from one that will never come."""

    def __init__(self, peers: Peers, place: Place, passed: Place, timeout: float) -> None:
        self._peers, self._place, self._passed, self._timeout = peers, place, passed, timeout

    def faults(self, awaited: Collection[int]) -> Iterator[str]:
        """At growing intervals: why there is no point in waiting longer, or "". `awaited` may shrink meanwhile."""
        listener, past_since = Listener(self._peers.store), dict[int, float]()
        for waited in polls("to call loader.change()"):
            fault = ""
            if waited < _QUIET_SECONDS:
                listener.began = time.monotonic()
            heartbeats = listener.listen([place_key(one) for one in awaited if waited >= _QUIET_SECONDS])
            for process, heartbeat in zip(awaited, heartbeats, strict=False):
                if heartbeat.changed_at > listener.began and self._is_past(Place(*heartbeat.note)):
                    if time.monotonic() - past_since.setdefault(process, time.monotonic()) > self._timeout:
                        fault = f"Rank {process} has gone on to the next batch without calling loader.change()."
                else:
                    past_since.pop(process, None)
                if heartbeat.sent_at > self._peers.began and (silence := listener.silence(heartbeat)) > self._timeout:
                    fault = f"Rank {process} has given no sign of life for {silence:.0f} s."
            if waited > max(LONGEST_WAIT, self._timeout):
                fault = f"Rank {min(awaited)} has not called loader.change() in {waited:.0f} s."
            yield fault

    def _is_past(self, theirs: Place) -> bool:
        """If we have been there too, the job has gone back to an earlier state."""
        return theirs.run == self._place.run and theirs >= self._place and theirs != self._passed
