"""The SDKs' clients for A2A and MCP, connected to a test's server."""

from contextlib import asynccontextmanager
from urllib.parse import quote

import mcp
from a2a import types
from a2a.client import ClientConfig, create_client
from a2a.helpers import get_message_text, new_data_part
from google.protobuf.json_format import MessageToDict
from mcp.client.streamable_http import streamable_http_client

from plait.events import new_id
from tests.server.harness import Client

A2A, MCP = "/v1/users/u/a2a", "/v1/users/u/mcp"
CARD = f"{A2A}/.well-known/agent-card.json"
RPC_HEADERS = {"A2A-Version": "1.0", "Accept": "application/json, text/event-stream"}


def rpc(method, **params):
    return {"jsonrpc": "2.0", "id": 7, "method": method, "params": params}


@asynccontextmanager
async def a2a_client(url, headers=None, user="u", **config):
    async with Client(url, headers=headers) as http:
        base = f"{str(url).rstrip('/')}/v1/users/{quote(user, safe='')}/a2a"
        yield await create_client(base, ClientConfig(httpx_client=http, **config))


def request(*parts, task=None, **fields):
    """A message of texts, dicts and parts. With `task`, it answers that."""
    made = [
        types.Part(text=part)
        if isinstance(part, str)
        else new_data_part(part)
        if isinstance(part, dict)
        else part
        for part in parts
    ]
    fields = {"message_id": new_id(), "task_id": task and task.id, "role": "ROLE_USER"} | fields
    return types.SendMessageRequest(message=types.Message(parts=made, **fields))


async def gathered(stream):
    """The task as a stream's updates leave it, and the texts of its working messages."""
    task, said = (await anext(stream)).task, []
    async for update in stream:
        if update.HasField("artifact_update"):
            task.artifacts.append(update.artifact_update.artifact)
        else:
            task.status.CopyFrom(update.status_update.status)
            if state(task) == "working":
                said.append(get_message_text(task.status.message))
    return task, said


async def send(client, *parts, **fields):
    return (await gathered(client.send_message(request(*parts, **fields))))[0]


async def get(client, task):
    return await client.get_task(types.GetTaskRequest(id=task.id))


def state(task):
    return types.TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower()


def answer_of(task):
    assert state(task) == "completed", task
    [artifact] = task.artifacts
    return artifact.parts[0].text


def questions(task):
    assert state(task) == "input_required", task
    return [MessageToDict(part.data) for part in task.status.message.parts if part.HasField("data")]


@asynccontextmanager
async def mcp_client(url, headers=None, mode="auto", **options):
    async with Client(url, headers=headers) as http:
        transport = streamable_http_client(f"{str(url).rstrip('/')}{MCP}", http_client=http)
        async with mcp.Client(transport, mode=mode, **options) as client:
            yield client


class Reports(list):
    """A progress callback that keeps the messages, and checks that the numbers rise."""

    number = 0

    async def __call__(self, number, total, message):
        self.append(message if number > self.number else f"{number} came after {self.number}")
        self.number = number


class User:
    """An elicitation callback that gives these responses in turn: a filled form, "decline" or "cancel"."""

    def __init__(self, *responses):
        self._responses, self.forms = list(responses), []

    async def __call__(self, context, form):
        self.forms.append(form)
        if isinstance(response := self._responses.pop(0), str):
            return mcp.types.ElicitResult(action=response)
        return mcp.types.ElicitResult(action="accept", content=response)


def text_of(result):
    return "\n".join(block.text for block in result.content)
