"""The few loops that are written in C. They are only there for speed: without them, Python gives the same batches.

They form a plain library that `ctypes` loads, so one build fits every version of Python. A call releases the GIL.
"""

from ctypes import CDLL, CFUNCTYPE
from functools import cache
from typing import Any

from .build import FOLDER, library_name


@cache
def library() -> CDLL | None:
    """None if it was not compiled, or not for this machine."""
    try:
        return CDLL(str(FOLDER / library_name()))
    except OSError:
        return None


@cache
def function(name: str, result: Any, *arguments: Any) -> Any:
    """One that takes and gives these types, or None."""
    return (loaded := library()) and CFUNCTYPE(result, *arguments)((name, loaded))
