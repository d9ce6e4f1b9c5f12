"""Server-sent events."""

import asyncio
import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from contextlib import aclosing, suppress
from typing import Annotated, Any, TypeVar

from fastapi import Header, Request, Response
from starlette.types import Receive, Scope, Send

from plait.errors import PlaitError
from plait.events import Event
from plait.jsonable import jsonable
from plait.runtime.following import Follower
from plait.runtime.result import RunResult
from plait.server.bodies import MAX_NUMBER, RunReply, event_json
from plait.server.problems import classify
from plait.server.tickets import StillQueued
from plait.workers.dispatch import Ticket

T = TypeVar("T")
# Gives a run's result with the fields that a follower leaves out, from that result and the run's last event.
InFull = Callable[[RunResult, Event], Awaitable[RunResult]]

MEDIA_TYPE = "text/event-stream"
KEEP_ALIVE_SECONDS = 15.0
ALSO_STREAMS: dict[int | str, dict[str, Any]] = {200: {"content": {MEDIA_TYPE: {}}}}


def wants_stream(request: Request) -> bool:
    return MEDIA_TYPE in request.headers.get("accept", "").lower()


LastEventId = Annotated[int | None, Header(ge=0, le=MAX_NUMBER)]


class EventStream(Response):
    """Takes the next frame only when the client has room for it, and stops when the client leaves."""

    def __init__(self, frames: AsyncGenerator[str, None]) -> None:
        self.status_code, self.media_type, self.background = 200, MEDIA_TYPE, None
        self.init_headers({"Cache-Control": "no-store", "X-Accel-Buffering": "no"})
        self._frames = frames

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(text: str) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})

        async def pump() -> None:
            async with aclosing(self._frames) as frames:
                async for frame in frames:
                    await write(frame)

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                await write(": keep-alive\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        # Some servers report a client that has left in this way.
        with suppress(OSError):
            await while_connected(receive, pump(), keep_alive())
            await send({"type": "http.response.body", "body": b""})


async def while_connected(receive: Receive, *jobs: Coroutine[Any, Any, T]) -> T | None:
    """The result of the first job to end, or `None` if the client leaves before. The rest are cancelled."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks: list[asyncio.Task[T | None]] = [asyncio.create_task(job) for job in (*jobs, watch())]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    results = [task.result() for task in tasks if task in done]
    return results[0]


def frame(data: Any, head: str = "") -> str:
    # ASCII only: some clients also break lines at U+2028 and its like.
    return f"{head}data: {json.dumps(data, separators=(',', ':'))}\n\n"


def _event_frame(event: Event) -> str:
    return frame(event_json(event), "" if event.seq is None else f"id: {event.seq}\n")


def _result_frame(reply: RunReply | dict[str, Any]) -> str:
    return frame(
        reply if isinstance(reply, dict) else reply.model_dump(exclude_unset=True), "event: result\n"
    )


def _error_frame(error: PlaitError) -> str:
    return frame(jsonable(classify(error)[1]), "event: error\n")


async def session_frames(follower: Follower, after: int) -> AsyncGenerator[str, None]:
    try:
        async with aclosing(follower.events(after)) as events:
            async for event in events:
                yield _event_frame(event)
    except PlaitError as error:
        yield _error_frame(error)


async def run_frames(
    follower: Follower, ticket: Ticket, seen: int | None, in_full: InFull | None = None
) -> AsyncGenerator[str, None]:
    """The events of a ticket's run, without those up to `seen`, then its reply or what `in_full` makes of its end."""
    try:
        # The last event that the client saw may be the one that ended the run.
        after = max(await ticket.began(), (seen or 0) - 1)
        last = Event()
        async with aclosing(follower.run(after)) as events:
            async for event in events:
                last = event
                if event.seq is None or event.seq > (seen or 0):
                    yield _event_frame(event)
        reply = RunReply.of(follower.result)
        yield _result_frame(jsonable(await in_full(follower.result, last)) if in_full else reply)
    except StillQueued:
        yield _result_frame(RunReply.queued())
    except PlaitError as error:
        yield _error_frame(error)
