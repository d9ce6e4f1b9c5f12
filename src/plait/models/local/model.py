"""The adapter for a model on this machine."""

import asyncio
import os
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from plait.errors import InvalidArgument, needs_extra
from plait.models.failures import Unusable
from plait.models.fitting.request import FittedRequest
from plait.models.local.download import DEFAULT_MODEL, is_hub_name
from plait.models.local.process import Process, Server, Settings, join, leave
from plait.models.local.template import as_plain_text
from plait.models.messages import encodable
from plait.models.openai.chat_reply import ChatReplyBuilder
from plait.models.openai.chat_request import chat_body
from plait.models.openai.model import open_stream
from plait.models.profiles import ModelProfile, known_profile, overrides
from plait.models.redaction import Secrets
from plait.models.replies import ReplyBuilder
from plait.models.sse import read_chunks
from plait.models.streaming import StreamingModel


class LocalModel(StreamingModel):
    """A model that runs on this machine in llama.cpp, downloaded and loaded on its first call.

    `model` is the path of a GGUF file, or a name on the Hugging Face hub: `OWNER/REPOSITORY` or
    `OWNER/REPOSITORY/FILE.gguf`. The default is a very small model, good only for trying Plait out.
    `context_size` is the most tokens in one call, and `threads` defaults to half of the processors.
    `profile` overrides what Plait knows of the model.
    """

    provider = "llama.cpp"

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        context_size: int = 4096,
        threads: int | None = None,
        profile: ModelProfile | Mapping[str, Any] | None = None,
    ) -> None:
        threads = _default_threads() if threads is None else threads
        for name, value, least in (("context_size", context_size, 256), ("threads", threads, 1)):
            if not isinstance(value, int) or value < least:
                raise InvalidArgument(f"{name} is a whole number from {least} up, not {value!r}.")
        source = model or DEFAULT_MODEL
        path = Path(source).expanduser()
        if path.is_file():
            self._settings = Settings(str(path.absolute()), False, context_size, threads)
        elif isinstance(source, str) and is_hub_name(source):
            self._settings = Settings(source, True, context_size, threads)
        else:
            raise InvalidArgument(
                f"'{source}' is neither a GGUF file that exists, nor a hub name such as 'OWNER/REPOSITORY'."
            )
        super().__init__(str(source) if self._settings.from_hub else path.name, Secrets({}), max_retries=1)
        self._set_profile(known_profile(self.provider, self.model_name), overrides(profile))
        self._process: Process | None = None

    async def close(self) -> None:
        if process := self._process:
            self._process = None
            await asyncio.to_thread(leave, process, self)

    def _body(self, request: FittedRequest) -> dict[str, Any]:
        # A small model that starts to repeat itself would go on for minutes.
        return encodable(
            {"max_tokens": self._settings.context_size // 4} | chat_body(self.model_name, request)
        )

    def _new_reply(self, request: FittedRequest) -> ReplyBuilder:
        return ChatReplyBuilder([tool.name for tool in request.tools])

    async def _chunks(self, request: FittedRequest, body: dict[str, Any]) -> AsyncGenerator[Any, None]:
        with needs_extra("local", "LocalModel"):
            for package in ("xllamacpp", "huggingface_hub", "gguf"):
                if find_spec(package) is None:
                    raise ModuleNotFoundError(name=package)
        process = self._process = join(self._settings, self)
        # The call counts as a user too, so that `close` elsewhere doesn't break it.
        call = _Call()
        process.users.add(call)
        try:
            server = await process.server()
            body = _for_template(body, server.template)
            # From here on a failure is retried, which replaces a process that has just died.
            yield {}
            async with (
                await asyncio.to_thread(_new_client, server) as client,
                aclosing(read_chunks(await open_stream(client, "chat", body))) as chunks,
            ):
                async for chunk in chunks:
                    yield chunk
        finally:
            leave(process, call)


class _Call:
    pass


def _for_template(body: dict[str, Any], template: str) -> dict[str, Any]:
    if "tools" in body and "tools" not in template:
        raise Unusable("its chat template has no place for tools; choose a model that calls tools")
    messages = [
        {**it, "content": as_plain_text(it["content"], template)} if isinstance(it["content"], str) else it
        for it in body["messages"]
    ]
    return {**body, "messages": messages}


def _new_client(server: Server) -> Any:
    from openai import AsyncOpenAI, DefaultAsyncHttpxClient

    # Plain HTTP on loopback: no proxy may see it, and there are no certificates to load.
    http = DefaultAsyncHttpxClient(trust_env=False, verify=False)
    url = f"{server.address}/v1"
    return AsyncOpenAI(api_key=server.key, base_url=url, http_client=http, timeout=None, max_retries=0)


def _default_threads() -> int:
    # llama.cpp's threads spin while they wait for each other: one too many for the free cores is far slower.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, int(quota) // int(period))
    return max(1, min(cores // 2, 8))
