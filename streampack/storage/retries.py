"""Which remote failures are worth another try, how long to wait, and how to tell of them without secrets."""

import asyncio
import re
import ssl
import time
from collections.abc import Callable, Iterator
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

from .._util.threads import pause
from ..errors import DataError, StreamPackError, logger

T = TypeVar("T")

_FIRST_WAIT, _LONGEST_WAIT = 0.1, 20.0
_REMEDIES = {401: "Check the credentials.", 403: "Check the credentials and their rights.", 404: "Check the name."}
_NETWORK_ERROR_NAME = re.compile("Timeout|Connect|Payload|Transport|IncompleteRead|ResponseStreaming")


def redact(text: str) -> str:
    """Take user names, passwords and query strings out of every URL in a text."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(\bhttps?://[^\s?]*)\?\S*|\?\S*=\S*", lambda match: match[1] or "", text)


class Retries:
    """The patience for one read: back off after each failure, until `seconds` pass with no progress."""

    def __init__(self, label: str, seconds: float) -> None:
        self._label, self._seconds = label, seconds
        self.progressed()

    def progressed(self) -> None:
        self._deadline: float | None = None
        self._wait = _FIRST_WAIT

    def attempt(self, action: Callable[[], T]) -> T:
        while True:
            try:
                return action()
            except StreamPackError:
                raise
            except Exception as error:
                failure = error
            # Outside the handler, so that the original, which may hold a signed URL, is not chained.
            self._back_off(list(_causes(failure)))

    def _back_off(self, causes: list[BaseException]) -> None:
        status = next(filter(None, map(_status, causes)), None)
        # Libraries put request details in their messages: only the kind of a remote failure is safe to repeat.
        what = f"HTTP {status}" if status else type(causes[0]).__name__
        if not _is_transient(causes, status):
            if status is None and isinstance(causes[0], ImportError | ValueError | TypeError):
                what += f": {redact(str(causes[0]))}"
            remedy = _REMEDIES.get(status or (404 if isinstance(causes[0], FileNotFoundError) else 403), "")
            raise DataError(f"Cannot read {self._label}: {what}. {remedy}")
        now = time.monotonic()
        self._deadline = self._deadline or now + self._seconds
        asked = max(map(_retry_after, causes))
        if now + asked >= self._deadline:
            raise DataError(
                f"Cannot read {self._label}: {what}, with no success within {self._seconds:g} s. "
                "Check the connection, or raise Source(retry_seconds=...)."
            )
        wait = max(asked, min(self._wait, self._deadline - now))
        logger.warning("streampack: %s from %s; trying again in %.1f s", what, self._label, wait)
        self._wait = min(self._wait * 2, _LONGEST_WAIT)
        pause(wait)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    response: Any = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        found = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
    else:  # aiohttp; httpx and requests; gcsfs
        found = [getattr(error, "status", None) or getattr(response, "status_code", None) or vars(error).get("code")]
    return next((status for status in found if isinstance(status, int) and status >= 400), None)


def _is_transient(causes: list[BaseException], status: int | None) -> bool:
    if status is not None:
        return status in (408, 429) or status >= 500
    if any(isinstance(cause, FileNotFoundError | PermissionError | ssl.SSLCertVerificationError) for cause in causes):
        return False
    return any(
        isinstance(cause, OSError | EOFError | asyncio.TimeoutError)
        or any(_NETWORK_ERROR_NAME.search(kind.__name__) for kind in type(cause).__mro__)
        for cause in causes
    )


def _retry_after(error: BaseException) -> float:
    headers = getattr(error, "headers", None) or getattr(getattr(error, "response", None), "headers", None) or {}
    value = headers.get("Retry-After", "0")
    try:
        return max(0.0, float(value))
    except ValueError:
        try:
            return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
        except ValueError:
            return 0.0
