"""The step that learns from a turn's message, once the reply is out."""

import logging
import time
from collections.abc import Sequence
from typing import Any

from plait.agents import history
from plait.agents.learning import prompt
from plait.agents.learning.checks import check_facts
from plait.agents.learning.settings import Learning
from plait.agents.learning.wording import gist
from plait.agents.model_call import call_model
from plait.context.memory import direct_memory, memory_for_step
from plait.errors import describe
from plait.events import Event
from plait.memory.scope import SHARED
from plait.models import Model
from plait.runtime.context import Attempt, Paused, Scope
from plait.runtime.run import Run
from plait.runtime.schedules import INVOCATION_PREFIX
from plait.runtime.steering import steering_of
from plait.runtime.step import Step
from plait.sessions.blobs import unpack
from plait.sessions.keys import STATE_KEY_MESSAGES, STATE_KEY_USER_INPUT

logger = logging.getLogger(__name__)

MAX_MESSAGE = 8000


async def learn(learning: Learning, model: Model, scope: Scope, middleware: Sequence[Any]) -> None:
    """Learn for the agent at `scope`. `model` and `middleware` are that agent's."""
    # An attempt of its own: as an effect of the node's, learning would keep a retry from asking for a new reply.
    attempt = Attempt(scope.attempt.node_id, scope.attempt.node_type, scope.attempt.is_failing)
    actor = scope.actor._replace(private=True, middleware=tuple(middleware))
    own = Scope(scope.run, attempt, scope.values, scope.path, actor, scope.state, scope)
    try:
        result = await _Learn(own, learning.model or model, SHARED if learning.shared else None).run()
    except Paused:
        raise scope.attempt.pause() from None
    scope.state.extend(result.get("writes", ()))


class _Learn(Step[dict[str, Any]]):
    """Its read and its model call are steps within it, so that after a crash it writes the same facts."""

    kind = "learning"
    has_effects = True
    # A fact that is learned again is not stored again.
    is_repeatable = True
    what = "What was learned"

    def __init__(self, scope: Scope, model: Model, namespace: str | None) -> None:
        super().__init__(scope, "learning")
        self._model, self._namespace = model, namespace

    async def perform(self) -> dict[str, Any]:
        inner = self.scope.child(self.key)
        message, notes = await _Read(inner, self._namespace).run()
        if not message:
            return {}
        request = prompt.request_for(message, [note["text"] for note in notes])
        reply = await call_model(self._model, request, inner, "model", silent=True)
        proposals = prompt.proposals_in(reply.content.get_text(), reply.truncated)
        facts, reasons = check_facts(proposals, message, notes)
        ids = await self.call(facts) if facts else []
        learned = [{"id": id, "fact": fact["text"]} for id, fact in zip(ids, facts, strict=True)]
        return {"report": {"learned": learned, "dropped": reasons}, "writes": inner.state.writes()}

    def input(self, *args: Any) -> Any:
        return [self._namespace, args[0]]

    async def act(self, *args: Any) -> Sequence[str | None]:
        if self.scope.run.log.is_replay:
            return [None] * len(args[0])
        return await memory_for_step(self.scope, self.path)._store_facts(args[0], self._namespace, gist)

    def on_error(self, error: Exception) -> dict[str, Any]:
        # The error may quote the conversation, which a log must not.
        logger.warning("Learning for %r failed with %s.", self.scope.actor.speaker, type(error).__name__)
        return {"report": {"learning_failed": describe(error)}}

    def on_stored(self, result: dict[str, Any]) -> None:
        if "report" in result:
            self.scope.emit(Event(custom_metadata=result["report"]))


class _Read(Step[list[Any]]):
    """What the person said in this turn, and the notes that are like it."""

    kind = "notes"
    is_read_only = True
    what = "What learning read"

    def __init__(self, scope: Scope, namespace: str | None) -> None:
        super().__init__(scope, "notes")
        self._namespace = namespace

    def input(self, *args: Any) -> Any:
        return [self.scope.actor.agent_id, self._namespace]

    async def act(self, *args: Any) -> list[Any]:
        opening = await _opening_event(self.scope.run)
        if not (message := _said_to(self.scope, opening)[:MAX_MESSAGE].strip()):
            return ["", []]
        # A model call that the budget refuses would fail the turn, whose answer is already there.
        self.scope.run.budget.check()
        sent_at = opening.timestamp if opening else time.time()
        return [message, await direct_memory(self.scope)._similar_notes(message, sent_at, self._namespace)]


def _said_to(scope: Scope, opening: Event | None) -> str:
    """The text that a person sent in this turn, as far as the agent at `scope` was given it."""
    state = scope.state.current()
    if (given := state.get(STATE_KEY_USER_INPUT)) is None:
        messages = state.get(STATE_KEY_MESSAGES) or ()
        start = history.turn_start(messages)
        given = "" if start is None else history.input_text(messages[start])
    sent = history.input_text(opening.content).strip() if opening and opening.content else ""
    # A graph may keep the message from an agent, or redact it. That agent must not learn from it.
    texts = [sent] if sent and isinstance(given, str) and sent in given else []
    if scope.actor.shares_history:
        texts += map(history.input_text, steering_of(scope.run))
    return "\n".join(texts)


async def _opening_event(run: Run) -> Event | None:
    """The event of the person's message that began the turn. Nodes can put any text in the state's copy."""
    head, writer = run.head, run.writer
    if not head.message_seq or head.invocation_id.startswith(INVOCATION_PREFIX):
        return None
    await writer.commit()
    (stored,) = map(unpack, await writer.storage.events(run.key, head.message_seq - 1, 1))
    await writer.fetch([stored])
    event: Event = writer.codec.decode(stored)
    return event
