"""Letting one rank of a job do a look-up for all, where a service counts requests."""

from collections.abc import Callable
from typing import Any

Share = Callable[[str, Callable[[], Any]], Any]

_share: Share | None = None


def share_through(share: Share | None) -> None:
    """Set by the code that knows the other ranks."""
    global _share
    _share = share


def once_a_job(key: str, compute: Callable[[], Any]) -> Any:
    """The result, in plain JSON types, from whichever rank asks first. Any rank must get the same from `compute`."""
    return compute() if _share is None else _share(key, compute)


def is_shared() -> bool:
    return _share is not None
