import threading
import time
from types import SimpleNamespace

import pytest

from streampack.storage import retries


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between tries. They are not slept: the clock of the thread that pauses jumps ahead instead."""
    made, thread, pause = [], threading.local(), retries.pause

    def skip(seconds):
        made.append(seconds)
        thread.skipped = getattr(thread, "skipped", 0) + seconds
        pause(0)

    def monotonic():
        return time.monotonic() + getattr(thread, "skipped", 0)

    monkeypatch.setattr(retries, "pause", skip)
    monkeypatch.setattr(retries, "time", SimpleNamespace(monotonic=monotonic, time=time.time))
    monkeypatch.setattr(retries, "_logged_until", 0.0)
    return made
