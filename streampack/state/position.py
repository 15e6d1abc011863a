"""Old import path."""

from .run import Position

__all__ = ["Position"]
