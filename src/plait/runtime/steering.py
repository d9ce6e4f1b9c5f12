"""Messages that join a running turn before its next model call.

They are kept in the journal, for every agent of the turn to read, and join the history when the turn ends.
"""

from typing import Any

from plait.events import USER, Event
from plait.runtime.context import Scope
from plait.runtime.inbox import STEER, Inbox, Work, acknowledge
from plait.runtime.run import Run
from plait.runtime.step import Step
from plait.types import Content

_PATH = "/steering"


async def new_steering(scope: Scope, model_key: str, seen: int) -> list[Content]:
    """The turn's steering messages after the first `seen`, for the model call `model_key`."""
    if not scope.actor.shares_history:
        return []
    run, step = scope.run, _Steering(scope, f"before {model_key}", seen)
    if run.log.is_replay:
        return await step.run() if run.log.has(step.path) else []
    # A call that has its reply had none. Most have none, and then nothing needs to be stored.
    if step.is_done or (
        model_key not in run.journal.at(scope.path)
        and (len(run.journal.at(_PATH)) > seen or await _waiting(run))
    ):
        return await step.run()
    return []


def steering_of(run: Run) -> list[Content]:
    """All of the turn's steering messages so far, in order."""
    entries = run.journal.at(_PATH)
    return [run.writer.codec.decode(entries[str(number)]) for number in range(len(entries))]


async def _waiting(run: Run) -> list[str]:
    return [name for name in await Inbox(run.writer.storage, run.key).queue() if STEER in name]


class _Steering(Step[list[Content]]):
    kind = "steering"
    has_effects = True
    bounded = False

    def __init__(self, scope: Scope, key: str, seen: int) -> None:
        super().__init__(scope, key)
        self._seen = seen

    async def act(self, *args: Any) -> list[Content]:
        run = self.scope.run
        inbox = Inbox(run.writer.storage, run.key)
        for name in await _waiting(run):
            sent = await inbox.submission_for(Work("message", name))
            # One that skipped the middleware stays in the queue, where it is refused.
            if not (sent and sent.message and sent.idempotency_key) or (
                run.settings.on_input and not sent.screened
            ):
                continue
            if await inbox.receipt(sent.idempotency_key) is None and run.claim(sent.idempotency_key):
                acknowledge(run.writer, sent.idempotency_key, name)
                tree = run.writer.codec.encode(sent.message, "The message")
                run.journal.put(_PATH, str(len(run.journal.at(_PATH))), tree)
                about = {"steering": True}
                run.writer.record(
                    Event(
                        invocation_id=run.head.invocation_id,
                        author=USER,
                        content=sent.message,
                        custom_metadata=about,
                    )
                )
        return steering_of(run)[self._seen :]

    def on_stored(self, result: list[Content]) -> None:
        # In a replay, nothing has put them there.
        run = self.scope.run
        for number, message in enumerate(result, self._seen):
            if str(number) not in run.journal.at(_PATH):
                run.journal.put(_PATH, str(number), run.writer.codec.encode(message, "The message"))
