"""The adapter for OpenAI and compatible servers."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Any, Literal

from plait.errors import InvalidArgument
from plait.models.base import LlmRequest
from plait.models.connection import ProviderModel
from plait.models.failures import Unusable
from plait.models.fitting.request import FittedRequest, Knowledge, fit
from plait.models.messages import encodable
from plait.models.openai.chat_reply import ChatReplyBuilder
from plait.models.openai.chat_request import chat_body
from plait.models.openai.responses_reply import ResponsesReplyBuilder
from plait.models.openai.responses_request import output_limit, responses_body, responses_profile
from plait.models.profiles import ModelProfile, overrides
from plait.models.reading import limited_reading
from plait.models.replies import ReplyBuilder
from plait.models.sse import read_chunks


class OpenAIModel(ProviderModel):
    """A model of OpenAI's, or of any server that has its chat completions or Responses API.

    An empty `api_key` or `base_url` is taken from `OPENAI_API_KEY` or `OPENAI_BASE_URL`; a server of your
    own needs no key. `client_args` go to `openai.AsyncOpenAI` (`timeout`, `max_retries`,
    `default_headers`, ...). `extra_body` is added to every request, for a server's own options.
    Unless you give `api`, it is `"responses"` for the models that need it, and otherwise `"chat"`.
    `profile` overrides what Plait knows of the model.
    """

    provider = "openai"

    _PREFIX = "OPENAI"
    _ORIGIN = "https://api.openai.com"

    def __init__(
        self,
        model_name: str,
        api_key: str | None = None,
        base_url: str | None = None,
        client_args: Mapping[str, Any] | None = None,
        *,
        extra_body: Mapping[str, Any] | None = None,
        api: Literal["chat", "responses"] | None = None,
        profile: ModelProfile | Mapping[str, Any] | None = None,
    ) -> None:
        if api not in ("chat", "responses", None):
            raise InvalidArgument(f"api is 'chat' or 'responses', not {api!r}.")
        given = overrides(profile) | ({"api": api} if api else {})
        super().__init__(model_name, api_key, base_url, client_args, extra_body=extra_body, profile=given)
        if effort := self._extra_body.get("reasoning_effort"):
            # Only chat completions have this field.
            facts = {"api": "chat", "thinks_by_default": effort != "none"}
            self._set_profile(self.profile.model_copy(update=facts), given)

    def _fit(self, request: LlmRequest, known: Knowledge) -> FittedRequest:
        if known.profile.api == "responses":
            known = replace(known, profile=responses_profile(known.profile))
        return fit(request, known)

    def _body(self, request: FittedRequest) -> dict[str, Any]:
        write = responses_body if request.profile.api == "responses" else chat_body
        return encodable(write(self.model_name, request) | self._extra_body)

    def _new_reply(self, request: FittedRequest) -> ReplyBuilder:
        if request.profile.api == "responses":
            return ResponsesReplyBuilder(output_limit(request))
        return ChatReplyBuilder([tool.name for tool in request.tools], request.config.max_output_tokens)

    def _new_client(self) -> Any:
        from openai import AsyncOpenAI

        args = dict(self._endpoint.args)
        if not args.keys() & {"api_key", "provider", "workload_identity"}:
            if "base_url" not in args:
                raise Unusable("there is no API key; pass api_key= or set OPENAI_API_KEY")
            # The SDK demands a key, which a server that has none ignores.
            args["api_key"] = "none"
        if not args.keys() & {"provider", "workload_identity", "data_residency"}:
            # The SDK would take an empty OPENAI_BASE_URL for an address.
            args.setdefault("base_url", f"{self._ORIGIN}/v1")
        return AsyncOpenAI(**args)

    async def _chunks(self, request: FittedRequest, body: dict[str, Any]) -> AsyncGenerator[Any, None]:
        async with (
            self._clients.use(self._new_client) as client,
            aclosing(read_chunks(await open_stream(client, request.profile.api, body))) as chunks,
        ):
            async for chunk in chunks:
                yield chunk


async def open_stream(client: Any, api: str, body: dict[str, Any]) -> Any:
    from openai import AsyncStream

    path = "/responses" if api == "responses" else "/chat/completions"
    with limited_reading(client):
        return await client.post(path, body=body, cast_to=object, stream=True, stream_cls=AsyncStream[object])
