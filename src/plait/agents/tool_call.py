"""A tool call as a step: checked, approved, run once, and reported. And the calls of one reply, as a round."""

import asyncio
import time
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from langgraph.types import Overwrite

from plait import telemetry
from plait.agents.hooks import Hooks
from plait.agents.toolbox import RecordedTool, Toolbox
from plait.context.invocation import InvocationContext
from plait.context.session import load_events_ahead
from plait.errors import Blocked, GraphError, InvalidArgument, StateError, ToolError, describe
from plait.events import Event, ExecutionPhase, ToolExecutionMetadata, execution_event
from plait.jsonable import as_text
from plait.runtime.context import Paused, Scope, Unwind
from plait.runtime.failures import cause_of, is_failure, private_to
from plait.runtime.interrupts import ask, checked_terms, log_path, was_asked, with_refusal
from plait.runtime.state import Write
from plait.runtime.step import Step
from plait.schemas import Schema
from plait.sessions.snapshot import detached
from plait.tools import BaseTool
from plait.tools.base import approval_terms, checked_arguments, needs_approval
from plait.tools.results import to_response
from plait.types import Content, FunctionCall, FunctionResponse, Part

T = TypeVar("T")

_APPROVAL = "approval"
NO_RESULT = "This call was interrupted before it gave a result. It may or may not have taken effect."
WITHHELD = "The tool ran, but a middleware kept its result back."
_OPTIONS = ["approved", "rejected"]


class _Edited(Unwind):
    """A person changed the arguments, so the middleware must see them."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments


class _Approved(Unwind):
    """Unwinds the middleware when a call was only to be approved, and is not to run yet."""


class ToolStep(Step[T]):
    """What a model's tool call and an MCP node have in common: middleware, approval, events and a span.

    `place` is where the call happens. `args` are the arguments that it runs with, once that is settled.
    """

    kind = "tool"
    has_effects = True

    def __init__(self, scope: Scope, place: Scope, request: FunctionCall) -> None:
        super().__init__(scope, "result")
        self.place, self.request, self.args = place, request, request.args
        self.was_edited = self._was_rejected = False
        self._hooks: Hooks | None = None
        self._started: float | None = None
        # How many approvals were answered with other arguments or were for others, and what the last one allows.
        self._approvals = 0
        self._approved: tuple[str, dict[str, Any]] | None = None

    @property
    def path(self) -> str:
        return self.place.path

    @property
    def was_withheld(self) -> bool:
        """Whether the tool ran, and a middleware then kept its result back."""
        return bool(self._hooks and self._hooks.has_called)

    @abstractmethod
    async def find_tool(self, name: str) -> BaseTool:
        """The tool to run. Raises `ToolError` if there is none."""

    @abstractmethod
    def to_result(self, returned: Any) -> T:
        """The step's result for what the tool, or a middleware, returned."""

    @abstractmethod
    def shown(self, result: T) -> Any:
        """What events and spans say that the tool returned."""

    def input(self, *args: Any) -> Any:
        return {"name": args[0].name, "args": self.args}

    def checked(self, tool: BaseTool, args: dict[str, Any]) -> dict[str, Any]:
        """The arguments as the tool takes them. Raises `ToolError` if they don't fit."""
        return checked_arguments(tool, args)

    async def perform(self) -> T:
        about = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": self.request.name,
            "gen_ai.tool.call.id": self.request.id,
            "gen_ai.tool.type": "function",
        }
        with ExitStack() as stack:

            def open_span() -> telemetry.Span:
                return stack.enter_context(telemetry.span(f"execute_tool {self.request.name}", about))

            # Not before the call is approved, unless a hook may make the call from a task of its own.
            span = open_span() if Hooks.exist(self.place) else telemetry.Span()

            async def run_tool(request: FunctionCall) -> Any:
                nonlocal span
                tool = await self.find_tool(request.name)
                self.is_stand_in = isinstance(tool, RecordedTool)
                if self.is_stand_in:
                    tool.require_approval = self.place.run.log.has(log_path(self.place, _APPROVAL))
                self.runs_in_replay, self.is_read_only = tool._runs_in_replay, tool.read_only
                self.is_repeatable = tool._is_repeatable
                self.args = await self._approved_arguments(tool, request)
                self.report(ExecutionPhase.START)
                span = span if span.is_on else open_span()
                span.set({"gen_ai.tool.description": tool.description or None})
                span.set_content("gen_ai.tool.call.arguments", lambda: self.args)
                if tool.reads_session:
                    await load_events_ahead(self.place.run)
                with self.place.active():
                    return await self.call(tool)

            result = self.to_result(await self._through_middleware(run_tool))
            span.set_content("gen_ai.tool.call.result", lambda: self.shown(result))
        return result

    async def ask_ahead(self) -> None:
        """Raise this call's interrupt now if it needs approval, without running it."""

        async def approve(request: FunctionCall) -> None:
            await self._approved_arguments(await self.find_tool(request.name), request)
            raise _Approved

        with suppress(Paused, ToolError, _Approved):
            tool = await self.find_tool(self.request.name)
            if tool.require_approval or tool.approvers:
                await self._through_middleware(approve)

    async def _through_middleware(self, call: Callable[[FunctionCall], Awaitable[Any]]) -> Any:
        request = self.request
        if Hooks.exist(self.place):
            self._hooks = Hooks(self.place, self.path, ToolError)
        while True:
            try:
                if self._hooks is None:
                    return await call(request)
                returned = await self._hooks.around("on_tool", detached(request), call)
            except _Edited as edit:
                request = request.model_copy(update={"args": edit.arguments})
            else:
                self.place.state.extend(self._hooks.scope.state.writes())
                return returned

    async def _approved_arguments(self, tool: BaseTool, request: FunctionCall) -> dict[str, Any]:
        """The arguments to run with. Raises `ToolError` with the reason why the tool won't run, or `Paused`."""
        if request.unparsed_args is not None:
            raise ToolError(f"The arguments for tool {tool.name!r} are cut off, or are not a JSON object.")
        args, place = self.checked(tool, request.args), self.place
        # A person's decision holds even if a deploy has since stopped asking for one.
        if not (was_asked(place, _APPROVAL) or await needs_approval(tool, args)):
            return args
        while self._approved != (tool.name, args):
            key = f"{_APPROVAL} {self._approvals or ''}".strip()
            self._approvals += 1
            # A middleware may give other arguments when it runs again, and the answer is only to those shown.
            if (shown := place.load(f"{key} of")) is None:
                place.save(f"{key} of", shown := (tool.name, args), "The arguments")
            payload = {"title": f"Run {shown[0]}?", "tool": shown[0], "args": shown[1], "options": _OPTIONS}
            edited = self._ask_for_approval(tool, key, payload)
            self._approved = shown
            if edited != shown[1]:
                self._approved, self.was_edited = (shown[0], edited), True
                raise _Edited(edited)
        return args

    def _ask_for_approval(self, tool: BaseTool, key: str, payload: dict[str, Any]) -> dict[str, Any]:
        """The arguments that a person has approved. They are asked again while the tool refuses their edit."""
        schema = _answer_schema(tool)
        terms = checked_terms(approval_terms(tool), Schema(schema))
        asked_as, refusals = key, 0
        while True:
            answer = ask(self.place, asked_as, payload, response_schema=schema, tool=tool.name, **terms)
            if answer["status"] != "approved":
                self._was_rejected = True
                raise ToolError(
                    f"A person rejected this call, so it did not run. {answer.get('note', '')}".strip()
                )
            try:
                return self.checked(tool, answer.get("args", payload["args"]))
            except ToolError as error:
                # Only a person's edit can be mended: a deadline would give the same default for ever.
                if "args" not in answer or answer == terms.get("default"):
                    raise
                refusals += 1
                asked_as, payload = f"{key} again {refusals}", with_refusal(payload, answer, error)

    def report(self, phase: ExecutionPhase, **facts: Any) -> None:
        starts = phase is ExecutionPhase.START
        if starts:
            self._started = time.perf_counter()
        elif self._started is None:
            # A call that is refused has a start too.
            self.report(ExecutionPhase.START)
            if self._was_rejected and phase is ExecutionPhase.ERROR:
                facts["rejected"] = True
        metadata = ToolExecutionMetadata(
            phase=phase,
            node_id=self.place.attempt.node_id,
            path=self.path,
            duration=None if starts else time.perf_counter() - (self._started or 0),
            tool_name=self.request.name,
            tool_id=self.request.id or "",
            input_args=as_text(self.args),
            **facts,
        )
        self.place.emit(execution_event(metadata), "started" if starts else None)


# What the model is told, whether that is an error, the writes to the state, and the files if there are any.
_Result = tuple[Any, ...]


class ToolCall(ToolStep[_Result]):
    """A call that a model asked for. Whatever goes wrong with it is a result for the model to read."""

    def __init__(self, request: FunctionCall, toolbox: Toolbox, parent: Scope, segment: str) -> None:
        place = parent.child(segment)
        place.tool_call = request
        super().__init__(place, place, request)
        self._toolbox = toolbox
        self.is_private = toolbox.is_private(request.name)
        self.response: dict[str, Any] = {"error": NO_RESULT}
        self.failed = False
        self.writes: list[Write] = []
        self._files: list[Part] = []

    @property
    def part(self) -> Part:
        """The result, as a part of the next request."""
        answer = FunctionResponse(
            id=self.request.id, name=self.request.name, response=self.response, parts=self._files or None
        )
        return Part(function_response=answer)

    async def finish(self) -> None:
        if not self.is_done:
            # Outside the step: a server that is down after a pause fails the node, and uses up no approval.
            await self._toolbox.connect(self.request.name)
        self._take(await self.run())

    async def find_tool(self, name: str) -> BaseTool:
        return await self._toolbox.find(name)

    def report(self, phase: ExecutionPhase, **facts: Any) -> None:
        super().report(phase, **facts)
        if not self.is_private:
            asked = Content(role="model", parts=[Part(function_call=self.request)])
            self.scope.keep_if_unfinished(asked, Content(role="user", parts=[self.part]))

    async def act(self, *args: Any) -> Any:
        tool: BaseTool = args[0]
        try:
            return await tool.run(self.args, InvocationContext(self.scope))
        except Exception as error:
            # A tool that failed may have had its effect. One that the end of the run stopped goes on at a resume.
            stopped = self.scope.run.halted_within(self.path) or isinstance(cause_of(error), Blocked)
            if self._hooks and is_failure(error) and not stopped:
                self._hooks.has_called = True
            raise

    def to_result(self, returned: Any) -> _Result:
        response, files = to_response(returned)
        result = (self._noting_edits(response), False, self.scope.state.writes())
        return (*result, files) if files else result

    def shown(self, result: _Result) -> Any:
        return result[0]

    def on_error(self, error: Exception) -> _Result:
        owner, text = private_to(error), describe(error)
        if owner not in (None, self.scope.actor.agent_id):
            text = f"Agent {owner!r} failed. The reason is withheld, as it may quote that agent's memory."
        return self._noting_edits({"error": text}), True, []

    def on_unstorable(self, error: StateError) -> _Result:
        return self.on_error(ToolError(f"The tool ran, but its result is unusable: {error}"))

    def on_halt(self) -> _Result | None:
        return self.on_error(ToolError(WITHHELD)) if self.was_withheld else None

    def on_stored(self, result: _Result) -> None:
        self._take(result)
        if self.failed:
            self.report(ExecutionPhase.ERROR, error=self.response["error"])
        else:
            self.report(ExecutionPhase.COMPLETE, output_result=as_text(self.response))
        self.scope.emit(Event(content=Content(role="user", parts=[self.part])))

    def _take(self, result: _Result) -> None:
        self.response, self.failed, self.writes = result[:3]
        self._files = result[3] if len(result) > 3 else []

    def _noting_edits(self, response: dict[str, Any]) -> dict[str, Any]:
        return {**response, "arguments_as_edited_by_a_person": self.args} if self.was_edited else response


async def run_round(
    requests: Sequence[FunctionCall], toolbox: Toolbox, scope: Scope, number: int, parallel: bool
) -> list[ToolCall]:
    """Run the calls of one reply, or raise `Paused` with every interrupt that they have so far."""

    def call_at(index: int) -> ToolCall:
        return ToolCall(requests[index], toolbox, scope, f"#{number}.{index}")

    calls: list[ToolCall] = []
    if parallel:
        calls = [call_at(index) for index in range(len(requests))]
        outcomes = await asyncio.gather(*(call.finish() for call in calls), return_exceptions=True)
        if errors := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
            raise next((error for error in errors if not isinstance(error, Paused)), errors[0])
        _check_parallel_writes(calls, scope)
        scope.state.extend(write for call in calls for write in call.writes)
        return calls
    for index in range(len(requests)):
        # Made only now, so that it sees what the calls before it wrote.
        calls.append(call := call_at(index))
        try:
            await call.finish()
        except Paused:
            # The later calls keep their order, but a person can decide on them all at once.
            for later in map(call_at, range(index + 1, len(requests))):
                await later.ask_ahead()
            raise
        scope.state.extend(call.writes)
    return calls


def _check_parallel_writes(calls: Sequence[ToolCall], scope: Scope) -> None:
    first: dict[str, tuple[ToolCall, Any]] = {}
    for call in calls:
        for key, value in dict(call.writes).items():
            other, written = first.setdefault(key, (call, value))
            merges = key in scope.state.schema.reducers and Overwrite not in (type(written), type(value))
            if other is not call and not merges and written != value:
                raise GraphError(
                    f"Tools {other.request.name!r} and {call.request.name!r} both wrote state key {key!r} at "
                    "once. Give it a reducer and only add to it, or set tool_parallel=False."
                )


def _answer_schema(tool: BaseTool) -> dict[str, Any]:
    def around(args: dict[str, Any]) -> dict[str, Any]:
        return {
            "type": "object",
            "properties": {"status": {"enum": _OPTIONS}, "args": args, "note": {"type": "string"}},
            "required": ["status"],
            "additionalProperties": False,
        }

    try:
        # With an `$id`, the references within the tool's schema resolve against it, not against this one.
        return Schema(around({**tool.parameters, "$id": "urn:plait:args"})).checked().json
    except InvalidArgument:
        # A server's schema in another dialect. Edited arguments are then checked just before the call.
        return around({"type": "object"})
