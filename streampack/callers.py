"""Recognising the frameworks that would lose data in silence. They give no notice, so the call stack must tell."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from .errors import StreamPackError


class Callers(NamedTuple):
    splits: bool  # Accelerate wraps the dataset, to deal its blocks to the ranks
    looks_ahead: bool  # one batch more has been fetched than the model has seen
    is_lightning: bool
    evaluates: bool
    is_torchdata: bool


def find_callers() -> Callers:
    frames = {_module(frame): frame for frame in _frames()}
    splits = "accelerate.data_loader" in frames
    is_lightning = any(module.startswith("lightning.loops") for module in frames)
    fetcher = frames.get("lightning.loops.fetchers")
    kind = type(fetcher.f_locals.get("self")).__name__ if fetcher else None
    if kind not in (None, "_PrefetchDataFetcher", "_DataLoaderIterDataFetcher"):
        raise StreamPackError(
            f"This Lightning release fetches batches through {kind}, and streampack does not know how far that "
            "reads ahead, so a resume could skip data. Use Lightning 2.6, or upgrade streampack."
        )
    return Callers(
        splits,
        splits or kind == "_PrefetchDataFetcher",
        is_lightning,
        "lightning.loops.evaluation_loop" in frames or "lightning.loops.prediction_loop" in frames,
        any(module.startswith("torchdata.") for module in frames),
    )


def _frames() -> Iterator[FrameType]:
    """Outwards, up to a Lightning hook: a loop inside the user's own hook is theirs, not Lightning's."""
    frame: FrameType | None = sys._getframe(1)
    while frame and _module(frame) != "lightning.trainer.call":
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    name = str(frame.f_globals.get("__name__"))
    return name.replace("lightning.pytorch.", "lightning.").replace("pytorch_lightning.", "lightning.")
