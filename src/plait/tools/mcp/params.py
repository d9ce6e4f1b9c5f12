"""How to reach an MCP server, and which of its settings are secrets."""

import os
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import timedelta
from pathlib import PurePath
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, ValidationError, field_validator

from plait.context import InvocationContext
from plait.errors import InvalidArgument
from plait.models.redaction import Secrets
from plait.types import Data, explain

Seconds = Annotated[
    float,
    Field(gt=0, allow_inf_nan=False),
    BeforeValidator(lambda value: value.total_seconds() if isinstance(value, timedelta) else value),
]
Text = Annotated[
    str, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, PurePath) else value)
]
HeadersFunction = Callable[[InvocationContext[Any]], Mapping[str, str] | Awaitable[Mapping[str, str]]]

_LAUNCHER_WORDS = {"-m", "-u", "-y", "--yes", "run"}


class _Params(Data):
    def __init__(self, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            # Pydantic's own message would quote the values, secrets included.
            raise InvalidArgument(f"{type(self).__name__} is not valid. {explain(error)}") from None


class McpStdioServerParameters(_Params):
    """The command that starts a server. It gets `env` and a few basics such as `PATH`, and nothing else."""

    command: Annotated[Text, Field(min_length=1)]
    args: Sequence[Text] = Field(default=(), repr=False)
    env: Mapping[str, Text] | None = Field(default=None, repr=False)
    cwd: Text | None = None

    def __init__(self, command: str | PurePath | None = None, **fields: Any) -> None:
        super().__init__(command=command, **fields)


class ConnectionParams(_Params):
    timeout: Seconds = 60.0
    connect_timeout: Seconds | None = None
    total_timeout: Seconds | None = None

    def _total_seconds(self) -> float:
        return self.total_timeout or max(self.timeout, 3600)

    def _connect_seconds(self) -> float:
        return self.connect_timeout or self.timeout

    def _label(self) -> str:
        raise NotImplementedError

    def _settings(self) -> Mapping[str, object]:
        raise NotImplementedError


class StdioConnectionParams(ConnectionParams):
    """A server to start. `timeout` bounds each request, and `connect_timeout` the start: by default 30 s or more.

    A tool's report of progress restarts `timeout`, up to `total_timeout`: by default an hour or more.
    """

    server_params: McpStdioServerParameters

    def __init__(self, server_params: Any = None, **fields: Any) -> None:
        fields["server_params"] = server_params
        super().__init__(**fields)

    def _connect_seconds(self) -> float:
        # On a busy machine, a program's imports alone can outlast a timeout that suits its requests.
        return self.connect_timeout or max(self.timeout, 30)

    def _label(self) -> str:
        # Only the word that names the program: later arguments may be secrets.
        program = next((arg for arg in self.server_params.args if arg not in _LAUNCHER_WORDS), "")
        named = re.fullmatch(r"[\w@./][\w@./-]*", program)
        return (
            f"{PurePath(self.server_params.command).name} {PurePath(program).name if named else ''}".strip()
        )

    def _settings(self) -> Mapping[str, object]:
        return self.server_params.env or {}


class HttpConnectionParams(ConnectionParams):
    url: str = Field(repr=False)
    headers: Mapping[str, str] | HeadersFunction | None = Field(default=None, repr=False)
    sse_read_timeout: Seconds | None = None

    def __init__(self, url: str | None = None, **fields: Any) -> None:
        fields["url"] = url
        super().__init__(**fields)

    @field_validator("url")
    @classmethod
    def _is_http(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("give an address that starts with http:// or https://")
        return url

    @field_validator("headers")
    @classmethod
    def _can_be_sent(cls, headers: Mapping[str, str] | HeadersFunction | None) -> object:
        if callable(headers):
            return headers
        for name, value in (headers or {}).items():
            if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
                raise ValueError("a header's name holds a space, a colon or another sign that HTTP forbids")
            if not re.fullmatch(r"[\t -~]*", value.strip()):
                raise ValueError(f"the value of {name!r} holds a line break, or a character outside ASCII")
        return headers and {name: value.strip() for name, value in headers.items()}

    def _fixed_headers(self) -> Mapping[str, str]:
        return self.headers if isinstance(self.headers, Mapping) else {}

    def _with_headers(self, headers: object) -> Self:
        """These settings with what the `headers` function returned."""
        if not (
            isinstance(headers, Mapping)
            and all(isinstance(it, str) for item in headers.items() for it in item)
        ):
            raise InvalidArgument(
                "An MCP server's headers function must return a dict whose names and values are all text."
            )
        return type(self)(**{**dict(self), "headers": headers})

    def _label(self) -> str:
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    def _settings(self) -> Mapping[str, object]:
        headers = self._fixed_headers()
        # Any long value may be a credential, whatever its header is called.
        unnamed = {f"{name} secret": value for name, value in headers.items() if len(value) >= 8}
        return {"url": self.url, "headers": headers, **unnamed}


class StreamableHTTPConnectionParams(HttpConnectionParams):
    """A server at `url`, which gets `headers` with every request.

    `headers` may be a function of `ctx`, sync or async. Each set of headers has a connection of its own.
    `timeout` bounds each request, and connecting unless `connect_timeout` does. `sse_read_timeout` bounds
    the silence on an event stream. With `terminate_on_close`, closing ends the session on the server.
    A tool's report of progress restarts `timeout`, up to `total_timeout`: by default an hour or more.
    """

    terminate_on_close: bool = True


class SseConnectionParams(HttpConnectionParams):
    """A server on the older SSE transport. The fields mean what `StreamableHTTPConnectionParams`' do."""


class Redactor:
    """Names a server in messages, and hides its secrets, which it or a library may have echoed."""

    def __init__(self, params: ConnectionParams) -> None:
        self.redact = Secrets(params._settings()).redact
        self.server = f"MCP server {self.redact(params._label())!r}"
