"""One run's events as those of AG-UI, where all that is opened must be closed before the run ends."""

import json
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from ag_ui import core

from plait.events import USER, Event, ExecutionPhase, Interrupt, NodeExecutionMetadata, new_id
from plait.jsonable import as_text, jsonable
from plait.runners import RunResult
from plait.server.bodies import RunReply

Events = Iterator[core.BaseEvent]


class Translator:
    def __init__(self, request: core.RunAgentInput) -> None:
        self._request = request
        # The run's messages as they should end up, and those of them whose text is still streaming.
        self._messages: list[core.AssistantMessage | core.ToolMessage] = []
        self._open: dict[tuple[str, str | None], core.AssistantMessage] = {}
        self._last_text = ""
        self._last_texts: dict[str, str] = {}
        self._is_garbled = False
        self._nodes: set[str] = set()
        self._steps: Counter[str] = Counter()

    def started(self) -> core.BaseEvent:
        return core.RunStartedEvent(thread_id=self._request.thread_id, run_id=self._request.run_id)

    def finished(self, outcome: Any, **facts: Any) -> core.BaseEvent:
        request = self._request
        return core.RunFinishedEvent(
            thread_id=request.thread_id, run_id=request.run_id, outcome=outcome, **facts
        )

    def translate(self, event: Event) -> Events:
        text = jsonable(event.get_text())
        if node := NodeExecutionMetadata.from_event(event):
            yield from self._step(node)
        elif event.partial:
            yield from self._say(event, text)
        elif event.content and event.author != USER and not self._is_repeat(event, text):
            yield from self._whole(event, text)

    def _is_repeat(self, event: Event, text: str) -> bool:
        """The last event holds the answer, which was usually said already, though in parallel not last."""
        return bool(event.outcome) and text in (self._last_text, self._last_texts.get(event.author))

    def end(self, reply: RunResult) -> Events:
        result = RunReply.of(reply)
        for message in self._open.values():
            yield core.TextMessageEndEvent(message_id=message.id)
        for name in +self._steps:
            yield core.StepFinishedEvent(step_name=name)
        if self._is_garbled:
            yield core.MessagesSnapshotEvent(messages=[*self._request.messages, *self._messages])
        if result.status == "failed":
            yield core.RunErrorEvent(message=result.error or "The run failed.", code="failed")
        elif result.status == "paused":
            yield self.finished(core.RunFinishedInterruptOutcome(interrupts=[*map(_asked, reply.interrupts)]))
        elif result.status == "waiting":
            yield from self.deferred("waiting", result.model_dump(include={"waits", "wake_at"}))
        elif result.status == "cancelled":
            yield self.finished(core.RunFinishedCancelledOutcome())
        else:
            # The protocol has no outcome for a blocked turn.
            if result.status == "blocked":
                yield core.CustomEvent(name="blocked", value=result.text)
            yield self.finished(core.RunFinishedSuccessOutcome(), result=result.text)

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
            message = self._open[event.author, event.branch] = self._new_message(event)
            yield core.TextMessageStartEvent(message_id=message.id, role="assistant", name=message.name)
        message.content = (message.content or "") + text
        yield core.TextMessageContentEvent(message_id=message.id, delta=text)

    def _new_message(self, event: Event) -> core.AssistantMessage:
        self._messages.append(message := core.AssistantMessage(id=new_id(), name=jsonable(event.author)))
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
            message = message or self._new_message(event)
            id, name, arguments = jsonable(call.id or new_id()), jsonable(call.name), as_text(call.args)
            function = core.FunctionCall(name=name, arguments=arguments)
            message.tool_calls = [*(message.tool_calls or ()), core.ToolCall(id=id, function=function)]
            yield core.ToolCallStartEvent(tool_call_id=id, tool_call_name=name, parent_message_id=message.id)
            yield core.ToolCallArgsEvent(tool_call_id=id, delta=arguments)
            yield core.ToolCallEndEvent(tool_call_id=id)
        for response in event.get_function_responses():
            id, content = jsonable(response.id or ""), as_text(response.response)
            self._messages.append(result := core.ToolMessage(id=new_id(), tool_call_id=id, content=content))
            yield core.ToolCallResultEvent(
                message_id=result.id, tool_call_id=id, content=content, role="tool"
            )


def _asked(question: Interrupt) -> core.Interrupt:
    payload = jsonable(question.payload)
    texts = (payload.get(key) for key in ("message", "question", "title", "value"))
    expires = question.expires_at
    return core.Interrupt(
        id=question.id,
        reason="input_required",
        message=next(
            (text for text in texts if isinstance(text, str)), json.dumps(payload, ensure_ascii=False)
        ),
        response_schema=jsonable(question.response_schema),
        expires_at=None if expires is None else datetime.fromtimestamp(expires, UTC).isoformat(),
        metadata={"payload": payload, "node_id": question.node_id}
        | ({"approvers": jsonable(question.approvers)} if question.approvers else {}),
    )
