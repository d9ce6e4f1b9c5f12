"""Where a provider's SDK connects, with which key, and its client for each event loop."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, ClassVar
from urllib.parse import parse_qsl, urlsplit

from plait.errors import InvalidArgument
from plait.models.profiles import ModelProfile, known_profile, overrides
from plait.models.redaction import Secrets
from plait.models.streaming import StreamingModel


def origin_of(address: str) -> str:
    """The scheme, host and port of a URL, without its credentials."""
    url = urlsplit(address)
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}"


class Endpoint:
    """An SDK client's arguments. An empty key or URL is taken from `{prefix}_API_KEY` or `_BASE_URL`."""

    def __init__(
        self,
        prefix: str,
        api_key: str | None,
        base_url: str | None,
        client_args: Mapping[str, Any] | None,
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        self.args: dict[str, Any] = {"max_retries": 2, **(client_args or {})}
        self.origin = ""
        if key := self._setting(prefix, "api_key", api_key):
            if isinstance(key, str) and not (key.isascii() and key.isprintable()):
                raise InvalidArgument("The API key has a character that no key has. Copy it again.")
            self.args["api_key"] = key
        if url := self._setting(prefix, "base_url", base_url):
            self._set_url(str(url))
        variables = {name: value for name, value in os.environ.items() if name.startswith(prefix)}
        self.secrets = Secrets({**variables, **self.args, "url": str(url), "body": extra_body})

    def _setting(self, prefix: str, name: str, given: str | None) -> Any:
        choices = (given, self.args.pop(name, None), os.environ.get(f"{prefix}_{name.upper()}"))
        return next(filter(None, (it.strip() if isinstance(it, str) else it for it in choices)), None)

    def _set_url(self, address: str) -> None:
        try:
            url = urlsplit(address)
            valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise InvalidArgument("The base URL is not valid. It looks like 'http://localhost:8000/v1'.")
        self.origin = origin_of(address)
        # The SDKs would append their path to the query.
        self.args["base_url"] = url._replace(query="", fragment="").geturl()
        if url.query:
            self.args["default_query"] = {**dict(parse_qsl(url.query)), **self.args.get("default_query", {})}


@dataclass
class _Open:
    client: Any
    closer: AsyncGenerator[None, None]
    calls: int = 0


class Clients:
    """One client for each event loop, since connections belong to the loop that opened them."""

    def __init__(self, owns_connections: bool = True) -> None:
        self._owns_connections = owns_connections
        self._open: dict[asyncio.AbstractEventLoop, _Open] = {}

    @asynccontextmanager
    async def use(self, create: Callable[[], Any]) -> AsyncIterator[Any]:
        loop = asyncio.get_running_loop()
        if loop not in self._open:
            # Importing an SDK and loading certificates would stall the loop.
            client = await asyncio.to_thread(create)
            if loop not in self._open:
                for ended in [known for known in list(self._open) if known.is_closed()]:
                    self._open.pop(ended, None)
                self._open[loop] = _Open(client, self._close_with_loop(client))
                await anext(self._open[loop].closer)
        entry = self._open[loop]
        entry.calls += 1
        try:
            yield entry.client
        finally:
            entry.calls -= 1
            if not entry.calls and self._open.get(loop) is not entry:
                await entry.closer.aclose()

    async def close(self) -> None:
        """Close this loop's client, once the calls that use it have ended."""
        entry = self._open.pop(asyncio.get_running_loop(), None)
        if entry and not entry.calls:
            await entry.closer.aclose()

    async def _close_with_loop(self, client: Any) -> AsyncGenerator[None, None]:
        # `asyncio.run` closes suspended generators before it ends: a loop's only shutdown hook.
        try:
            yield
        finally:
            if self._owns_connections:
                await client.close()


class ProviderModel(StreamingModel):
    """A model that is reached through its provider's SDK."""

    _PREFIX: ClassVar[str]
    _ORIGIN: ClassVar[str]

    def __init__(
        self,
        model_name: str,
        api_key: str | None = None,
        base_url: str | None = None,
        client_args: Mapping[str, Any] | None = None,
        *,
        extra_body: Mapping[str, Any] | None = None,
        profile: ModelProfile | Mapping[str, Any] | None = None,
    ) -> None:
        self._endpoint = endpoint = Endpoint(self._PREFIX, api_key, base_url, client_args, extra_body)
        origin = endpoint.origin or self._ORIGIN
        super().__init__(model_name, endpoint.secrets, endpoint.args["max_retries"], origin)
        host = urlsplit(origin).hostname or ""
        self._set_profile(known_profile(self._PREFIX.lower(), model_name, host), overrides(profile))
        self._extra_body = dict(extra_body or {})
        self._clients = Clients(owns_connections="http_client" not in endpoint.args)

    async def close(self) -> None:
        await self._clients.close()
