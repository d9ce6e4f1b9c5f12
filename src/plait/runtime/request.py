"""What a run is asked to do, as data: take a message, take answers, or resume. And whether a session can."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Self, get_args

from pydantic import PrivateAttr
from pydantic_core import PydanticSerializationError, to_jsonable_python

from plait.errors import (
    Blocked,
    InvalidArgument,
    NotAnApprover,
    ResumeError,
    RunFailed,
    SessionNotFound,
    describe,
    suggest,
)
from plait.events import INTERRUPT_FUNCTION, USER, Interrupt
from plait.limits import MAX_MESSAGE_PARTS
from plait.runtime.deps import Deps, InputContext, InputSource
from plait.runtime.failures import contained
from plait.runtime.front_end import FrontEndInput
from plait.runtime.run import Settings
from plait.runtime.screening import screen_front_end, screen_tool_results
from plait.schemas import Mismatch, Schema
from plait.sessions.allowlist import Allowlist
from plait.sessions.blobs import Blobs
from plait.sessions.codec import Codec
from plait.sessions.head import Head, OpenInterrupt, check_id
from plait.storage.base import SessionKey, SessionRow
from plait.types import Content, FunctionResponse, Part, as_content

IfBusy = Literal["refuse", "queue", "replace", "steer"]

ROLE = "role:"
_FINISHED = {
    "new": "it has had no message",
    "completed": "its last run completed",
    "blocked": "its last turn was blocked",
}


class NothingToResume(ResumeError, SessionNotFound):
    """Answers or a resume for a session that doesn't exist."""


@dataclass(frozen=True, slots=True, init=False)
class Caller:
    """A person who answers interrupts, with the roles that they have."""

    user_id: str
    roles: frozenset[str]

    def __init__(self, user_id: str, roles: Iterable[str] = ()) -> None:
        check_id("A caller's user_id", user_id)
        if isinstance(roles, str) or not isinstance(roles, Iterable):
            raise InvalidArgument(f"roles is a set of names, such as {{'finance'}}, not {roles!r:.60}.")
        object.__setattr__(self, "user_id", user_id)
        object.__setattr__(self, "roles", frozenset(roles))
        for role in self.roles:
            check_id("A role", role)

    def may_answer(self, interrupt: Interrupt, owner: str) -> bool:
        """Whether the interrupt names this person. No role lets `owner`, the session's user, approve for themselves."""
        return any(
            approver.removeprefix(ROLE) in self.roles and self.user_id != owner
            if approver.startswith(ROLE)
            else approver == self.user_id
            for approver in interrupt.approvers or ()
        )


class _Answers(Content):
    """Who answers is no field, so that no JSON from a client can claim it."""

    _by: Caller | None = PrivateAttr(default=None)


def answer(answers: Mapping[str, dict[str, Any]], *, by: str | Caller | None = None) -> Content:
    """The message that answers interrupts: a dict for each, by its id. `by` is who gives them."""
    if not answers or not all(isinstance(response, dict) for response in answers.values()):
        raise InvalidArgument("Give at least one answer, each a dict under the id of its interrupt.")
    parts = [
        Part(function_response=FunctionResponse(id=id, name=INTERRUPT_FUNCTION, response=data))
        for id, data in answers.items()
    ]
    if by is None:
        return Content(role="user", parts=parts)
    message = _Answers(role="user", parts=parts)
    message._by = by if isinstance(by, Caller) else Caller(by)
    return message


@dataclass(frozen=True, slots=True, kw_only=True)
class Submission:
    """A message, answers (as `answer` makes them) or, without a `message`, a resume.

    `if_busy` is what a message does if a turn is under way, and `by` who gives answers.
    Submissions to one session with the same
    `idempotency_key` run once. `invocation_id` names a new turn, and `front_end` comes with its message.
    `tool_results` has the ids of the answers that are results of a front end's tools.

    A message is `screened` once the `on_input` hooks have seen it. If one of them blocked it, there is no
    `message` any more, and `blocked` has the hook's reply.
    """

    user_id: str
    session_id: str
    message: Content | None = None
    abandon: bool = False
    if_busy: IfBusy = "refuse"
    by: Caller | None = None
    idempotency_key: str | None = None
    invocation_id: str | None = None
    screened: bool = False
    blocked: str | None = None
    front_end: FrontEndInput | None = None
    tool_results: frozenset[str] = frozenset()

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
        if self.if_busy not in get_args(IfBusy):
            raise InvalidArgument(
                f"if_busy can't be {self.if_busy!r:.60}. {suggest(self.if_busy, get_args(IfBusy))}"
            )
        if self.if_busy != "refuse" and not self.is_new_turn:
            raise InvalidArgument(
                "Only a new message can be queued, steer or replace a turn: not answers or a resume."
            )
        if self.abandon and self.if_busy in ("queue", "steer"):
            raise InvalidArgument("Only a new message can be queued or steer, and not one with abandon.")
        if self.message is None:
            return self
        given, by = as_content(self.message), self.by
        if isinstance(given, _Answers):
            by, given = given._by, Content(parts=given.parts)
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
        if self.front_end:
            codec.encode(asdict(self.front_end), "What the front end sent")
        message.role, message.author = "user", USER
        return replace(self, message=message, by=by)

    async def screen(self, settings: Settings, key: SessionKey, deps: Deps) -> Self:
        """This submission as the `on_input` hooks leave it. Raises `RunFailed` if one of them fails."""
        on_input, front_end = settings.on_input, self.front_end
        if self.screened or not (on_input and self.message and (self.is_new_turn or self.tool_results)):
            return self

        async def screen(source: InputSource, content: Content) -> Content:
            return await on_input(InputContext(*key, deps.value, source), content)

        try:
            with contained:
                await deps.open()
                if self.is_new_turn:
                    message = await screen("message", self.message)
                else:
                    message = await screen_tool_results(self.message, self.tool_results, screen)
                front_end = front_end and await screen_front_end(front_end, screen)
            if self.is_new_turn and message.get_function_responses():
                raise InvalidArgument("An on_input hook can't turn a message into answers.")
            return replace(self, message=message, front_end=front_end, screened=True).checked()
        except Blocked as block:
            return replace(self, message=None, front_end=None, blocked=block.reply, screened=True)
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
            ids = ", ".join(head.interrupt_ids())
            what = f"an answer to {ids}. Answer it" if ids else "a time or a signal. Wait"
            raise ResumeError(
                f"Session {self.session_id!r} waits for {what}, send the message with if_busy='queue', or send it "
                "with abandon=True to drop the paused turn."
            )
        unanswered, answers = {id: head.questions[id] for id in head.interrupt_ids()}, []
        for response in self.message.get_function_responses():
            if response.id not in unanswered:
                raise ResumeError(
                    f"Session {self.session_id!r} has no open interrupt {response.id!r}: the id is wrong, or it was "
                    f"answered already, by somebody or at its deadline. It waits for "
                    f"{', '.join(head.interrupt_ids()) or 'nothing'}."
                )
            interrupt = OpenInterrupt.load(unanswered.pop(response.id))
            if interrupt.approvers and not (self.by and self.by.may_answer(interrupt, self.user_id)):
                who = (
                    f"{self.by.user_id!r} is not one of them"
                    if self.by
                    else "this answer doesn't say who gives it"
                )
                raise NotAnApprover(
                    f"Only {', '.join(interrupt.approvers)} may answer {interrupt.id}, and {who}. A role doesn't "
                    "count for the session's own user. The run keeps waiting."
                )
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
