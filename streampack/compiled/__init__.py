"""The few loops that are written in C. They are only there for speed: without them, Python gives the same batches.

They form a plain library that `ctypes` loads, so one build fits every version of Python.
"""

from ctypes import CDLL, CFUNCTYPE, PYFUNCTYPE, c_void_p, cast, py_object, pythonapi
from functools import cache
from typing import Any

from .build import FOLDER, library_name

_OF_PYTHON = (  # as in python.h
    *("PyByteArray_Type", "PyByteArray_AsString", "PyByteArray_FromStringAndSize", "PyByteArray_Resize"),
    *("PyByteArray_Size", "PyBytes_Type", "PyBytes_AsStringAndSize", "PyList_GetItem", "PyList_SetItem"),
    *("PyObject_IsInstance", "PyUnicode_AsUTF8AndSize", "PyUnicode_GetLength", "Py_DecRef"),
)


@cache
def library() -> CDLL | None:
    """None if it was not compiled, or not for this machine."""
    try:
        loaded = CDLL(str(FOLDER / library_name()))
    except OSError:
        return None
    addresses = (c_void_p * len(_OF_PYTHON)).in_dll(loaded, "python")
    addresses[:] = [cast(pythonapi[name], c_void_p).value for name in _OF_PYTHON]
    return loaded


@cache
def function(name: str, result: Any, *arguments: Any) -> Any:
    """One with these types, or None. It releases the GIL, unless it takes one of Python's objects."""
    kind = (PYFUNCTYPE if py_object in arguments else CFUNCTYPE)(result, *arguments)
    return (loaded := library()) and kind((name, loaded))
