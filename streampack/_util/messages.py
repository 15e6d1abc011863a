"""Sending Python objects to another process, through shared memory.

Each message is a file in memory that has no name. So it needs no room in /dev/shm, and it is gone as soon as both sides
have closed it, however they end.
"""

import io
import json
import os
import pickle
import socket
import traceback
from collections.abc import Mapping
from typing import Any

import cloudpickle
import numpy as np

from ..errors import StreamPackError
from .arrays import empty

Key = tuple[str, int]

kept: dict[str, tuple[Any, ...]] = {}  # what the other side has shared with this process, by name
_LONGEST_HEADER = 1 << 16


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Takes lambdas and a notebook's functions. It refers to what the other side has, and keeps an error's cause."""

    known: Mapping[int, Key] = {}

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self.known:
            return _look_up, self.known[id(value)]
        if isinstance(value, BaseException) and (value.__traceback__ or value.__cause__):
            try:
                own = cloudpickle.dumps(value)
            except Exception:
                own = b""
            trace = "".join(traceback.format_exception(value, chain=False))
            return _error, (own, repr(value), trace, value.__cause__)
        return super().reducer_override(value)


class HelperTraceback(Exception):
    """Where in a helper process an error arose. A traceback itself cannot leave its process."""


def _look_up(name: str, index: int) -> Any:
    return kept[name][index]


def _error(pickled: bytes, text: str, trace: str, cause: BaseException | None) -> BaseException:
    try:
        error: BaseException = pickle.loads(pickled)
    except Exception:  # many classes of errors cannot be made again from their arguments
        error = RuntimeError(text)
    error.__cause__ = cause or HelperTraceback(f"\n{trace}")
    return error


def send(connection: socket.socket, kind: str, value: Any, known: Mapping[int, Key]) -> None:
    """`known` has, by their ids, the objects that the other side keeps."""
    stream, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    pickler = _Pickler(stream, protocol=5, buffer_callback=lambda buffer: _set_aside(buffer, buffers))
    pickler.known = known
    pickler.dump(value)
    parts = [stream.getbuffer(), *(buffer.raw() for buffer in buffers)]
    try:
        with open(os.memfd_create("streampack"), "wb") as file:
            file.writelines(parts)
            file.flush()
            socket.send_fds(connection, [json.dumps([kind, *map(len, parts)]).encode()], [file.fileno()])
    except ConnectionError:
        raise
    except OSError as error:
        raise StreamPackError(
            f"A helper process cannot get {sum(map(len, parts)):,} bytes of shared memory ({error}). Give the job more "
            "memory or a higher `ulimit -f`, lower buffer_bytes in a new run, or pass processes=0."
        ) from error


def _set_aside(buffer: pickle.PickleBuffer, buffers: list[pickle.PickleBuffer]) -> bool:
    """Large arrays stay out of the pickle, so that they are copied without the GIL. True leaves one in."""
    if len(buffer.raw()) < 64 << 10 or len(buffers) == _LONGEST_HEADER // 16:
        return True
    buffers.append(buffer)
    return False


def receive(connection: socket.socket) -> tuple[str, list[Any]]:
    """The next message's kind, and its parts for `load`. Raises ConnectionError if the other side has ended."""
    header, descriptors, _, _ = socket.recv_fds(connection, _LONGEST_HEADER, 1)
    if not descriptors:
        raise ConnectionResetError
    kind, *sizes = json.loads(header)
    parts = [empty((size,), np.uint8) for size in sizes]
    with open(descriptors[0], "rb") as file:
        file.seek(0)
        for part in parts:
            file.readinto(part.data)
    return kind, parts


def load(parts: list[Any]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])
