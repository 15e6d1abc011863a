"""`Stratum` has moved to corpus.py."""

from .corpus import Stratum

__all__ = ["Stratum"]
