"""The errors that streampack raises, and its logger."""

import logging

logger = logging.getLogger("streampack")
_warned: set[str] = set()


class StreamPackError(Exception):
    """The base of streampack's errors."""


class DataError(StreamPackError):
    """The corpus cannot be read as it is."""


class StateError(StreamPackError):
    """A saved state is corrupt or belongs to another stream, or no exact state can be given."""


def warn_once(message: str, topic: str | None = None) -> None:
    """Log a warning, unless this process has already logged one on the topic (by default, the message)."""
    topic = topic or message
    if topic not in _warned:
        _warned.add(topic)
        logger.warning("streampack: %s", message)
