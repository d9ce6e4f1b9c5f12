"""One run's events as those of AG-UI, where all that is opened must be closed before the run ends."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from ag_ui import core

from plait.events import USER, Event, ExecutionPhase, NodeExecutionMetadata, ToolExecutionMetadata, new_id
from plait.jsonable import as_text, jsonable
from plait.runners import RunResult
from plait.server.ag_ui.interrupts import shown
from plait.server.ag_ui.reasoning import Reasoning
from plait.server.ag_ui.thread import Thread
from plait.server.bodies import RunReply
from plait.server.front_end import FrontEnd
from plait.sessions.head import OpenInterrupt

Events = Iterator[core.BaseEvent]


class _Snapshot(core.MessagesSnapshotEvent):
    """The client's own messages go back to it as they came."""

    messages: list[Any]


class Translator:
    """`given` has the ids of the calls whose results come from the front end itself."""

    def __init__(self, thread: Thread, allowed: FrontEnd, given: Collection[str | None]) -> None:
        self._thread, self._given = thread, given
        # The run's messages as they should end up, and those of them whose text is still streaming.
        self._messages: list[core.Message] = []
        self._open: dict[tuple[str, str | None], core.AssistantMessage] = {}
        self._reasoning = Reasoning(self._messages) if allowed.reasoning else None
        self._last_text = ""
        self._last_texts: dict[str, str] = {}
        # Whether the client's messages need putting right, and the positions of those that it must drop.
        self._is_garbled = False
        self._replaced: set[int] = set()
        self._nodes: set[str] = set()
        self._steps: Counter[str] = Counter()
        # A client runs a call of its tool on sight, so it is shown one only when the run has paused for it.
        self._front_end_tools = {tool["name"] for tool in thread.tools}
        # The calls that the client knows of, and those of this run that have no result yet.
        self._calls = set() if thread.last_message else set(thread.call_ids)
        self._unanswered: dict[str, None] = {}

    def started(self) -> core.BaseEvent:
        thread = self._thread
        version = core.PROTOCOL_VERSION if thread.protocol_version else None
        return core.RunStartedEvent(thread_id=thread.id, run_id=thread.run_id, protocol_version=version)

    def finished(self, outcome: Any, **facts: Any) -> core.BaseEvent:
        thread = self._thread
        return core.RunFinishedEvent(thread_id=thread.id, run_id=thread.run_id, outcome=outcome, **facts)

    def translate(self, event: Event) -> Events:
        text = jsonable(event.get_text())
        if self._reasoning and event.content:
            yield from self._reasoning.translate(event)
        if node := NodeExecutionMetadata.from_event(event):
            yield from self._step(node)
        elif (tool := ToolExecutionMetadata.from_event(event)) and tool.phase != ExecutionPhase.START:
            # A call that was held back, and that has a result after all: the agent's own, or an error.
            if tool.tool_name in self._front_end_tools and tool.tool_id not in self._calls:
                yield from self._call(event.author, None, tool.tool_id, tool.tool_name, tool.input_args)
        elif event.partial:
            yield from self._say(event, text)
        elif event.content and event.author != USER and not self._is_repeat(event, text):
            yield from self._whole(event, text)

    def _is_repeat(self, event: Event, text: str) -> bool:
        """The last event holds the answer, which was usually said already, though in parallel not last."""
        return bool(event.outcome) and text in (self._last_text, self._last_texts.get(event.author))

    def end(self, reply: RunResult, interrupts: list[OpenInterrupt]) -> Events:
        """`interrupts` are the session's open ones, if the run has paused or was blocked."""
        result = RunReply.of(reply)
        if self._reasoning:
            yield from self._reasoning.close()
        for message in self._open.values():
            yield core.TextMessageEndEvent(message_id=message.id)
        for name in +self._steps:
            yield core.StepFinishedEvent(step_name=name)
        if self._is_garbled or self._replaced:
            kept = [
                it for index, it in enumerate(self._thread.resent.messages) if index not in self._replaced
            ]
            yield _Snapshot(messages=[*kept, *self._messages])
        if result.status == "blocked":
            # The protocol has no outcome for a blocked turn.
            yield core.CustomEvent(name="blocked", value=result.text)
        if result.status == "failed":
            yield core.RunErrorEvent(message=result.error or "The run failed.", code="failed")
        elif result.status == "paused" and interrupts:
            yield from self.paused(interrupts)
        elif result.status in ("paused", "waiting"):
            # A paused run has no interrupts left if somebody else has answered them already.
            yield from self.deferred("waiting", result.model_dump(include={"waits", "wake_at"}))
        elif result.status == "cancelled":
            yield self.finished(core.RunFinishedCancelledOutcome())
        elif asked := [each for each in interrupts if not each.for_front_end]:
            yield from self.paused(asked)
        else:
            yield self.finished(core.RunFinishedSuccessOutcome(), result=result.text)

    def paused(self, interrupts: list[OpenInterrupt]) -> Events:
        """End with the interrupts. To AG-UI, a run that waits only for its front end's tools has succeeded."""
        for each in interrupts:
            if (each.tool or each.for_front_end) and each.tool_call_id not in (None, *self._calls):
                name, arguments = each.payload["tool"], as_text(each.payload["args"])
                yield from self._call(each.author, None, each.tool_call_id, name, arguments)
        if asked := [shown(each) for each in interrupts if not each.for_front_end]:
            yield self.finished(core.RunFinishedInterruptOutcome(interrupts=asked))
        else:
            yield self.finished(core.RunFinishedSuccessOutcome(pending_tool_call_ids=[*self._unanswered]))

    def deferred(self, status: str, facts: dict[str, Any]) -> Events:
        """End a run that goes on later by itself. AG-UI has no outcome for that: its interrupts need answers."""
        yield core.CustomEvent(name=status, value=facts)
        yield self.finished(core.RunFinishedSuccessOutcome())

    def _step(self, node: NodeExecutionMetadata) -> Events:
        """Executions of one node that overlap are one step, since a step is known only by its name."""
        name = node.node_id
        if node.phase == ExecutionPhase.START and node.path not in self._nodes:
            self._nodes.add(node.path)
            self._steps[name] += 1
            if self._steps[name] == 1:
                yield core.StepStartedEvent(step_name=name)
        elif node.phase != ExecutionPhase.START and node.path in self._nodes:
            self._nodes.remove(node.path)
            self._steps[name] -= 1
            if not self._steps[name]:
                yield core.StepFinishedEvent(step_name=name)

    def _say(self, event: Event, text: str) -> Events:
        if not text:
            return
        if (message := self._open.get((event.author, event.branch))) is None:
            message = self._open[event.author, event.branch] = self._new_message(event.author)
            yield core.TextMessageStartEvent(message_id=message.id, role="assistant", name=message.name)
        message.content = (message.content or "") + text
        yield core.TextMessageContentEvent(message_id=message.id, delta=text)

    def _new_message(self, author: str) -> core.AssistantMessage:
        self._messages.append(message := core.AssistantMessage(id=new_id(), name=jsonable(author)))
        return message

    def _whole(self, event: Event, text: str) -> Events:
        message = None
        if text:
            streaming = self._open.get((event.author, event.branch))
            said = streaming.content or "" if streaming else ""
            if text.startswith(said):
                yield from self._say(event, text[len(said) :])
            else:
                # Pieces were dropped for a slow reader, or came from parallel runs of one node.
                self._is_garbled = True
            message = self._open.pop((event.author, event.branch))
            message.content = self._last_text = self._last_texts[event.author] = text
            yield core.TextMessageEndEvent(message_id=message.id)
        for call in event.get_function_calls():
            if call.name not in self._front_end_tools:
                message = message or self._new_message(event.author)
                yield from self._call(event.author, message, call.id, call.name, as_text(call.args))
        for response in event.get_function_responses():
            if response.id not in self._given:
                yield self._result(jsonable(response.id or ""), as_text(response.response))

    def _call(
        self, author: str, message: core.AssistantMessage | None, id: str | None, name: str, args: str | None
    ) -> Events:
        message = message or self._new_message(author)
        call_id, function = (
            jsonable(id or new_id()),
            core.FunctionCall(name=jsonable(name), arguments=args or "{}"),
        )
        message.tool_calls = [*(message.tool_calls or ()), core.ToolCall(id=call_id, function=function)]
        self._calls.add(call_id)
        self._unanswered[call_id] = None
        yield core.ToolCallStartEvent(
            tool_call_id=call_id, tool_call_name=function.name, parent_message_id=message.id
        )
        yield core.ToolCallArgsEvent(tool_call_id=call_id, delta=function.arguments)
        yield core.ToolCallEndEvent(tool_call_id=call_id)

    def _result(self, call_id: str, content: str) -> core.BaseEvent:
        if call_id not in self._unanswered and call_id in self._thread.result_positions:
            # CopilotKit puts an approval in its thread as the call's result. The real one takes its place.
            self._replaced.add(self._thread.result_positions[call_id])
        self._unanswered.pop(call_id, None)
        self._messages.append(result := core.ToolMessage(id=new_id(), tool_call_id=call_id, content=content))
        return core.ToolCallResultEvent(
            message_id=result.id, tool_call_id=call_id, content=content, role="tool"
        )
