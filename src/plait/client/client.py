"""The public face of the HTTP client."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any, Self

from plait.client.connection import Connection, NotFound, segment
from plait.client.parsing import Approval, ResultTypes, message_json, parsed, parsed_event, person_json, plain
from plait.client.streams import Stream, run_events
from plait.errors import InvalidArgument, ResumeError, SessionNotFound, check_count
from plait.events import Event, new_id
from plait.runtime.request import Caller, IfBusy, Submission
from plait.runtime.result import RunResult
from plait.runtime.schedules import Schedule
from plait.sessions import Session, SessionPage, Step
from plait.sessions.blobs import digest
from plait.sessions.head import check_id
from plait.sessions.session import SessionStatus
from plait.types import Content, as_content

_MAX_PAGE = 1000


class Client:
    """Runs the agent of the server at `url`, with the types and the errors of a `Runner`. Use it in `async with`.

    `token` is the server's bearer token, and `headers` go with every request. A request that fails on its way,
    or finds the server overloaded or stopping, is repeated for up to `retry_seconds`, and runs only once.

    A result's `state` and `output` have the types of `state_schema` and `output_schema`, or else are JSON data.
    """

    def __init__(
        self,
        url: str,
        token: str | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        retry_seconds: float = 30.0,
        state_schema: type | None = None,
        output_schema: Any = None,
    ) -> None:
        self._types = ResultTypes(state_schema, output_schema)
        self._connection = Connection(url, token, headers or {}, retry_seconds)
        self._request = self._connection.request
        self._app_name: str | None = None

    def run_async(
        self,
        *,
        user_id: str,
        session_id: str,
        new_message: Content | str,
        abandon: bool = False,
        invocation_id: str | None = None,
        if_busy: IfBusy = "refuse",
        idempotency_key: str | None = None,
    ) -> AsyncGenerator[Event, None]:
        """As `Runner.run_async`, but the run goes on if the loop is left early.

        Calls to one session with the same `idempotency_key` run once, and each gets the first one's events.
        """
        submission = Submission(
            user_id=user_id,
            session_id=session_id,
            message=as_content(new_message),
            abandon=abandon,
            invocation_id=invocation_id,
            if_busy=if_busy,
            idempotency_key=idempotency_key,
        )
        return run_events(self._stream(submission, state=False))

    async def run(
        self,
        new_message: Content | str,
        *,
        user_id: str,
        session_id: str | None = None,
        abandon: bool = False,
        if_busy: IfBusy = "refuse",
        idempotency_key: str | None = None,
        state: bool = True,
    ) -> RunResult:
        """As `Runner.run`.

        Without `state`, the result's is empty, so that a long session's history is not sent with each reply.
        """
        message = as_content(new_message)
        if session_id is None and message.get_function_responses():
            raise ResumeError("Answers need session_id=, that of the paused run's result.")
        if session_id is None:
            # A repeat of the call must find the same session.
            session_id = new_id() if idempotency_key is None else digest(str(idempotency_key))
        submission = Submission(
            user_id=user_id,
            session_id=session_id,
            message=message,
            abandon=abandon,
            if_busy=if_busy,
            idempotency_key=idempotency_key,
        )
        return await self._result(self._stream(submission, state=state))

    async def enqueue(
        self, new_message: Content | str, *, user_id: str, session_id: str, idempotency_key: str | None = None
    ) -> None:
        """Store a message in the session's queue, and return without waiting. The server gives it a turn."""
        message = as_content(new_message)
        if message.get_function_responses():
            raise InvalidArgument("Only a new message can be queued. Give answers to `run`.")
        submission = Submission(
            user_id=user_id,
            session_id=session_id,
            message=message,
            if_busy="queue",
            idempotency_key=idempotency_key,
        )
        await self._stream(submission, state=False).send()

    def resume_async(self, *, user_id: str, session_id: str) -> AsyncGenerator[Event, None]:
        """Go on after a failure, a cancel or a fork. The server itself takes up a run that a crash cut off."""
        return run_events(self._stream(Submission(user_id=user_id, session_id=session_id), state=False))

    async def resume(self, *, user_id: str, session_id: str, state: bool = True) -> RunResult:
        """Like `resume_async`, but wait for the result."""
        return await self._result(
            self._stream(Submission(user_id=user_id, session_id=session_id), state=state)
        )

    async def cancel_run_async(self, *, user_id: str, session_id: str) -> bool:
        """Stop a session's run, or withdraw its interrupts and waits. Returns false if there was nothing to stop."""
        try:
            # Repeated, it might cancel the next turn in the queue.
            reply = await self._request("POST", f"{_session(user_id, session_id)}/cancel", once=True)
        except SessionNotFound:
            return False
        return bool(reply["cancelled"])

    async def signal(
        self,
        name: str,
        data: Any = None,
        *,
        user_id: str,
        session_id: str,
        idempotency_key: str | None = None,
    ) -> None:
        """Store a signal for `ctx.wait_for`. The server wakes the run, which `follow` shows."""
        path = f"{_session(user_id, session_id)}/signals/{segment('The name of a signal', name)}"
        await self._request("POST", path, json=plain(data, "A signal's data"), headers=_once(idempotency_key))

    def follow(self, *, user_id: str, session_id: str, after: int = 0) -> AsyncGenerator[Event, None]:
        """A session's stored events whose `seq` is above `after`, and then all new ones, from run to run."""
        check_count("after", after, least=0)
        return Stream(self._connection, "GET", f"{_session(user_id, session_id)}/events", after).events()

    async def list_approvals(
        self, *, user_id: str | None = None, approver: str | Caller | None = None, limit: int = 100
    ) -> list[Approval]:
        """The first `limit` open interrupts that the caller may answer, or of all for an operator.

        `user_id` gives those of one user's sessions. An operator gets those that name a person with `approver`.
        """
        check_count("limit", limit)
        query: dict[str, Any] = {"user": user_id, "limit": min(limit, _MAX_PAGE)}
        if person := _person(approver):
            query |= {"approver": person.user_id, "role": sorted(person.roles)}
        return [parsed(Approval, item) for item in await self._items("/v1/approvals", query, limit)]

    async def answer_approval(
        self, interrupt_id: str, response: dict[str, Any], *, by: str | Caller | None = None
    ) -> None:
        """Answer an interrupt that names approvers, without access to its session. Only an operator states `by`."""
        body = {"answer": plain(response, "The answer")} | person_json(_person(by))
        path = f"/v1/approvals/{segment('interrupt_id', interrupt_id)}"
        try:
            await self._request("POST", path, json=body, once=True)
        except NotFound as error:
            raise ResumeError(str(error)) from None

    async def schedule(
        self,
        name: str,
        cron: str,
        message: Content | str,
        *,
        user_id: str,
        session_id: str | None = None,
        timezone: str = "UTC",
    ) -> Schedule:
        """As `Runner.schedule`."""
        sent = message_json(as_content(message))
        body = {"cron": cron, "message": sent, "session_id": session_id, "timezone": timezone}
        return parsed(Schedule, await self._request("PUT", _schedule_path(user_id, name), json=body))

    async def unschedule(self, name: str, *, user_id: str) -> bool:
        """Remove a schedule. False if there was none."""
        try:
            await self._request("DELETE", _schedule_path(user_id, name))
        except NotFound:
            return False
        return True

    async def list_schedules(self, *, user_id: str) -> list[Schedule]:
        """A user's schedules, by name."""
        page = await self._request("GET", f"{_user(user_id)}/schedules")
        return [parsed(Schedule, item) for item in page["items"]]

    async def get_session(
        self, *, user_id: str, session_id: str, state: bool = True, events: bool = True
    ) -> Session | None:
        """A session as of its last commit. Without `state` and `events`, its cost is the same at any length."""
        try:
            data = await self._request("GET", _session(user_id, session_id), params={"state": state})
            session = await self._parsed_session(data)
            if events and session.event_count:
                session.events = await self.get_events(
                    user_id=user_id, session_id=session_id, limit=session.event_count
                )
        except SessionNotFound:
            return None
        return session

    async def get_events(
        self, *, user_id: str, session_id: str, after: int = 0, limit: int | None = None
    ) -> list[Event]:
        """A session's stored events whose `seq` is above `after`, in order."""
        check_count("after", after, least=0)
        check_count("limit", limit, optional=True)
        path, events = f"{_session(user_id, session_id)}/events", list[Event]()
        while wanted := _MAX_PAGE if limit is None else min(limit - len(events), _MAX_PAGE):
            page = await self._request("GET", path, params={"after": after + len(events), "limit": wanted})
            if not page["items"]:
                break
            events += map(parsed_event, page["items"])
        return events

    async def list_sessions(
        self,
        *,
        user_id: str | None = None,
        status: SessionStatus | None = None,
        limit: int = 100,
        cursor: str | None = None,
    ) -> SessionPage:
        """A page of one user's sessions, or of all that the caller may see. It may be short and not the last."""
        path = "/v1/sessions" if user_id is None else f"{_user(user_id)}/sessions"
        page = await self._request("GET", path, params={"status": status, "limit": limit, "cursor": cursor})
        return SessionPage([await self._parsed_session(item) for item in page["items"]], page["next_cursor"])

    async def delete_session(self, *, user_id: str, session_id: str) -> bool:
        """Cancel a session's run, and delete the session. False if there was none."""
        try:
            await self._request("DELETE", _session(user_id, session_id))
        except SessionNotFound:
            return False
        return True

    async def get_history(
        self, *, user_id: str, session_id: str, before: int | None = None, limit: int = 20
    ) -> list[Step]:
        """The state after each step, newest first. For older steps, pass the last `number` as `before`."""
        check_count("limit", limit)
        path, query = f"{_session(user_id, session_id)}/history", {"cursor": before, "limit": min(limit, 100)}
        return [parsed(Step, item) for item in await self._items(path, query, limit)]

    async def fork_session(
        self,
        *,
        user_id: str,
        session_id: str,
        step: int,
        state: dict[str, Any] | None = None,
        new_session_id: str | None = None,
    ) -> Session:
        """Copy a session as it was after `step`, with the keys of `state` replaced. Only an operator may."""
        body = {"step": step, "state": plain(state or {}, "The state"), "session_id": new_session_id}
        copy = await self._request("POST", f"{_session(user_id, session_id)}/fork", json=body, once=True)
        return await self._parsed_session(copy)

    async def close(self) -> None:
        """Close the connections. Runs go on."""
        await self._connection.http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _stream(self, submission: Submission, *, state: bool) -> Stream:
        path, checked = _session(submission.user_id, submission.session_id), submission.checked()
        options: dict[str, Any] = {
            "params": {"result": "full_with_state" if state else "full"},
            "headers": _once(checked.idempotency_key),
        }
        if checked.message is None:
            return Stream(self._connection, "POST", f"{path}/resume", **options)
        if answers := checked.message.get_function_responses():
            if len({each.id for each in answers}) < len(answers):
                raise ResumeError("The message answers an interrupt twice. Give one answer for each.")
            body: dict[str, Any] = {
                "answers": {each.id: plain(each.response, "The answer") for each in answers}
            }
            body |= person_json(checked.by)
        else:
            body = {
                "message": message_json(checked.message),
                "abandon": bool(checked.abandon),
                "if_busy": checked.if_busy,
                "queue": checked.if_busy == "queue",
                "invocation_id": checked.invocation_id,
            }
        return Stream(self._connection, "POST", f"{path}/runs", json=body, **options)

    async def _result(self, stream: Stream) -> RunResult:
        async with aclosing(run_events(stream)) as events:
            async for _ in events:
                pass
        assert stream.result is not None
        return self._types.convert(stream.result)

    async def _items(self, path: str, query: dict[str, Any], limit: int) -> list[Any]:
        items: list[Any] = []
        while True:
            page = await self._request("GET", path, params=query)
            items += page["items"]
            if len(items) >= limit or page["next_cursor"] is None:
                return items[:limit]
            query = query | {"cursor": page["next_cursor"]}

    async def _parsed_session(self, data: dict[str, Any]) -> Session:
        self._app_name = self._app_name or (await self._request("GET", "/v1/app"))["name"]
        return parsed(Session, {"app_name": self._app_name, "error": None} | data)


def _once(idempotency_key: str | None) -> dict[str, str]:
    """The header with which a request runs once, however often it is sent."""
    key = new_id() if idempotency_key is None else idempotency_key
    check_id("The idempotency key", key)
    # A header can't hold every character.
    return {"Idempotency-Key": key if key.isascii() and key == key.strip() else digest(key)}


def _person(who: str | Caller | None) -> Caller | None:
    return who if isinstance(who, Caller | None) else Caller(who)


def _user(user_id: str) -> str:
    return f"/v1/users/{segment('user_id', user_id)}"


def _session(user_id: str, session_id: str) -> str:
    return f"{_user(user_id)}/sessions/{segment('session_id', session_id)}"


def _schedule_path(user_id: str, name: str) -> str:
    return f"{_user(user_id)}/schedules/{segment('The name of a schedule', name)}"
