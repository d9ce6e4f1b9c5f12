"""A LangChain tool as a tool of Plait's."""

import logging
import typing
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Unpack

from langchain_core import tools as langchain
from langchain_core.messages import ToolMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig
from langchain_core.tools.base import get_all_basemodel_annotations
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.prebuilt import InjectedState, InjectedStore, ToolRuntime
from langgraph.runtime import Runtime
from langgraph.types import Command
from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from plait.context import InvocationContext
from plait.context.callables import annotations_of
from plait.context.invocation import scope_of
from plait.errors import InvalidArgument, ToolError
from plait.events import Event, new_id
from plait.models.langchain_messages import result_of, to_langchain
from plait.runtime.interrupts import Terms
from plait.sessions.keys import STATE_KEY_MESSAGES
from plait.tools.base import Approval, BaseTool, checked_name, set_approval_terms
from plait.tools.threads import in_thread
from plait.types import explain

logger = logging.getLogger(__name__)


class LangChainTool(BaseTool):
    """A LangChain tool. One in `tools=` is wrapped in this; wrap it yourself to have its calls approved."""

    reads_session = False

    def __init__(
        self,
        tool: langchain.BaseTool,
        *,
        name: str | None = None,
        require_approval: Approval = False,
        read_only: bool = False,
        **terms: Unpack[Terms],
    ) -> None:
        if not isinstance(tool, langchain.BaseTool):
            raise InvalidArgument(f"LangChainTool wraps a LangChain tool, not {type(tool).__name__}.")
        self.tool, self.require_approval, self.read_only = tool, require_approval, read_only
        set_approval_terms(self, terms)
        self.name = checked_name(name or tool.name, "LangChainTool(tool, name=...)")
        self.description = tool.description
        self.parameters = {"type": "object"} | convert_to_openai_tool(tool)["function"].get("parameters", {})
        function = getattr(tool, "func", None) or getattr(tool, "coroutine", None)
        annotations = annotations_of(function) if function else {}
        annotations |= get_all_basemodel_annotations(tool.get_input_schema())
        self._injected = {key: marker for key, hint in annotations.items() if (marker := _marker(hint))}
        if ToolRuntime in self._injected.values():
            hide_context_warning()
        if tool.return_direct:
            logger.warning("Tool %r sets return_direct, but the model still writes the answer.", self.name)
        if hasattr(tool, "coroutine"):
            self._is_async = tool.coroutine is not None
        else:
            self._is_async = type(tool)._arun is not langchain.BaseTool._arun

    async def run(self, args: dict[str, Any], ctx: InvocationContext) -> Any:
        from plait.graph.engine.interrupts import Answers

        scope, answers = scope_of(ctx), Answers()
        wants_store = any(
            isinstance(it, InjectedStore) or it is ToolRuntime for it in self._injected.values()
        )
        store = ctx.memory.as_langgraph_store() if wants_store and scope.run.settings.memory else None
        runtime: Runtime[Any] = Runtime(context=ctx.deps, store=store, stream_writer=partial(_report, ctx))
        ids = {"thread_id": ctx.session_id, "user_id": ctx.user_id}
        config: RunnableConfig = {"configurable": ids | answers.for_tool(runtime)}
        call_id = ctx.function_call_id or new_id()
        # A model must never supply an injected argument, which may say whose data the tool reads.
        args = {key: value for key, value in args.items() if key not in self._injected}
        args |= self._inject(ctx, runtime, config, call_id)
        call: Any = {"type": "tool_call", "id": call_id, "name": self.tool.name, "args": args}
        try:
            with answers.asking(scope):
                if self._is_async:
                    output = await self.tool.ainvoke(call, config)
                else:
                    output = await in_thread(partial(self.tool.invoke, call, config), scope)
        except langchain.ToolException as error:
            raise ToolError(str(error)) from error
        except ValidationError as error:
            # Its own text quotes the rejected values, and an injected one may be a secret of the deps.
            raise ToolError(f"Tool {self.name!r} rejected a value: {explain(error)}") from None
        return self._result(output, ctx, call_id)

    def _inject(
        self, ctx: InvocationContext, runtime: Runtime[Any], config: RunnableConfig, call_id: str
    ) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, marker in self._injected.items():
            if marker is ToolRuntime:
                writer: Callable[[Any], None] = runtime.stream_writer
                values[name] = ToolRuntime(
                    _state(ctx), runtime.context, config, writer, call_id, runtime.store
                )
            elif isinstance(marker, InjectedState):
                if not marker.field:
                    values[name] = _state(ctx)
                elif marker.field in ctx.state:
                    values[name] = _state(ctx)[marker.field]
            elif isinstance(marker, InjectedStore):
                values[name] = runtime.store or ctx.memory.as_langgraph_store()
            elif isinstance(marker, langchain.InjectedToolCallId):
                values[name] = call_id
            elif isinstance(ctx.deps, dict) and name in ctx.deps:
                values[name] = ctx.deps[name]
            elif hasattr(ctx.deps, name):
                values[name] = getattr(ctx.deps, name)
        fields = getattr(self.tool.get_input_schema(), "model_fields", {})
        for name, marker in self._injected.items():
            if name not in values and name in fields and fields[name].is_required():
                source = f"the state has no {marker.field!r}" if isinstance(marker, InjectedState) else None
                raise ToolError(
                    f"Tool {self.name!r} needs the injected argument {name!r}, but "
                    f"{source or 'the deps of the Runner have no key or attribute of that name'}."
                )
        return values

    def _result(self, output: Any, ctx: InvocationContext, call_id: str) -> Any:
        messages = []
        for item in output if isinstance(output, list) else [output]:
            if not isinstance(item, Command):
                messages.append(item)
                continue
            if item.goto or item.graph or not isinstance(item.update, dict):
                raise ToolError(f"Tool {self.name!r} ran, but its Command may only have a dict as `update`.")
            update = dict(item.update)
            messages += convert_to_messages(update.pop(STATE_KEY_MESSAGES, ()))
            scope_of(ctx).state.extend(update.items())
        message = next((it for it in messages if getattr(it, "tool_call_id", None) == call_id), None)
        if not isinstance(message, ToolMessage):
            return None
        if message.artifact is not None:
            _report(ctx, message.artifact, "artifact")
        if message.status == "error":
            raise ToolError(str(message.text))
        return result_of(message)


def hide_context_warning() -> None:
    """Silence the warning in which pydantic quotes a `ToolRuntime`'s context, which is the run's deps.

    LangChain causes it at each call of a tool whose `ToolRuntime` names no context type. Python has no filter
    for one task or thread alone, so this one is the process's.
    """
    message = r"(?s)Pydantic serializer warnings.*Expected `none`.*field_name='context'"
    warnings.filterwarnings("ignore", message, UserWarning)


def _marker(hint: Any) -> Any:
    """How a parameter is injected: `ToolRuntime`, or an `InjectedToolArg`. `None` if the model supplies it."""
    for each in (hint, *typing.get_args(hint)):
        if (typing.get_origin(each) or each) is ToolRuntime:
            return ToolRuntime
        if isinstance(each, type) and issubclass(each, langchain.InjectedToolArg):
            return each()
        if isinstance(each, langchain.InjectedToolArg):
            return each
    return None


def _state(ctx: InvocationContext) -> dict[str, Any]:
    state = scope_of(ctx).state.snapshot()
    return {**state, STATE_KEY_MESSAGES: to_langchain(state.get(STATE_KEY_MESSAGES, ()))}


def _report(ctx: InvocationContext, value: Any, key: str = "progress") -> None:
    """Put what is for the application, and not for the model, in an event. A sync tool calls this from its thread."""
    scope = scope_of(ctx)
    shown = to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="strings", fallback=repr)
    event = Event(
        custom_metadata={key: shown, "tool_call_id": ctx.function_call_id}, partial=key == "progress"
    )
    if event.partial:
        scope.run.writer.loop.call_soon_threadsafe(scope.publish, event)
    else:
        scope.publish(event)
