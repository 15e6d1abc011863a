"""Opening the states of earlier releases. Each format has a module that rewrites it into the next.

The rest of the package uses only what this file offers, and knows nothing of old formats.
"""

from collections.abc import Mapping
from typing import Any

from ..records import SavedState
from . import format1, format2
from .first_files import leave_first_release
from .old_tokens import with_todays_tokens

__all__ = ["is_sealed", "leave_first_release", "read", "with_todays_tokens"]


def is_sealed(state: Mapping[str, Any]) -> bool:
    return {1: format1.is_sealed, 2: format2.is_sealed}[state["version"]](state)


def read(state: Mapping[str, Any]) -> SavedState:
    return format2.migrate(format1.migrate(state) if state["version"] == 1 else state)
