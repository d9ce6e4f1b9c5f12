"""The tools that an MCP client gets: one runs the agent, and the others await, answer and cancel its runs."""

import re
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal, NamedTuple

from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from pydantic import Field, ValidationError

from plait import __version__
from plait.errors import InvalidArgument, PlaitError, ResumeError, SessionBusy, suggest
from plait.jsonable import as_text, jsonable
from plait.limits import MAX_MESSAGE_PARTS
from plait.runners import Caller, RunResult
from plait.server.backend import Backend
from plait.server.bodies import Body, RunReply
from plait.server.disclosure import FOR_A_PERSON
from plait.server.mcp.calls import Call, StillRunning
from plait.server.mcp.elicitation import Elicitation
from plait.server.mcp.progress import Progress
from plait.server.problems import classify
from plait.types import explain

# In a call's `_meta`, and not among its arguments, where a model would make one up.
_IDEMPOTENCY_KEY = "plait/idempotency_key"
# Models take tools whose names have up to 64 characters, and the longest suffix has 7.
_MAX_NAME_LENGTH = 57


class RunArguments(Body):
    message: Annotated[str, Field(min_length=1, description="What you want from the agent.")]
    session_id: Annotated[
        str, Field(description="From an earlier result, to go on with that conversation. Else leave it out.")
    ] = ""


class SessionArguments(Body):
    session_id: Annotated[str, Field(description="From an earlier result.")]


class AnswerArguments(SessionArguments):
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

    status: Literal["completed", "paused", "failed", "cancelled", "blocked", "waiting", "running"]  # type: ignore[assignment]
    session_id: str


class _Tool(NamedTuple):
    description: str
    arguments: type[Body]
    call: Callable[..., Awaitable[RunResult]]
    is_read_only: bool = False


class AgentTools:
    """The agent's tools for the sessions of `user_id`. `person` is who gives the answers."""

    def __init__(self, api: Backend, user_id: str, person: Caller | None) -> None:
        self._api, self._user_id, self._person = api, user_id, person
        agent = api.runner.agent
        name = self._name = re.sub("[^A-Za-z0-9_-]", "_", agent.name)[:_MAX_NAME_LENGTH]
        self._tools = {
            name: _Tool(
                agent.description or f"Send a message to the agent {agent.name}.", RunArguments, self._run
            ),
            f"{name}_result": _Tool(
                f"Get the result of a session's latest run of {name}, and wait for it if it is running.",
                SessionArguments,
                Call.result,
                is_read_only=True,
            ),
            f"{name}_cancel": _Tool(
                f"Stop a session's running, paused or waiting run of {name}.", SessionArguments, Call.cancel
            ),
        }
        if api.options.agents_may_answer:
            self._tools[f"{name}_answer"] = _Tool(
                f"Answer the interrupts of a paused run of {name}, which then goes on. They are questions for "
                "the user: give the user's answers, and make up none.",
                AnswerArguments,
                Call.answer,
            )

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
    ) -> types.CallToolResult | types.InputRequiredResult:
        if (tool := self._tools.get(params.name)) is None:
            name = params.name[:100]
            raise MCPError(types.INVALID_PARAMS, f"There is no tool {name!r}. {suggest(name, self._tools)}")
        key: Any = (ctx.meta or {}).get(_IDEMPOTENCY_KEY)
        call = Call(self._api, self._user_id, self._person, Progress(ctx.session.report_progress), key)
        elicitation = Elicitation(call, ctx)
        try:
            if params.request_state is None:
                arguments = _parsed(tool.arguments, params.arguments or {})
                ending = await elicitation.ask(await tool.call(call, **dict(arguments)))
            else:
                ending = await elicitation.resume(params.request_state, params.input_responses or {})
            return self._reply(ending) if isinstance(ending, RunResult) else ending
        except StillRunning as running:
            facts = {"status": "running", "session_id": running.session_id}
            return _result(
                f"The run goes on. Don't send the message again: call {self._name}_result to wait for it.",
                RunReply.queued().model_dump(exclude_unset=True) | facts,
            )
        except PlaitError as error:
            # As a result and not as the protocol's error, so that the model reads it and can mend its call.
            return types.CallToolResult(
                content=[types.TextContent(text=classify(error)[1].detail)], is_error=True
            )

    async def _run(self, call: Call, message: str, session_id: str) -> RunResult:
        try:
            return await call.run(message, session_id)
        except (ResumeError, SessionBusy) as error:
            pending = await self._api.app.inbox(self._user_id, session_id).look() if session_id else None
            if not (pending and pending.is_busy):
                raise
            raise InvalidArgument(
                f"Session {session_id!r} has a run that has not ended. {self._name}_result tells what it waits "
                f"for, and {self._name}_cancel stops it."
            ) from error

    def _reply(self, run: RunResult) -> types.CallToolResult:
        facts = {"session_id": run.session_id}
        if run.status == "stalled":
            raise PlaitError(
                f"This server is stopping. The run is saved: call {self._name}_result with {as_text(facts)} later."
            )
        who_answers = (
            f"Ask the user, and send the answers with {self._name}_answer."
            if self._api.options.agents_may_answer
            else f"{FOR_A_PERSON} Tell the user, and call {self._name}_result when they ask you to go on."
        )
        texts = {
            "paused": f"The run is paused. {who_answers}",
            "waiting": f"The run waits for a time or a signal. Call {self._name}_result later.",
            "cancelled": "The run was cancelled.",
            "failed": f"The run failed: {run.error}",
        }
        return _result(
            texts.get(run.status, run.text), RunReply.of(run).model_dump(exclude_unset=True) | facts
        )


def _result(text: str, data: dict[str, Any]) -> types.CallToolResult:
    """The result as data, and as text for a client that shows its model nothing else."""
    rest = {key: value for key, value in data.items() if value and key not in ("text", "usage", "error")}
    return types.CallToolResult(
        content=[types.TextContent(text=block) for block in (jsonable(text), as_text(rest)) if block],
        structured_content=data,
        is_error=data["status"] in ("failed", "blocked"),
    )


def _parsed(kind: type[Body], arguments: dict[str, Any]) -> Body:
    try:
        # Models send null for an argument that they mean to leave out.
        return kind.model_validate({name: value for name, value in arguments.items() if value is not None})
    except ValidationError as error:
        raise InvalidArgument(f"The arguments don't fit the tool. {explain(error)}") from None
