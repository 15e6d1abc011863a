"""A scheduler's signals: stopping all ranks at one step, and keeping DataLoader workers alive until then."""

import atexit
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .._util.checks import TIME_LIMIT, checked
from .._util.hints import FixedSettings
from ..errors import StreamPackError, logger
from .cluster import find_peers, find_rank
from .votes import VoteInStore, vote_on_cpus

_USUAL_SIGNALS = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name))
_CAUGHT_SIGNALS = sorted(
    int(one) for one in signal.valid_signals() if getattr(one, "name", "") not in ("SIGKILL", "SIGSTOP")
)


def shared_zeros(size: int, dtype: torch.dtype) -> torch.Tensor:
    zeros = torch.zeros(size, dtype=dtype, device="cpu")  # whatever the default device is
    zeros.share_memory_()  # type: ignore[no-untyped-call]
    return zeros


# The signals that a Preemption in this process is handling, by number. A forked worker inherits it.
guarded_signals = shared_zeros(signal.NSIG, torch.bool)


class Preemption(FixedSettings):
    """Tells all ranks to stop at the same step, when a scheduler sends a signal or a time limit comes near.

    ```python
    with Preemption(time_limit=23.5 * 3600) as preemption:
        for batch in loader:
            train_on(batch)
            if preemption.should_stop():
                save()
                break
    ```

    Afterwards, its attribute `stopped` says whether that happened. If the process group has only NCCL, the stop can
    come a step or two after the signal, so that no CPU has to wait for its GPU.

    Args:
        time_limit: Seconds from now. It stops when two more of the longest steps so far would pass them. Leave time for
            saving.
        signals: Those that ask for a stop, by default SIGTERM and SIGUSR1. Their earlier handlers return when the
            `with` block ends.
    """

    _settable = ("stopped",)

    @checked(time_limit=TIME_LIMIT, signals=_CAUGHT_SIGNALS)
    def __init__(self, time_limit: float | None = None, *, signals: Sequence[int] = _USUAL_SIGNALS) -> None:
        self._deadline = None if time_limit is None else time.monotonic() + time_limit
        self._signals = list(signals)
        self._handlers: dict[int, Any] | None = None
        self._is_signalled = False
        self._last_call: float | None = None
        self._longest_step = 0.0
        self._were_guarded = guarded_signals.clone()
        self._vote: Callable[[bool], bool] | None = None
        self.stopped = False

    @property
    def stopped(self) -> bool:
        """Whether `should_stop` has said so."""
        return self._stopped

    @stopped.setter
    @checked()
    def stopped(self, stopped: bool) -> None:
        self._stopped = stopped

    def __enter__(self) -> "Preemption":
        self.stopped = self._is_signalled = False
        self._vote = None
        signals = self._signals
        if threading.current_thread() is not threading.main_thread():
            logger.warning("streampack: only the main thread can catch signals, so they will not stop this loop")
            signals = []
        self._handlers = {number: signal.signal(number, self._handle) for number in signals}
        self._were_guarded = guarded_signals.clone()
        guarded_signals[signals] = True
        atexit.register(self._unguard)  # multiprocessing ends leftover workers with SIGTERM
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in (self._handlers or {}).items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._handlers = None
        self._unguard()
        atexit.unregister(self._unguard)

    def _unguard(self) -> None:
        guarded_signals.copy_(self._were_guarded)

    def _handle(self, number: int, frame: object) -> None:
        self._is_signalled = True

    def should_stop(self) -> bool:
        """Call on every rank after each optimizer step. It never waits for a GPU, except at its first call."""
        if self._handlers is None:
            raise StreamPackError("Preemption catches signals only inside its `with` block.")
        now = time.monotonic()
        self._longest_step = max(self._longest_step, now - (self._last_call or now))
        self._last_call = now
        wish = self._is_signalled or (self._deadline is not None and now + 2 * self._longest_step >= self._deadline)
        if (peers := find_peers(find_rank()[1])) and not self.stopped:
            self._vote = self._vote or (vote_on_cpus if "cpu:" in dist.get_backend_config() else VoteInStore(peers))
            wish = self._vote(wish)
        if wish and not self.stopped:
            logger.warning("streampack: stopping at this step, for a signal or the time limit")
        self.stopped |= wish
        return self.stopped


class SignalGuard:
    """A scheduler signals the whole process group, but the parent needs its workers until it has saved."""

    def __init__(self) -> None:
        self._of_parent = guarded_signals

    def __getstate__(self) -> dict[str, Any]:
        return {"of_parent": guarded_signals}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # It is still shared if it was sent to a spawned worker. Any other copy would never be updated.
        self._of_parent = state["of_parent"] if state["of_parent"].is_shared() else guarded_signals

    def install(self) -> None:
        """In a worker: ignore the guarded signals for as long as the parent handles them."""

        def handle(number: int, frame: object) -> None:
            if not (guarded_signals[number] or self._of_parent[number]):
                os._exit(0)

        for number in (guarded_signals | self._of_parent).nonzero().flatten().tolist():
            signal.signal(number, handle)
