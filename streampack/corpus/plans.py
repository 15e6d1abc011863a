"""`FilePlan` has moved to corpus.py."""

from .corpus import FilePlan

__all__ = ["FilePlan"]
