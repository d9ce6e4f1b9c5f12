"""The tools and the context that a front end offers to the agents of a turn."""

import json
from typing import Any, NamedTuple

from plait.context.invocation import InvocationContext, scope_of
from plait.errors import ToolError
from plait.runtime.context import Scope
from plait.runtime.front_end import OFFER, PATH
from plait.runtime.interrupts import answer_key, pause
from plait.runtime.step import call_step
from plait.tools import BaseTool
from plait.types import Content, FunctionResponse, Part

_KEY = "front end"
_HANDED_OVER = "The front end was given this call. The user wrote again before its result was used."


class FrontEndTool(BaseTool):
    """A tool that the front end runs. A call pauses the run with an interrupt, whose answer is the result."""

    reads_session = False

    def __init__(self, name: str, description: str, parameters: dict[str, Any]) -> None:
        self.name, self.description, self.parameters = name, description, parameters

    def check(self, args: dict[str, Any]) -> None:
        """The front end checks the arguments: a pattern in its schema could keep the server busy for hours."""

    def _coerce_arguments(self, args: dict[str, Any]) -> dict[str, Any]:
        return args

    async def run(self, args: dict[str, Any], ctx: InvocationContext) -> Any:
        scope = scope_of(ctx)
        interrupt_id, call = scope.run.unique(f"{scope.path} {_KEY}"), scope.tool_call
        assert call is not None
        if (result := scope.load(answer_key(interrupt_id))) is None:
            # A tool that only shows something is often followed by the user's next message, and no result.
            note = FunctionResponse(id=call.id, name=call.name, response={"note": _HANDED_OVER})
            scope.keep_if_unfinished(
                Content(role="model", parts=[Part(function_call=call)]),
                Content(role="user", parts=[Part(function_response=note)]),
            )
            payload = {"title": f"The front end runs {self.name}.", "tool": self.name, "args": args}
            raise pause(scope, interrupt_id, payload, for_front_end=True)
        if "error" in result:
            raise ToolError(str(result["error"]))
        return result


class Offer(NamedTuple):
    tools: list[BaseTool]
    context: str


async def front_end_offer(scope: Scope) -> Offer:
    """What the agent at `scope` is offered. It is a step, so that a replay has it too."""
    run = scope.run

    async def read() -> str:
        # As one text, which is stored once for the session however often it is offered.
        return json.dumps(offer)

    if run.log.is_replay:
        offer, is_offered = None, run.log.has(f"{scope.path}/{_KEY}")
    else:
        # An agent that runs as a tool sees only its arguments.
        offer = None if scope.actor.call else run.writer.codec.decode(run.journal.at(PATH).get(OFFER))
        is_offered = bool(offer and (offer["agents"] is None or scope.actor.author in offer["agents"]))
    if not is_offered:
        return Offer([], "")
    offered = json.loads(await call_step(scope, _KEY, read))
    return Offer([FrontEndTool(**tool) for tool in offered["tools"]], offered["context"])
