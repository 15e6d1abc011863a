"""Copying batches to a device while it is busy with an earlier one."""

from functools import cache, cached_property
from typing import Any, NamedTuple

import torch

from .tensors import map_tensors


class Copy(NamedTuple):
    """A batch that may still be on its way."""

    batch: dict[str, Any]
    arrival: Any  # an event in the stream that copies
    tensors: tuple[torch.Tensor, ...]


class Copier:
    """To a CUDA device it copies from pinned memory, on a stream of its own, and the CPU never waits."""

    def __init__(self, device: torch.device | None, pins: bool) -> None:
        self.device, self.works_ahead = device, device is not None and device.type == "cuda"
        self._pins, self.is_needed = pins or self.works_ahead, pins or device is not None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_stream"}

    @cached_property
    def _stream(self) -> Any:
        return torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]

    def start(self, batch: dict[str, Any]) -> Copy | dict[str, Any]:
        """If it `works_ahead`, the result is for `finish`. Otherwise it is the batch on the device."""
        moved = []

        @cache  # a batch may hold one tensor under two names
        def move(tensor: torch.Tensor) -> torch.Tensor:
            tensor = tensor.pin_memory() if self._pins else tensor
            moved.append(tensor if self.device is None else tensor.to(self.device, non_blocking=self._pins))
            return moved[-1]

        if not self.works_ahead:
            return map_tensors(move, batch)
        with torch.cuda.stream(self._stream):
            return Copy(map_tensors(move, batch), self._stream.record_event(), tuple(moved))

    def finish(self, copy: Copy) -> dict[str, Any]:
        stream = torch.cuda.current_stream(self._stream.device)
        stream.wait_event(copy.arrival)
        for tensor in copy.tensors:  # or their memory could go to a later copy while the step still reads it
            tensor.record_stream(stream)
        return copy.batch
