"""What a run is asked to do, as data: take a message, take answers, or resume. And whether a session can."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from pydantic_core import PydanticSerializationError, to_jsonable_python

from plait.errors import Blocked, InvalidArgument, ResumeError, RunFailed, SessionNotFound, describe
from plait.events import INTERRUPT_FUNCTION, USER
from plait.limits import MAX_MESSAGE_PARTS
from plait.runtime.deps import Deps, InputContext
from plait.runtime.failures import contained
from plait.runtime.run import Settings
from plait.schemas import Mismatch, Schema
from plait.sessions.allowlist import Allowlist
from plait.sessions.blobs import Blobs
from plait.sessions.codec import Codec
from plait.sessions.head import Head, OpenInterrupt, check_id
from plait.storage.base import SessionKey, SessionRow
from plait.types import Content, FunctionResponse, Part, as_content

_FINISHED = {
    "new": "it has had no message",
    "completed": "its last run completed",
    "blocked": "its last turn was blocked",
}


class NothingToResume(ResumeError, SessionNotFound):
    """Answers or a resume for a session that doesn't exist."""


def answer(answers: Mapping[str, dict[str, Any]]) -> Content:
    """The message that answers interrupts: a dict for each, by its id."""
    if not answers or not all(isinstance(response, dict) for response in answers.values()):
        raise InvalidArgument("Give at least one answer, each a dict under the id of its interrupt.")
    responses = [
        FunctionResponse(id=id, name=INTERRUPT_FUNCTION, response=data) for id, data in answers.items()
    ]
    return Content(role="user", parts=[Part(function_response=response) for response in responses])


@dataclass(frozen=True, slots=True, kw_only=True)
class Submission:
    """A message, answers (as `answer` makes them) or, without a `message`, a resume.

    With `queue`, a message waits for a busy or paused session. Submissions to one session with the same
    `idempotency_key` run once. `invocation_id` names a new turn.

    A message is `screened` once the `on_input` hooks have seen it. If one of them blocked it, there is no
    `message` any more, and `blocked` has the hook's reply.
    """

    user_id: str
    session_id: str
    message: Content | None = None
    abandon: bool = False
    queue: bool = False
    idempotency_key: str | None = None
    invocation_id: str | None = None
    screened: bool = False
    blocked: str | None = None

    @property
    def is_new_turn(self) -> bool:
        return self.blocked is not None or bool(self.message and not self.message.get_function_responses())

    def checked(self) -> Self:
        """This submission with a copy of its message, which is known to be storable and of one kind."""
        for name, value in (
            ("invocation_id", self.invocation_id),
            ("The idempotency key", self.idempotency_key),
        ):
            if value is not None:
                check_id(name, value)
        if self.message is None:
            return self
        given = as_content(self.message)
        if len(given.parts) > MAX_MESSAGE_PARTS and not all(part.function_response for part in given.parts):
            raise InvalidArgument(
                f"A message may have at most {MAX_MESSAGE_PARTS:,} parts, not {len(given.parts):,}."
            )
        codec = Codec(Allowlist(), Blobs())
        message: Content = codec.decode(codec.encode(given, "The message"))
        if not message.parts or message.get_function_calls():
            raise InvalidArgument("A user's message needs text, files or answers, and can't hold tool calls.")
        if 0 < len(message.get_function_responses()) < len(message.parts):
            raise ResumeError(
                "A message holds answers or new input, not both. Put a remark inside the answer."
            )
        message.role, message.author = "user", USER
        return replace(self, message=message)

    async def screen(self, settings: Settings, key: SessionKey, deps: Deps) -> Self:
        """This submission as the `on_input` hooks leave it. Raises `RunFailed` if one of them fails."""
        if self.screened or not (settings.on_input and self.message and self.is_new_turn):
            return self
        try:
            with contained:
                await deps.open()
                message = await settings.on_input(InputContext(*key, deps.value), self.message)
            if message.get_function_responses():
                raise InvalidArgument("An on_input hook can't turn a message into answers.")
            return replace(self, message=message, screened=True).checked()
        except Blocked as block:
            return replace(self, message=None, blocked=block.reply, screened=True)
        except Exception as error:
            raise RunFailed(
                f"The message could not be checked, and was not stored: {describe(error)}", None, error
            ) from error

    def check_fits(self, row: SessionRow, head: Head) -> list[tuple[OpenInterrupt, dict[str, Any]]]:
        """Raise `ResumeError` unless the session can take this now. Gives each answer with its interrupt."""
        if self.blocked is not None:
            return []
        if self.message is None:
            if why := _FINISHED.get(row.status):
                raise ResumeError(f"Session {self.session_id!r} has nothing to resume: {why}.")
            return []
        if self.is_new_turn and head.questions and not self.abandon:
            raise ResumeError(
                f"Session {self.session_id!r} waits for an answer to {', '.join(head.questions)}. "
                "Answer it, or send the message with abandon=True to drop the paused turn."
            )
        unanswered, answers = dict(head.questions), []
        for response in self.message.get_function_responses():
            if response.id not in unanswered:
                raise ResumeError(
                    f"Session {self.session_id!r} has no open interrupt {response.id!r}: the id is wrong, or it "
                    f"was answered already. It waits for {', '.join(head.questions) or 'nothing'}."
                )
            interrupt = OpenInterrupt.load(unanswered.pop(response.id))
            answers.append((interrupt, _checked_answer(interrupt, response.response)))
        return answers


def _checked_answer(interrupt: OpenInterrupt, response: dict[str, Any]) -> dict[str, Any]:
    if interrupt.response_schema is None:
        return response
    try:
        plain: dict[str, Any] = Schema(interrupt.response_schema).validate(to_jsonable_python(response))
    except (Mismatch, PydanticSerializationError) as error:
        raise ResumeError(f"The answer to {interrupt.id} doesn't fit its schema: {error}") from None
    return plain
