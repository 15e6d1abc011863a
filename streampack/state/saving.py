"""Old import path."""

from .codec import BATCH_FILE, STATE_FILE, digest, read, save
from .resume import State, restore

__all__ = ["BATCH_FILE", "STATE_FILE", "State", "digest", "read", "restore", "save"]
