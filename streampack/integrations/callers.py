"""Recognising the frameworks that would lose data in silence.

None of these has a public hook, so the call stack must tell:

- Accelerate wraps a DataLoader's dataset and splits it again, without a word to the dataset.
- Its `prepare` passes over anything that is no DataLoader, and then neither saves it nor moves its batches.
- Lightning reads one batch ahead, and tells a loader neither that nor whether it trains or validates.
- torchdata calls the same `state_dict` as a user does, but means the position of its own DataLoader.
"""

import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NamedTuple

from ..errors import StreamPackError


class Callers(NamedTuple):
    """Which frameworks are calling us, and what that means for the batches that we hand out."""

    splits: bool  # Accelerate wraps the dataset, to deal its blocks to the ranks
    looks_ahead: Callable[[], bool]  # whether one batch more is fetched than the model sees; ask once batches flow
    is_lightning: bool
    is_fitting: bool  # inside Lightning's `Trainer.fit`
    evaluates: bool
    is_torchdata: bool


def find_callers() -> Callers:
    # Without our own frame: holding that would make a cycle, which keeps every caller's locals alive.
    frames = {module: frame for frame in _frames() if (module := _module(frame)) != __name__}
    splits = "accelerate.data_loader" in frames
    loops = [frame.f_locals.get("self", 0) for module, frame in frames.items() if module.startswith("lightning.loops")]
    fetcher = frames["lightning.loops.fetchers"].f_locals["self"] if "lightning.loops.fetchers" in frames else None
    kind = None if fetcher is None else type(fetcher).__name__
    if kind not in (None, "_PrefetchDataFetcher", "_DataLoaderIterDataFetcher"):
        raise StreamPackError(
            f"This Lightning release fetches batches through {kind}, and streampack does not know how far that "
            "reads ahead, so a resume could skip data. Use Lightning 2.6, or upgrade streampack."
        )
    prefetcher = weakref.ref(fetcher) if kind == "_PrefetchDataFetcher" else lambda: None
    return Callers(
        splits,
        # Lightning reads ahead unless it has a length, which limit_train_batches gives it.
        lambda: splits or getattr(prefetcher(), "length", 0) is None,
        bool(loops),
        any(loop.trainer.state.fn == "fit" for loop in loops if hasattr(loop, "trainer")),
        "lightning.loops.evaluation_loop" in frames or "lightning.loops.prediction_loop" in frames,
        any(module.startswith("torchdata.") for module in frames),
    )


def accelerates_call(function: str) -> FrameType | None:
    """The frame of Accelerate's function of this name, if that is what called our caller."""
    frame = sys._getframe(2)  # noqa: SLF001
    return frame if frame.f_code.co_name == function and _module(frame).startswith("accelerate.") else None


def _frames() -> Iterator[FrameType]:
    """Outwards, up to a Lightning hook: a loop inside the user's own hook is theirs, not Lightning's."""
    frame: FrameType | None = inspect.currentframe()
    while frame and _module(frame) != "lightning.trainer.call":
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    name = str(frame.f_globals.get("__name__"))
    return name.replace("lightning.pytorch.", "lightning.").replace("pytorch_lightning.", "lightning.")
