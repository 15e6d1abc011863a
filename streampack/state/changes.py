"""Old import path."""

from .diff import KINDS

__all__ = ["KINDS"]
