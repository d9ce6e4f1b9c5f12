"""The one loop of model calls and tool rounds, for LLM nodes and LLM agents alike."""

import itertools
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from pydantic import ValidationError

from plait.agents import history, prompts
from plait.agents.base import BaseAgent
from plait.agents.front_end import front_end_offer
from plait.agents.hooks import checked_middleware
from plait.agents.json_replies import find_answer
from plait.agents.learning.settings import Learning
from plait.agents.model_call import ModelReply, call_model
from plait.agents.tool_call import run_round
from plait.agents.toolbox import Toolbox, Tools, as_tools, by_name, declaration
from plait.agents.window.fitter import Fitter
from plait.agents.window.settings import Window, check_window
from plait.errors import Blocked, InvalidArgument, LimitExceeded, OutputError, check_count, suggest
from plait.jsonable import as_text
from plait.middleware import Middleware
from plait.models import LlmRequest, Model, ToolDeclaration
from plait.runtime.context import Scope
from plait.runtime.failures import mark_private
from plait.runtime.steering import new_steering
from plait.schemas import Mismatch, Schema
from plait.sessions.allowlist import Allowlist
from plait.sessions.journal import UNFINISHED
from plait.sessions.keys import STATE_KEY_MESSAGES, STATE_KEY_USER_INPUT
from plait.tools import AgentTool, BaseTool, BaseToolset
from plait.tools import memory as memory_tools
from plait.types import Content, FunctionCall, GenerateContentConfig, Part, as_content, explain

DEFAULT_TOOL_ITERATIONS = 10
_CHOICES = ("auto", "none", "required")

# Sends the loop's request to the model, as the step that has this key.
_Send = Callable[[LlmRequest, str], Awaitable[ModelReply]]


@dataclass(slots=True)
class LoopResult:
    """What a loop ended with: an answer, or else the call of the tool that ends it."""

    # What joins the history.
    messages: list[Content] = field(default_factory=list)
    answer: ModelReply | None = None
    structured: Any = None
    last_tool_response: str | None = None
    ended_by: FunctionCall | None = None
    # The journal entries of the last round, if `ended_by` was its only call.
    last_round: list[tuple[str, str]] = field(default_factory=list)


class ToolLoop:
    """`other_tools` names the tools that `run` will be given, for `tool_choice` to be checked against."""

    def __init__(
        self,
        *,
        model: Model | None,
        instruction: prompts.Instruction,
        tools: Tools,
        tool_parallel: bool,
        max_tool_iterations: int,
        config: GenerateContentConfig | None,
        output_schema: Any,
        history_limit: int | None,
        memory: bool | Learning,
        tool_choice: str,
        output_key: str | None,
        middleware: Sequence[Middleware] | None,
        window: Window | None,
        other_tools: Sequence[str] = (),
    ) -> None:
        if not isinstance(model, Model):
            raise InvalidArgument(
                f"model must be a plait.models.Model, such as OpenAIModel(...), not {model!r:.60}."
            )
        if not (isinstance(instruction, str) or callable(instruction)):
            raise InvalidArgument("instruction must be text, or a function from the state to text.")
        check_count("max_tool_iterations", max_tool_iterations)
        check_count("history_limit", history_limit, least=0, optional=True)
        self.model, self.instruction, self.memory = model, instruction, memory
        self.tool_parallel, self.max_tool_iterations = tool_parallel, max_tool_iterations
        self.history_limit, self.tool_choice = history_limit, tool_choice
        try:
            self.config = GenerateContentConfig.model_validate(config or {})
        except ValidationError as error:
            raise InvalidArgument(f"the generation settings are wrong: {explain(error)}") from None
        schema = self.config.response_schema if output_schema is None else output_schema
        self.schema = None if schema is None else Schema(schema).checked()
        if not (output_key is None or (isinstance(output_key, str) and output_key)):
            raise InvalidArgument(f"output_key must be the name of a state key, not {output_key!r:.60}.")
        self.output_key, self.output_type = output_key, schema if output_key else None
        # So that the state of an agent with no graph around it can hold its output.
        Allowlist([self.output_type])
        self.middleware = checked_middleware(middleware, of_runner=False)
        given = as_tools(tools)
        self.toolsets = [item for item in given if isinstance(item, BaseToolset)]
        own = [item for item in given if isinstance(item, BaseTool)]
        for_memory = memory_tools.memory_tools([tool.name for tool in own]) if memory else []
        self.tools = by_name([*own, *for_memory])
        self._replaceable = [tool.name for tool in for_memory if tool.name == memory_tools.REPLACEABLE]
        if not (self.toolsets and isinstance(tool_choice, str)):
            _check_choice(tool_choice, [*self.tools, *other_tools])
        self.window = window
        if window is not None:
            known = instruction if isinstance(instruction, str) else ""
            check_window(window, self._request(known, [declaration(tool) for tool in self.tools.values()]))

    @property
    def models(self) -> list[Model]:
        """Every model that the loop may call."""
        learner = self.memory.model if isinstance(self.memory, Learning) else None
        return [model for model in (self.model, self.window and self.window.summarizer, learner) if model]

    async def run(self, scope: Scope, ending: BaseTool | None = None) -> LoopResult:
        """Talk with the model until it answers, or until it calls the tool `ending`."""
        toolbox = Toolbox([*self.tools.values(), *filter(None, [ending])], self.toolsets, self._replaceable)
        await toolbox.list_toolsets(scope)
        _check_choice(self.tool_choice, [tool.name for tool in toolbox.declarations])
        try:
            own = scope.with_actor(private=toolbox.has_private, middleware=self.middleware)
            return await self._talk(own, toolbox, ending)
        except Exception as error:
            if toolbox.has_private and not isinstance(error, LimitExceeded | Blocked):
                mark_private(error, scope.actor.agent_id)
            raise

    def output_of(self, text: str) -> Any:
        """An answer as an instance of the output schema, or its text if there is no schema. Raises `Mismatch`."""
        return self.schema.instance(find_answer(text, self.schema, False)) if self.schema else text

    async def _talk(self, scope: Scope, toolbox: Toolbox, ending: BaseTool | None) -> LoopResult:
        request, send = await self._begin(scope, toolbox)
        result, steered = LoopResult(), 0
        for number in itertools.count():
            if steering := await new_steering(scope, f"model {number}", steered):
                request, steered = (
                    replace(request, contents=[*request.contents, *steering]),
                    steered + len(steering),
                )
            reply = await send(request, f"model {number}")
            asked = reply.content.get_function_calls()
            if not asked:
                return await self._conclude(result, reply, request, scope, send)
            if number == self.max_tool_iterations:
                raise LimitExceeded(
                    f"The model still asked for tools ({', '.join(call.name for call in asked)}) "
                    f"after max_tool_iterations={number} rounds."
                )
            # Some servers ignore "none", and a tool must not run for that.
            allowed = Toolbox(()) if self.tool_choice == "none" else toolbox
            calls = await run_round(asked, allowed, scope, number, self.tool_parallel)
            results = Content(role="user", parts=[call.part for call in calls])
            request = replace(request, contents=[*request.contents, reply.content, results])
            if self.tool_choice != "none":
                # A choice that forced every reply to be a call would never let the model answer.
                request = replace(request, tool_choice="auto")
            result.messages += _round_for_history(allowed, scope, (reply.content, results))
            for call in calls:
                if call.is_private or allowed.is_built_in(call.request.name):
                    continue
                if ending is None or call.request.name != ending.name:
                    result.last_tool_response = as_text(call.response)
                elif not call.failed:
                    result.ended_by = result.ended_by or call.request
            if result.ended_by:
                if len(calls) == 1:
                    result.last_round = [(scope.path, f"model {number}"), (calls[0].path, calls[0].key)]
                break
        return result

    async def _begin(self, scope: Scope, toolbox: Toolbox) -> tuple[LlmRequest, _Send]:
        """The first request and how to send it. With a window, the history is added only as a request is sent."""
        state, offer = scope.state.current(), await front_end_offer(scope)
        if self.tool_choice != "none":
            toolbox.offer(offer.tools)
        request = self._request(await prompts.render(self.instruction, scope), toolbox.declarations)
        given = state.get(STATE_KEY_USER_INPUT)
        user_input = given if isinstance(given, str | None) else as_text(given)
        messages: Sequence[Content] = state.get(STATE_KEY_MESSAGES) or ()
        query = user_input or request.instruction
        if self.memory and self.tool_choice != "none":
            request = replace(
                request, instruction=f"{request.instruction}\n\n{memory_tools.GUIDANCE}".lstrip()
            )
        recalled = await memory_tools.recalled_text(scope, query) if self.memory else ""
        # Beside the input and not in the instruction: it is the user's text, and it changes from turn to turn.
        recalled = "\n\n".join(filter(None, [offer.context, recalled]))
        if self.window:
            fitter = Fitter(self.window, scope, toolbox, request, partial(_round_for_history, toolbox, scope))
            await fitter.begin(messages, user_input, self.history_limit, recalled)
            return request, partial(fitter.call, self.model)
        contents = history.view(messages, scope.actor.speaker, user_input, self.history_limit, recalled)
        return replace(request, contents=contents), lambda asked, key: call_model(
            self.model, asked, scope, key
        )

    def _request(self, instruction: str, tools: Sequence[ToolDeclaration]) -> LlmRequest:
        """A request that has all but its messages."""
        if self.schema:
            instruction = f"{instruction}\n\n{prompts.ask_for(self.schema)}".lstrip()
        return LlmRequest(
            contents=(),
            instruction=instruction,
            tools=tools,
            tool_choice=self.tool_choice,
            output_schema=self.schema.json if self.schema else None,
            config=self.config,
        )

    async def _conclude(
        self, result: LoopResult, reply: ModelReply, request: LlmRequest, scope: Scope, send: _Send
    ) -> LoopResult:
        if self.schema:
            try:
                result.structured = _parse(reply, self.schema)
            except Mismatch as problem:
                contents = [*request.contents, reply.content, as_content(prompts.ask_to_repair(problem))]
                again = replace(request, contents=contents, tools=(), tool_choice="auto")
                reply = await send(again, "repair")
                try:
                    result.structured = _parse(reply, self.schema)
                except Mismatch as still:
                    cut = " The token limit cut it short: raise max_output_tokens." if reply.truncated else ""
                    raise OutputError(
                        f"The model's output failed its schema, also after one request to repair it: {still}.{cut}"
                    ) from None
        result.answer = reply
        if self.output_key:
            scope.state.extend([(self.output_key, self.output_of(reply.content.get_text()))])
        if reply.content.get_text().strip():
            parts = _without_thoughts(reply.content.parts)
            result.messages.append(Content(role="model", parts=parts, author=scope.actor.speaker))
        return result


async def learn_after_reply(
    heard: Iterable[tuple[ToolLoop, Scope]], answered: Scope, text: str | None
) -> None:
    """Let each loop that has `Learning` learn from this turn. `text` is the reply, given at `answered`."""
    learners = [(loop.memory, loop, scope) for loop, scope in heard if isinstance(loop.memory, Learning)]
    if not learners:
        return
    # It loads memory, which most agents never need.
    from plait.agents.learning.step import learn

    # The user has read the reply, so it joins the history even if the run is cancelled while it learns.
    reply = answered.child("reply")
    if text:
        reply.keep_if_unfinished(as_content(text, "model"))
    for learning, loop, scope in learners:
        await learn(learning, loop.model, scope, loop.middleware)
    answered.run.journal.remove(reply.path, UNFINISHED)


def models_within(agent: BaseAgent) -> list[Model]:
    """The models that an agent is known to use, and those of the agents among its tools."""
    agents, models = [agent], []
    for each in agents:
        for _, loop in each._loops():
            models += loop.models
            called = (tool.agent for tool in loop.tools.values() if isinstance(tool, AgentTool))
            agents += [it for it in called if isinstance(it, BaseAgent) and it not in agents]
    return models


def _parse(reply: ModelReply, schema: Schema) -> Any:
    return prompts.parse(reply.content.get_text(), schema, truncated=reply.truncated)


def _check_choice(choice: object, tools: Sequence[str]) -> None:
    if choice not in (*_CHOICES, *tools):
        raise InvalidArgument(
            f"tool_choice {choice!r:.60} is not a mode or one of the tools. {suggest(choice, [*_CHOICES, *tools])}"
        )
    if choice == "required" and not tools:
        raise InvalidArgument("tool_choice is 'required', but there is no tool to call.")


def _round_for_history(toolbox: Toolbox, scope: Scope, messages: Sequence[Content]) -> list[Content]:
    """A round's shared calls and their results. A remark beside them stays out if it may be about private memory."""
    reply, results, actor = messages[0], messages[-1], scope.actor
    ids = {call.id for call in reply.get_function_calls() if not toolbox.is_private(call.name)}
    if not ids:
        return []
    parts = [
        part
        for part in reply.parts
        if (part.function_call.id in ids if part.function_call else not actor.private)
    ]
    answers = [part for part in results.parts if part.function_response and part.function_response.id in ids]
    return [
        Content(role="model", parts=_without_thoughts(parts), author=actor.speaker),
        Content(role="user", parts=answers, author=actor.speaker),
    ]


def _without_thoughts(parts: Iterable[Part]) -> list[Part]:
    """Thoughts stay in the events. They may quote private memory, and matter only within their round."""
    return [
        part.model_copy(update={"thought_signature": None}) if part.thought_signature else part
        for part in parts
        if not part.thought
    ]
