"""The adapter for Anthropic's models."""

import os
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from plait.errors import needs_extra
from plait.models.anthropic.reply import MessagesReplyBuilder
from plait.models.anthropic.request import messages_body
from plait.models.connection import ProviderModel
from plait.models.failures import Unusable
from plait.models.fitting.request import FittedRequest
from plait.models.messages import encodable
from plait.models.reading import limited_reading
from plait.models.replies import ReplyBuilder
from plait.models.sse import read_chunks


class AnthropicModel(ProviderModel):
    """A model behind Anthropic's messages API. It needs the `anthropic` extra.

    An empty `api_key` or `base_url` is taken from `ANTHROPIC_API_KEY` or `ANTHROPIC_BASE_URL`.
    `client_args` go to `anthropic.AsyncAnthropic`, and `extra_body` is added to every request.
    `profile` overrides what Plait knows of the model.
    """

    provider = "anthropic"

    _PREFIX = "ANTHROPIC"
    _ORIGIN = "https://api.anthropic.com"

    def _body(self, request: FittedRequest) -> dict[str, Any]:
        with needs_extra("anthropic", "AnthropicModel"):
            return encodable(messages_body(self.model_name, request) | self._extra_body)

    def _new_reply(self, request: FittedRequest) -> ReplyBuilder:
        return MessagesReplyBuilder()

    def _new_client(self) -> Any:
        with needs_extra("anthropic", "AnthropicModel"):
            from anthropic import AsyncAnthropic

        args = dict(self._endpoint.args)
        signs_in = args.keys() & {"api_key", "auth_token", "credentials", "config", "profile"}
        if "base_url" in args and not signs_in and not os.environ.get("ANTHROPIC_AUTH_TOKEN"):
            # The SDK demands a key, which a server that has none ignores.
            args["api_key"] = "none"
        client = AsyncAnthropic(**{"base_url": self._ORIGIN, **args})
        if not (client.api_key or client.auth_token or client.credentials):
            raise Unusable("there is no API key; pass api_key= or set ANTHROPIC_API_KEY")
        return client

    async def _chunks(self, request: FittedRequest, body: dict[str, Any]) -> AsyncGenerator[Any, None]:
        async with self._clients.use(self._new_client) as client:
            from anthropic import AsyncStream

            with limited_reading(client):
                stream = await client.post(
                    "/v1/messages", body=body, cast_to=object, stream=True, stream_cls=AsyncStream[object]
                )
            async with aclosing(read_chunks(stream)) as chunks:
                async for chunk in chunks:
                    yield chunk
