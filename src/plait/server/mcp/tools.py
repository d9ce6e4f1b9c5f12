"""The tools that an MCP client gets: one runs the agent, and three answer, await and cancel its runs."""

import re
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from pydantic import Field, ValidationError

from plait import __version__
from plait.errors import InvalidArgument, PlaitError, ResumeError, SessionBusy, suggest
from plait.events import Event, new_id
from plait.jsonable import as_text, jsonable
from plait.limits import MAX_MESSAGE_PARTS
from plait.runners import Caller, RunResult, answer
from plait.runtime.following import Follower
from plait.runtime.request import Submission
from plait.runtime.result import result_of
from plait.server.backend import Backend
from plait.server.bodies import Body, RunReply
from plait.server.disclosure import failure
from plait.server.mcp.progress import Progress
from plait.server.problems import classify
from plait.types import Content, as_content
from plait.workers.dispatch import Receipt, Ticket

# Models take tools whose names have up to 64 characters, and the longest suffix has 7.
_MAX_NAME_LENGTH = 57
_MAX_FAULTS_SHOWN = 5


class Message(Body):
    message: Annotated[str, Field(min_length=1, description="What you want from the agent.")]
    session_id: Annotated[
        str, Field(description="From an earlier result, to go on with that conversation. Else leave it out.")
    ] = ""


class InSession(Body):
    session_id: Annotated[str, Field(description="From an earlier result.")]


class Answers(InSession):
    answers: Annotated[
        dict[str, dict[str, Any]],
        Field(
            min_length=1,
            max_length=MAX_MESSAGE_PARTS,
            description="For each interrupt's id, an object that fits its response_schema.",
        ),
    ]


class Result(RunReply):
    """How a run ended, or what it waits for."""

    session_id: str


class _Tool(NamedTuple):
    description: str
    arguments: type[Body]
    call: Callable[[Any, Progress], Awaitable[RunResult]]
    is_read_only: bool = False


class AgentTools:
    """The agent's tools for the sessions of `user_id`. `person` is who gives the answers."""

    def __init__(self, api: Backend, user_id: str, person: Caller | None) -> None:
        self._api, self._user_id, self._person = api, user_id, person
        agent = api.runner.agent
        name = self._name = re.sub("[^A-Za-z0-9_-]", "_", agent.name)[:_MAX_NAME_LENGTH]
        self._tools = {
            name: _Tool(
                agent.description or f"Send a message to the agent {agent.name}.", Message, self._run
            ),
            f"{name}_answer": _Tool(
                f"Answer the interrupts of a paused run of {name}, which then goes on. They are questions for "
                "the user: give the user's answers, and make up none.",
                Answers,
                self._answer,
            ),
            f"{name}_result": _Tool(
                f"Get the result of a session's latest run of {name}, and wait for it if it is running.",
                InSession,
                self._result,
                is_read_only=True,
            ),
            f"{name}_cancel": _Tool(
                f"Stop a session's running, paused or waiting run of {name}.", InSession, self._cancel
            ),
        }

    def server(self) -> Server[Any]:
        return Server(self._name, version=__version__, on_list_tools=self._list, on_call_tool=self._call)

    async def _list(self, ctx: object, params: object) -> types.ListToolsResult:
        output_schema = Result.model_json_schema()
        tools = [
            types.Tool(
                name=name,
                description=tool.description,
                input_schema=tool.arguments.model_json_schema(),
                output_schema=output_schema,
                annotations=types.ToolAnnotations(read_only_hint=tool.is_read_only),
            )
            for name, tool in self._tools.items()
        ]
        return types.ListToolsResult(tools=tools)

    async def _call(
        self, ctx: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if (tool := self._tools.get(params.name)) is None:
            name = params.name[:100]
            raise MCPError(types.INVALID_PARAMS, f"There is no tool {name!r}. {suggest(name, self._tools)}")
        try:
            arguments = _parsed(tool.arguments, params.arguments or {})
            return self._reply(await tool.call(arguments, Progress(ctx.session.report_progress)))
        except PlaitError as error:
            # As a result and not as the protocol's error, so that the model reads it and can mend its call.
            return types.CallToolResult(
                content=[types.TextContent(text=classify(error)[1].detail)], is_error=True
            )

    async def _run(self, arguments: Message, progress: Progress) -> RunResult:
        session_id = arguments.session_id or new_id()
        try:
            return await self._submit(session_id, as_content(arguments.message), progress)
        except (ResumeError, SessionBusy) as error:
            pending = await self._api.app.inbox(self._user_id, session_id).look()
            if not (pending and pending.is_busy):
                raise
            raise InvalidArgument(
                f"Session {session_id!r} has a run that has not ended. {self._name}_result tells what it waits "
                f"for, and {self._name}_cancel stops it."
            ) from error

    async def _answer(self, arguments: Answers, progress: Progress) -> RunResult:
        return await self._submit(arguments.session_id, answer(arguments.answers, by=self._person), progress)

    async def _cancel(self, arguments: InSession, progress: Progress) -> RunResult:
        await self._api.dispatcher.cancel(self._user_id, arguments.session_id)
        return await self._result(arguments, progress)

    async def _result(self, arguments: InSession, progress: Progress) -> RunResult:
        async with self._api.follow(self._user_id, arguments.session_id) as follower:
            session = await self._api.session(self._user_id, arguments.session_id)
            if session.status in ("new", "forked"):
                raise InvalidArgument(f"Session {session.id!r} has had no run. Begin one with {self._name}.")
            if session.status in ("paused", "waiting"):
                end = Event(invocation_id=session.invocation_id, outcome=session.status)
                return result_of(end, session.id, session, {})
            has_ended = session.status not in ("running", "stalled")
            after = session.event_count - 1 if has_ended else session.event_count
            return await _followed(session.id, follower, Receipt(after), progress)

    async def _submit(self, session_id: str, message: Content, progress: Progress) -> RunResult:
        submission = Submission(user_id=self._user_id, session_id=session_id, message=message)
        async with self._api.follow(self._user_id, session_id) as follower:
            ticket = await self._api.dispatcher.submit(submission)
            return await _followed(session_id, follower, ticket, progress)

    def _reply(self, run: RunResult) -> types.CallToolResult:
        """The result as data, and as text for a client that shows its model nothing else."""
        facts = {"session_id": run.session_id}
        if run.status == "stalled":
            raise PlaitError(
                f"This server is stopping. The run is saved: call {self._name}_result with {as_text(facts)} later."
            )
        data = RunReply.of(run).model_dump(exclude_unset=True) | facts
        texts = {
            "paused": f"The run is paused. Ask the user, and send the answers with {self._name}_answer.",
            "waiting": f"The run waits for a time or a signal. Call {self._name}_result later.",
            "cancelled": "The run was cancelled.",
            "failed": f"The run failed: {run.error}",
        }
        rest = {key: value for key, value in data.items() if value and key not in ("text", "usage", "error")}
        blocks = jsonable(texts.get(run.status, run.text)), as_text(rest)
        return types.CallToolResult(
            content=[types.TextContent(text=text) for text in blocks if text],
            structured_content=data,
            is_error=run.status in ("failed", "blocked"),
        )


async def _followed(session_id: str, follower: Follower, ticket: Ticket, progress: Progress) -> RunResult:
    error = None
    # A client that loses its connection needs the id to get the result.
    async with (
        progress.beginning_with(f"Session {session_id}"),
        aclosing(follower.run(await ticket.began())) as events,
    ):
        async for event in events:
            await progress.tell_of(event)
            error = failure(event)
    return replace(follower.result, error=error or follower.result.error)


def _parsed(kind: type[Body], arguments: dict[str, Any]) -> Body:
    try:
        # Models send null for an argument that they mean to leave out.
        return kind.model_validate({name: value for name, value in arguments.items() if value is not None})
    except ValidationError as error:
        faults = [
            f"{'.'.join(map(str, fault['loc'])):.200}: {fault['msg']:.500}"
            for fault in error.errors()[:_MAX_FAULTS_SHOWN]
        ]
        raise InvalidArgument(f"The arguments don't fit the tool. {'; '.join(faults)}") from None
