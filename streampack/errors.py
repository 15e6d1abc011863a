"""The errors that streampack raises, and its logger. Nothing from a corpus reaches a log as a control character."""

import logging
import re

logger = logging.getLogger("streampack")
_warned: set[str] = set()
# Controls, line separators, marks that reorder text, and surrogates from file names.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class StreamPackError(Exception):
    """The base of streampack's errors. A wrong argument raises ValueError or TypeError instead."""


class ArgumentError(TypeError, ValueError):
    """An argument has the wrong type, or is out of its range."""


class DataError(StreamPackError):
    """The corpus cannot be read as it is. A traceback may show a subclass, whose name is private."""


class AbsentError(DataError):
    """A server says that a file is not there, or refuses it, which is how many say the same."""


class BadRowError(DataError):
    """One row cannot be read, but those after it can."""


class DamagedFileError(DataError):
    """A file's own bytes are broken, so reading it again would stop at the same place."""


class MissingColumnError(DataError):
    """A file has no column of the name that the user gave."""


class WrongKindError(DamagedFileError):
    """A file that was taken for plain text is something else."""


class NoTokensError(DataError):
    """A source gives no tokens under the present settings."""


class StallError(DataError):
    """A call has not returned, and shows no sign of life."""


class StateError(StreamPackError):
    """A saved state is corrupt or belongs to another stream, or no exact state can be given."""


class ChangedDataError(StateError):
    """A window came out with other tokens than when its bookmark was made."""


def warn_once(message: str, topic: str | None = None) -> None:
    """Log a warning, unless this process has already logged one on the topic (by default, the message)."""
    topic = topic or message
    if topic not in _warned:
        _warned.add(topic)
        logger.warning("streampack: %s", message, extra={"topic": topic})


def relay_log(level: int, message: str, topic: str | None) -> None:
    """Log a helper process's message. If `warn_once` made it, this process will not say it again."""
    if topic:
        _warned.add(topic)
    logger.log(level, "%s", message)


def escaped(text: str, keep_lines: bool = False) -> str:
    def escape(match: re.Match[str]) -> str:
        return match[0] if keep_lines and match[0] in "\n\t" else match[0].encode("unicode_escape").decode()

    return _UNSAFE.sub(escape, text)


def _escape(record: logging.LogRecord) -> bool:
    if _UNSAFE.search(message := record.getMessage()):
        record.msg, record.args = escaped(message), ()
    return True


logger.addFilter(_escape)
