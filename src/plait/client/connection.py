"""Requests to a server: what its refusals mean, and which of them are worth repeating."""

import asyncio
import logging
import random
import re
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import httpx2

from plait import errors
from plait.errors import InvalidArgument, Overloaded, PlaitError, SessionBusy, StorageError, Unavailable
from plait.runtime.request import NothingToResume
from plait.sessions.head import check_id

logger = logging.getLogger(__name__)

# A stream has a keep-alive every 15 seconds, and a cancel may wait for a lease.
_TIMEOUT = httpx2.Timeout(60.0, connect=10.0)
_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.05, 2.0


class AccessDenied(PlaitError):
    """The server doesn't know the caller, or the caller may not do this."""


class NotFound(PlaitError):
    """The server has no such route, schedule or interrupt."""


_BY_CODE: dict[str, type[PlaitError]] = {
    "unauthorized": AccessDenied,
    "forbidden": AccessDenied,
    "session_busy": SessionBusy,
    "conflict": errors.ResumeError,
    "not_found": NotFound,
    "invalid": InvalidArgument,
    "too_large": InvalidArgument,
    "overloaded": Overloaded,
    "storage": StorageError,
    "unavailable": Unavailable,
}
_CODES_OF_PROXIES = {401: "unauthorized", 403: "forbidden", 413: "too_large", 429: "overloaded"}
_CODES_OF_PROXIES |= dict.fromkeys((502, 503, 504), "unavailable")
_BY_NAME: dict[str, type[PlaitError]] = {name: getattr(errors, name) for name in errors.__all__}
_BY_NAME["NothingToResume"] = NothingToResume

# The failures that may pass by themselves, and those of them after which the server has surely done nothing.
PASSING = (httpx2.TransportError, Overloaded, StorageError, Unavailable)
NOTHING_DONE = (httpx2.ConnectError, httpx2.ConnectTimeout, Overloaded)


class Connection:
    def __init__(self, url: str, token: str | None, headers: Mapping[str, str], retry_seconds: float) -> None:
        if token is not None and not (isinstance(token, str) and re.fullmatch("[!-~]+", token)):
            raise InvalidArgument("The token must be printable ASCII without spaces, and not empty.")
        if not (isinstance(retry_seconds, int | float) and retry_seconds >= 0):
            raise InvalidArgument(f"retry_seconds must be a number of at least 0, not {retry_seconds!r:.60}.")
        base = _checked_url(url)
        self.retry_seconds, self.address = retry_seconds, str(base.copy_with(userinfo=b""))
        self.http = httpx2.AsyncClient(
            base_url=base,
            headers={**headers, **({"Authorization": f"Bearer {token}"} if token else {})},
            timeout=_TIMEOUT,
            # Each run holds a connection, and a cancel must not wait behind them.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
        )

    async def request(self, method: str, path: str, *, once: bool = False, **options: Any) -> Any:
        """The reply's JSON. A request that must arrive only `once` is repeated only if it surely did nothing."""
        retries = Retries(self)
        options["params"] = {name: it for name, it in options.get("params", {}).items() if it is not None}
        while True:
            try:
                response = await self.http.request(method, path, **options)
                await self.check(response)
                return response.json() if response.content else None
            except PASSING as error:
                if once and not isinstance(error, NOTHING_DONE):
                    raise self.as_plait_error(error)  # noqa: B904
                await retries.wait(error)

    async def check(self, response: httpx2.Response) -> None:
        """Raise the error that a refusal stands for."""
        is_ours = response.headers.get("content-type", "").startswith(
            ("application/json", "text/event-stream")
        )
        if response.status_code == 204 or (response.is_success and is_ours):
            return
        await response.aread()
        try:
            problem = response.json()
            code, detail = str(problem["code"]), str(problem["detail"])
        except (ValueError, KeyError, TypeError):
            # A proxy's page, or another program's.
            code = _CODES_OF_PROXIES.get(response.status_code, "")
            detail = f"{self.address} replied with status {response.status_code}: {response.text:.200}"
        error = refusal(code, detail, response.headers.get("Plait-Error"))
        if isinstance(error, SessionBusy) and (wait := response.headers.get("Retry-After", "")).isdecimal():
            error.retry_after = float(wait)
        raise error

    def as_plait_error(self, error: Exception) -> PlaitError:
        if isinstance(error, PlaitError):
            return error
        failure = Unavailable(f"The connection to {self.address} failed: {errors.describe(error)}")
        failure.__cause__ = error
        return failure


def refusal(code: str, detail: str, class_name: str | None = None) -> PlaitError:
    return (_BY_NAME.get(class_name or "") or _BY_CODE.get(code, PlaitError))(detail)


class Retries:
    """Waits between the tries of one call, until it has failed for `retry_seconds` in a row."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.reset()

    def reset(self) -> None:
        self._deadline: float | None = None
        self._seconds = _FIRST_WAIT_SECONDS

    async def wait(self, error: Exception) -> None:
        """Wait for the next try, or raise `error` if the time is up."""
        failure, now = self._connection.as_plait_error(error), time.monotonic()
        is_first = self._deadline is None
        self._deadline = deadline = self._deadline or now + self._connection.retry_seconds
        if now >= deadline:
            raise failure
        if is_first:
            logger.warning("Trying again for up to %g seconds. %s", deadline - now, failure)
        await asyncio.sleep(min(self._seconds * random.uniform(0.5, 1), deadline - now))
        self._seconds = min(self._seconds * 2, _LONGEST_WAIT_SECONDS)


def segment(name: str, value: str) -> str:
    """An id as one segment of a path. Dots are escaped too, or the id ".." would be a step upwards."""
    check_id(name, value)
    return quote(value, safe="").replace(".", "%2E")


def _checked_url(url: str) -> httpx2.URL:
    try:
        parsed = httpx2.URL(url)
    except (httpx2.InvalidURL, TypeError):
        parsed = httpx2.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or parsed.query or parsed.fragment:
        raise InvalidArgument(
            "url must be the server's address with no query, such as 'http://127.0.0.1:8000'."
        )
    return parsed
