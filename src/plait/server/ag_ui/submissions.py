"""What an AG-UI request asks of its session: to take answers, to take a message, or to regenerate a reply."""

from ag_ui import core

from plait.agents.history import input_text
from plait.errors import InvalidArgument
from plait.events import USER
from plait.runtime.front_end import FrontEndInput, find_turn_start
from plait.runtime.inbox import Inbox, Pending
from plait.runtime.request import IfBusy, Submission
from plait.server.ag_ui.delivery import was_left, were_shown
from plait.server.ag_ui.interrupts import tool_results
from plait.server.ag_ui.thread import Thread, content_of, fingerprint
from plait.server.backend import Backend
from plait.sessions.head import OpenInterrupt
from plait.storage.base import SessionKey

_PAGE = 100


def open_interrupts(pending: Pending | None) -> dict[str, OpenInterrupt]:
    return {each.id: each for each in pending.head.open_interrupts() if not each.is_wait} if pending else {}


async def retry_key(inbox: Inbox, thread: Thread) -> str | None:
    """The idempotency key of a request that names none, so that its retry neither runs again nor regenerates."""
    key, message = f"ag-ui {thread.request_digest()}", thread.last_message
    if message and (after := await inbox.receipt(key)) is not None:
        start = await find_turn_start(inbox.storage, inbox.key, message.id)
        if start and start.message_seq > after + 1:
            # The message's id has begun another turn since, so this client's ids don't tell requests apart.
            return None
    return key


async def lacks_interrupts(api: Backend, thread: Thread, pending: Pending | None) -> bool:
    """Whether the thread is paused on interrupts that its client asks for, or has had no way to learn of."""
    interrupts = open_interrupts(pending)
    if thread.resume or all(each.for_front_end for each in interrupts.values()):
        return False
    assert pending is not None
    if pending.row.status == "running":
        return False
    if thread.last_message is None:
        return True
    key = pending.row.key
    return (
        pending.head.from_front_end
        and thread.options.if_busy is None
        and not await were_shown(api, key, interrupts)
        and not await was_left(api, key, is_running=False)
    )


async def has_new_message(api: Backend, key: SessionKey, thread: Thread, pending: Pending | None) -> bool:
    """For a request with `resume`, whose last message may well be the one that began the paused turn."""
    if (message := thread.last_message) is None:
        return False
    start = await find_turn_start(api.app.storage, key, message.id)
    if start and start.fingerprint == fingerprint(message):
        return False
    return not (pending and input_text(content_of(message)) == await _latest_input(api, pending))


async def _latest_input(api: Backend, pending: Pending) -> str | None:
    """From the events, since a node may have changed it in the state."""
    ids = pending.row.key._asdict()
    for after in reversed(range(0, pending.row.event_count, _PAGE)):
        for event in reversed(await api.sessions.get_events(**ids, after=after, limit=_PAGE)):
            # A steering message counts too: it is the last one in the client's thread.
            if event.author == USER and event.content and not event.get_function_responses():
                return input_text(event.content)
    return None


async def message_submission(
    api: Backend, key: SessionKey, thread: Thread, pending: Pending | None, edits: dict[str, object]
) -> Submission:
    """The thread's last message. All that can be refused is checked here, before a turn is replaced for it."""
    if (message := thread.last_message) is None:
        raise InvalidArgument(
            "The last of the messages must be a user's, unless the request answers interrupts or tool calls."
        )
    for name, value in edits.items():
        api.plan.schema.from_json(name, value)
    allowed, if_busy = api.options.front_end, thread.options.if_busy
    may_regenerate = if_busy not in ("queue", "steer") and not thread.repeats_last_id()
    front_end = FrontEndInput(
        message_id=message.id,
        fingerprint=fingerprint(message),
        regenerate=may_regenerate and await _regenerates(api, message, pending),
        tools=thread.tools,
        context=thread.context(_unused_results(thread, pending)),
        agents=None if allowed.agents is None else list(allowed.agents),
        state=edits,
    )
    return Submission(
        user_id=key.user_id,
        session_id=key.session_id,
        message=content_of(message),
        if_busy=await _if_busy(api, thread, pending),
        front_end=front_end,
    )


async def _regenerates(api: Backend, message: core.UserMessage, pending: Pending | None) -> bool:
    """Whether the message has had a turn. A front end regenerates by cutting its thread back to such a one."""
    start = pending and await find_turn_start(api.app.storage, pending.row.key, message.id)
    if not (pending and start and start.fingerprint == fingerprint(message)):
        return False
    start.check_can_regenerate(pending.head)
    return True


def _unused_results(thread: Thread, pending: Pending | None) -> list[core.Context]:
    """The results of the front end's tools that it sends only now, together with the user's next message."""
    return [
        core.Context(
            description=f"The result of its tool {call.payload['tool']}",
            value=content_of(result).get_text() or result.error or "(none)",
        )
        for call, result in tool_results(thread, open_interrupts(pending))
    ]


async def _if_busy(api: Backend, thread: Thread, pending: Pending | None) -> IfBusy:
    if pending and pending.is_busy:
        is_running, waiting = pending.row.status == "running", pending.head.open_interrupts()
        # Nothing but a request such as this one can end that pause, so a queue would never move.
        if not is_running and all(each.for_front_end for each in waiting):
            return "replace"
        may_replace = thread.options.if_busy is None and not thread.resume
        if may_replace and await was_left(api, pending.row.key, is_running=is_running):
            return "replace"
    return thread.options.if_busy or "refuse"
