"""Letting DataLoader workers outlive the signals that their parent is handling."""

import os
import signal
from typing import Any

import torch


def shared_zeros(size: int, dtype: torch.dtype) -> torch.Tensor:
    zeros = torch.zeros(size, dtype=dtype, device="cpu")  # whatever the default device is
    zeros.share_memory_()  # type: ignore[no-untyped-call]
    return zeros


# The signals that a Preemption in this process is handling, by number. A forked worker inherits it.
guarded_signals = shared_zeros(signal.NSIG, torch.bool)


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
