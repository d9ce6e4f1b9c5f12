"""How the log of a session's steps is stored: each step's input and result, kept until the session is pruned.

A commit stores its entries as one record, named for the number of events at that time. An entry is a tree, so
it refers to texts and messages that are stored already, and a request costs what it adds to an earlier one.
"""

import json
from typing import Any

from plait.models import LlmRequest, ToolDeclaration
from plait.sessions.blobs import Blobs, Tag, Tree, pack, unpack
from plait.sessions.codec import Codec
from plait.sessions.snapshot import uncopied
from plait.sessions.values import Chunked, Values
from plait.storage.base import SessionKey, SessionRow, Storage

PREFIX = "r/"
_DIGITS = 10


def log_record(event_count: int, number: int, entries: list[Tree]) -> tuple[str, bytes]:
    return f"{PREFIX}{event_count:0{_DIGITS}}/{number:010}", pack([Tag.LIST, *entries])


def events_before(record_name: str) -> int:
    """How many events the session had once this record was committed."""
    return int(record_name.split("/")[1])


def request_settings(request: LlmRequest, codec: Codec) -> dict[str, Tree]:
    """All of a request but its messages. Long texts become blobs, which is why the tools are one."""
    config = request.config
    if not isinstance(config.response_schema, dict | None):
        config = config.model_copy(update={"response_schema": request.output_schema})
    tools = [
        {"name": it.name, "description": it.description, "parameters": it.parameters} for it in request.tools
    ]
    settings = {
        "instruction": request.instruction,
        "tools": json.dumps(tools, default=str),
        "tool_choice": request.tool_choice,
        "output_schema": json.dumps(request.output_schema, default=str),
        "config": config,
    }
    return {name: codec.encode(value, "The request", bounded=False) for name, value in settings.items()}


def encode_request(request: LlmRequest, speaker: str, codec: Codec, lists: dict[str, Chunked]) -> Tree:
    """`lists` remembers the speaker's last request, so that only the messages after those are encoded."""
    key = f"__request {speaker}"
    if key not in lists and "messages" in lists:
        lists[key] = lists["messages"]
    messages = Values(codec, [key], lists).encode(key, list(uncopied(request.contents)))
    return {"settings": codec.blobs.shorten(request_settings(request, codec)), "messages": messages}


async def read_request(storage: Storage, row: SessionRow, seq: int, codec: Codec) -> LlmRequest | None:
    """The request of the model call whose start event has this `seq`. It was committed together with that event."""
    key, tree = row.key, None
    # The records whose names share all but the last two digits with `seq`, and then the next such groups.
    for group in range(seq // 100, row.event_count // 100 + 1):
        found = await storage.scan(key, f"{PREFIX}{group:0{_DIGITS - 2}}")
        later = [data for name, data in found.items() if events_before(name) >= seq]
        tree = next(
            (entry["input"] for data in later for entry in unpack(data)[1:] if entry.get("seq") == seq), None
        )
        if later:
            break
    if tree is None:
        return None
    await codec.blobs.fetch(storage, key, [tree])
    stored: dict[str, Any] = codec.decode(tree)
    settings = stored["settings"]
    settings["tools"] = [ToolDeclaration(**tool) for tool in json.loads(settings["tools"])]
    settings["output_schema"] = json.loads(settings["output_schema"])
    return LlmRequest(contents=stored["messages"], **settings)


async def prune_log(storage: Storage, key: SessionKey, up_to: int, live: Blobs) -> list[str]:
    """The records of the steps before event `up_to`. The blobs that the others refer to are loaded into `live`."""
    names = await storage.names(key, PREFIX)
    kept = [name for name in names if events_before(name) > up_to]
    await live.fetch(storage, key, map(unpack, (await storage.get(key, kept)).values()))
    return names[: len(names) - len(kept)]
