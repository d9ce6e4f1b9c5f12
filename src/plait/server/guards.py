"""What every request must pass before it reaches a route."""

import gc
import hmac
import ipaddress
import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

from pydantic_core import from_json, to_json
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from plait.limits import DEFAULT_MAX_BODY_BYTES, MAX_BODY_VALUES, THREAD_BODY_FACTOR
from plait.server.problems import refusal

ANY_HOST = "*"
# Where a request's scope has its body, once that has been checked.
BODY = "plait.body"
# Where it has what was taken out of the body of an AG-UI request.
RESENT = "plait.resent"
_THREAD_PATH = re.compile(r"/v1/users/[^/]+/ag-ui$")
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:\[\]]+))(?::[0-9]*)?")


def as_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    address = as_address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def host_name(header: str) -> str:
    """A `Host` header without its port and brackets. Empty if it is malformed."""
    match = _HOST.fullmatch(header.lower())
    return match[1] or match[2] if match else ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Rules:
    token: str | None
    # Whether a token or the user's own check decides who may call.
    is_protected: bool
    hosts: Collection[str]
    origins: Collection[str]
    max_body_bytes: int


@dataclass(frozen=True, slots=True)
class Resent:
    """What an AG-UI client resends with each request, unchecked. It grows, so only its new parts are limited."""

    messages: list[Any]
    state: Any
    max_body_bytes: int

    def check_size(self, part: object, what: str) -> None:
        """Refuse a part that is about to be used, if no body could hold it."""
        _within_limits(part, self.max_body_bytes, what)


class _Guard(ABC):
    def __init__(self, app: ASGIApp, rules: Rules) -> None:
        self._app, self._rules = app, rules

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            try:
                scope, receive = await self._admit(scope, receive)
            except HTTPException as error:
                return await refusal(error.status_code, error.detail, error.headers)(scope, receive, send)
            except ClientDisconnect:
                return None
        return await self._app(scope, receive, send)

    @abstractmethod
    async def _admit(self, scope: Scope, receive: Receive) -> tuple[Scope, Receive]:
        """The request as it is passed on."""


class PlaceGuard(_Guard):
    """Checks the address, `Host` and `Origin`. It stands before CORS, so that it sees preflights too."""

    async def _admit(self, scope: Scope, receive: Receive) -> tuple[Scope, Receive]:
        headers = Headers(scope=scope)
        rules, host = self._rules, headers.get("host", "")
        own = as_address((scope.get("server") or [""])[0])
        if own and not own.is_loopback and not rules.is_protected:
            raise HTTPException(403, "This server has no token, so it answers only on the loopback address.")
        name = host_name(host)
        is_own = is_loopback(name) or (own is not None and as_address(name) == own)
        if not (is_own or name in rules.hosts or ANY_HOST in rules.hosts):
            raise HTTPException(
                403, f"This server is not known as {host!r:.100}. Add the name with --allow-host, or hosts=."
            )
        origin = headers.get("origin")
        if origin is not None and origin.lower() not in (
            f"http://{host.lower()}",
            f"https://{host.lower()}",
            *rules.origins,
        ):
            raise HTTPException(
                403,
                f"Pages from {origin!r:.100} may not call this server. Add it with --allow-origin, or origins=.",
            )
        return scope, receive


class RequestGuard(_Guard):
    """Checks the token and the body. It stands behind CORS, so that a listed site can read its refusals."""

    async def _admit(self, scope: Scope, receive: Receive) -> tuple[Scope, Receive]:
        scope = {**scope, "path": _with_escaped_slashes(scope)}
        request, reads = Request(scope, receive), scope["method"] in ("GET", "HEAD")
        if not reads or _is_api(scope):
            self._check_token(request.headers)
        _check_address(scope)
        if reads:
            return scope, receive
        body = scope[BODY] = await self._json_body(request)
        # A browser's forms are kept out by their Origin, so a script need not name the type.
        MutableHeaders(scope=scope)["content-type"] = "application/json"
        return scope, _replaying(body, receive)

    def _check_token(self, headers: Headers) -> None:
        if (token := self._rules.token) is None:
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), token.encode()):
            raise HTTPException(
                401,
                "The token is missing or wrong. Send the header 'Authorization: Bearer TOKEN'.",
                {"WWW-Authenticate": "Bearer"},
            )

    async def _json_body(self, request: Request) -> bytes:
        limit = self._rules.max_body_bytes
        if not _THREAD_PATH.search(request.scope["path"]):
            body = await _read(request, limit)
            _check_values(_parsed(body), limit, "The body")
            return body
        body = await _read(request, limit * THREAD_BODY_FACTOR)
        # Counting is far quicker than parsing, and this keeps a long thread as cheap to parse as any other body.
        if sum(map(body.count, b",[{")) > limit:
            raise HTTPException(
                413, f"The thread has more than {limit:,} commas and brackets. Send only its end."
            )
        data = _parsed(body)
        if isinstance(data, dict) and isinstance(data.get("messages"), list):
            request.scope[RESENT] = Resent(data["messages"], data.pop("state", None), limit)
            data["messages"] = []
        return _within_limits(data, limit, "The body")


async def _read(request: Request, limit: int) -> bytes:
    declared = request.headers.get("content-length", "")
    if re.fullmatch("[0-9]{1,30}", declared) and int(declared) > limit:
        raise _too_large("The body", limit)
    received = bytearray()
    async for chunk in request.stream():
        if len(received) + len(chunk) > limit:
            raise _too_large("The body", limit)
        received += chunk
    return bytes(received).removeprefix(b"\xef\xbb\xbf")


def _parsed(body: bytes) -> Any:
    # A million empty lists would set the collector off again and again, for seconds.
    collects = gc.isenabled()
    gc.disable()
    try:
        # Unlike the `json` module, this refuses deep nesting, NaN and halves of surrogate pairs.
        return from_json(body or b"null", allow_inf_nan=False)
    except ValueError as error:
        why = str(error).replace("recursion limit exceeded", "it is nested too deeply")
        raise HTTPException(422, f"The body is not usable JSON: {why}.") from None
    finally:
        if collects:
            gc.enable()


def _within_limits(data: object, limit: int, what: str) -> bytes:
    """`data` as JSON, if a body could hold it."""
    _check_values(data, limit, what)
    if len(text := to_json(data)) > limit:
        raise _too_large(what, limit)
    return text


def _too_large(what: str, limit: int) -> HTTPException:
    return HTTPException(413, f"{what} is larger than this server's limit of {limit:,} bytes.")


def _check_values(data: object, limit: int, what: str) -> None:
    most = max(MAX_BODY_VALUES, MAX_BODY_VALUES * limit // DEFAULT_MAX_BODY_BYTES)
    if _has_more_values(data, most):
        raise HTTPException(413, f"{what} has more than this server's limit of {most:,} JSON values.")


def _has_more_values(data: object, most: int) -> bool:
    values = [data]
    for value in values:
        if isinstance(value, dict | list):
            if len(values) + len(value) > most:
                return True
            values += value.values() if isinstance(value, dict) else value
    return False


def _check_address(scope: Scope) -> None:
    """Bytes that are not UTF-8 would all be read as one character, and so give two users one id."""
    try:
        unquote_to_bytes(b"%s?%s" % (scope.get("raw_path") or b"", scope.get("query_string", b""))).decode()
    except UnicodeDecodeError:
        raise HTTPException(422, "The path or the query is not percent-encoded UTF-8.") from None


def _is_api(scope: Scope) -> bool:
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path.startswith(f"{root}/v1/" if path.startswith(f"{root}/") else "/v1/")


def _with_escaped_slashes(scope: Scope) -> str:
    """The path with `%` and each `/` within a segment still escaped, so that an id may hold any character."""
    path: str = scope["path"]
    raw = (scope.get("raw_path") or b"").decode("latin-1")
    segments = map(unquote, raw.split("/")) if unquote(raw) == path else path.split("/")
    return "/".join(segment.replace("%", "%25").replace("/", "%2F") for segment in segments)


def _replaying(body: bytes, receive: Receive) -> Receive:
    waiting: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

    async def replay() -> Message:
        return waiting.pop() if waiting else await receive()

    return replay
