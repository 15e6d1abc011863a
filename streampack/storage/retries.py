"""Which remote failures are worth another try, how long to wait, and how to tell of them without secrets."""

import asyncio
import re
import ssl
import time
from collections.abc import Callable, Iterator
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any, TypeVar

from .._util.threads import pause, report, watched
from ..errors import AbsentError, DataError, StallError, StreamPackError, logger

T = TypeVar("T")

RETRY_SECONDS = 300.0

_FIRST_WAIT, _LONGEST_WAIT = 0.1, 20.0
_MOST_RESETS, _LATEST_RESET = 12, 3600.0  # that one request waits for, and how far off each may be
_RENEW = "Renew the credentials. Those that a profile or a role supplies are renewed by themselves."
_REMEDIES = {
    400: "The credentials may have expired, or the region or the endpoint may be wrong.",
    401: "Check the credentials.",
    403: "Check the credentials and their rights.",
    404: "Check the name.",
}
_NETWORK_ERROR_NAME = re.compile("Timeout|Connect|Payload|Transport|IncompleteRead|ResponseStreaming")


def redact(text: str) -> str:
    """Take user names, passwords and query strings out of every URL in a text."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(\bhttps?://[^\s?]*)\?\S*|\?\S*=\S*", lambda match: match[1] or "", text)


class Retries:
    """The patience for one read: back off after each failure, until `seconds` pass with no progress.

    A wait that the server has asked for is no failure. `renew` gets new credentials, once, if they have expired.
    """

    def __init__(self, label: str, seconds: float, renew: Callable[[], None] | None = None) -> None:
        self._label, self._seconds, self._renew = label, seconds, renew
        self.progressed()

    def progressed(self) -> None:
        self._deadline, self._wait, self._resets = time.monotonic() + self._seconds, _FIRST_WAIT, 0

    def attempt(self, action: Callable[[], T]) -> T:
        """For an action that has a timeout of its own."""
        self._deadline = time.monotonic() + self._seconds
        while True:
            try:
                return action()
            except StallError:
                failure: Exception = TimeoutError()
            except StreamPackError:
                raise
            except Exception as error:
                failure = error
            # Outside the handler, so that the original, which may hold a signed URL, is not chained.
            self._judge(list(_causes(failure)))

    def attempt_in_time(self, action: Callable[[], T], verb: str, share: float = 1 / 3) -> T:
        """For one that may block for ever. Each try gets a share of the patience."""
        return self.attempt(partial(watched, action, f"{verb} {self._label}", self._seconds * share))

    def back_off(self, what: str) -> None:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise DataError(
                f"Cannot read {self._label}: {what}, with no success within {self._seconds:g} s. "
                "Check the connection, or raise Source(retry_seconds=...)."
            )
        wait, self._wait = min(self._wait, left), min(self._wait * 2, _LONGEST_WAIT)
        logger.warning("streampack: %s from %s; trying again in %.1f s", what, self._label, wait)
        pause(wait)

    def _judge(self, causes: list[BaseException]) -> None:
        status, code = next(filter(None, map(_status, causes)), None), next(filter(None, map(_code, causes)), "")
        # Libraries put request details in their messages: only the kind of a remote failure is safe to repeat.
        what = f"HTTP {status}{f' ({code})' * bool(code)}" if status else type(causes[0]).__name__
        if isinstance(causes[0], PassingError):
            return self.back_off(str(causes[0]))
        if any(type(cause).__name__ == "OfflineModeIsEnabled" for cause in causes):
            raise DataError(
                f"Cannot read {self._label}, because HF_HUB_OFFLINE is set. Unset it, or read a local copy."
            )
        if (has_expired := "Expired" in code or code == "TokenRefreshRequired") and self._renew:
            self._renew()
            self._renew = None
            return None
        if not _is_transient(causes, status):
            if status is None and isinstance(causes[0], ImportError | ValueError | TypeError):
                what += f": {redact(str(causes[0]))}"
            remedy = _REMEDIES.get(status or (404 if isinstance(causes[0], FileNotFoundError) else 403), "")
            is_absent = status in (403, 404) or isinstance(causes[0], FileNotFoundError | PermissionError)
            kind = AbsentError if is_absent and not has_expired else DataError
            raise kind(f"Cannot read {self._label}: {what}. {_RENEW if has_expired else remedy}".rstrip())
        wait, limit = max(_stated_wait(cause, status) for cause in causes)
        if not wait or self._resets == _MOST_RESETS:
            return self.back_off(what)
        if wait > _LATEST_RESET:
            raise DataError(f"Cannot read {self._label}: {what}, and the server asks to wait {wait:,.0f} s. Try later.")
        self._await_reset(wait, f"the rate limit for {limit} requests to reset" if limit else "the server, as it asks")
        return None

    def _await_reset(self, wait: float, awaited: str) -> None:
        global _logged_until
        self._resets, self._deadline = self._resets + 1, self._deadline + wait
        if time.monotonic() >= _logged_until:  # many requests wait for the same reset
            _logged_until = time.monotonic() + wait / 2
            logger.warning("streampack: waiting %.0f s for %s, to read %s", wait, awaited, self._label)
        report(f"waiting for {awaited}")
        pause(wait)


class PassingError(Exception):
    """A failure that is worth another try, whatever its status. Its message is safe to log."""


_logged_until = 0.0


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    if isinstance(error, OSError) and str(error).startswith("Forbidden: "):  # gcsfs gives this no status
        return 403
    response: Any = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        found = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
    else:  # aiohttp; httpx and requests; gcsfs
        found = [getattr(error, "status", None) or getattr(response, "status_code", None) or vars(error).get("code")]
    return next((status for status in found if isinstance(status, int) and status >= 400), None)


def _code(error: BaseException) -> str:
    """S3's name for an error, such as ExpiredToken."""
    response = getattr(error, "response", None)
    code = str(response.get("Error", {}).get("Code", "")) if isinstance(response, dict) else ""
    return code if code.isalpha() else ""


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


def _stated_wait(error: BaseException, status: int | None) -> tuple[float, str]:
    """The seconds that the server asks us to wait, and the name of the limit that is used up, if it gives one."""
    headers = getattr(error, "headers", None) or getattr(getattr(error, "response", None), "headers", None) or {}
    # Such as: "api";r=0;t=55. The time is rounded down, so one more second is needed.
    limits = re.findall(r'"(\w+)" *; *r=0 *; *t=(\d+)', headers.get("RateLimit", "")) if status == 429 else []
    return max([*((int(seconds) + 1.0, name) for name, seconds in limits), (_retry_after(headers), "")])


def _retry_after(headers: Any) -> float:
    value = headers.get("Retry-After", "0")
    try:
        return max(0.0, float(value))
    except ValueError:
        try:
            return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
        except ValueError:
            return 0.0
