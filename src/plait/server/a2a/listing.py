"""Pages of tasks: the latest context first, and in each the latest task first."""

import base64
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, NamedTuple

from a2a import types
from a2a.utils.constants import DEFAULT_LIST_TASKS_PAGE_SIZE
from a2a.utils.task import apply_history_length, validate_history_length, validate_page_size
from pydantic import Field, TypeAdapter

from plait.errors import InvalidArgument
from plait.server.a2a.tasks import Tasks, Turn
from plait.server.backend import Backend


class _Position(NamedTuple):
    """Where a page begins: in a session at or before an event, and then at a cursor of the list of sessions."""

    session_id: str
    before: Annotated[int, Field(ge=0)] | None
    cursor: str | None


_POSITIONS = TypeAdapter(_Position)


async def list_tasks(api: Backend, user_id: str, params: types.ListTasksRequest) -> types.ListTasksResponse:
    """A page holds those of the next `page_size` tasks that pass the filters, so its cost is bounded."""
    size = params.page_size if params.HasField("page_size") else DEFAULT_LIST_TASKS_PAGE_SIZE
    validate_page_size(size)
    validate_history_length(params)
    page, tasks, seen = types.ListTasksResponse(page_size=size), Tasks(api, user_id), 0
    async with aclosing(_turns(api, user_id, _start(params))) as turns:
        async for turn, position in turns:
            if (seen := seen + 1) > size:
                page.next_page_token = base64.urlsafe_b64encode(_POSITIONS.dump_json(position)).decode()
                break
            task, _ = await tasks.read(turn)
            is_recent = (
                task.status.timestamp.ToMilliseconds() >= params.status_timestamp_after.ToMilliseconds()
            )
            if is_recent and params.status in (types.TaskState.TASK_STATE_UNSPECIFIED, task.status.state):
                page.tasks.append(apply_history_length(task, params))
    page.total_size = len(page.tasks)
    return page


def _start(params: types.ListTasksRequest) -> _Position | None:
    if not params.page_token:
        return _Position(params.context_id, None, None) if params.context_id else None
    try:
        return _POSITIONS.validate_json(base64.urlsafe_b64decode(params.page_token))
    except ValueError:
        raise InvalidArgument(f"{params.page_token!r:.60} is not a pageToken of this list.") from None


async def _turns(
    api: Backend, user_id: str, start: _Position | None
) -> AsyncGenerator[tuple[Turn, _Position], None]:
    """Each turn from `start` on, with the position of a page that would begin with it."""
    session, before, cursor = None, None, None
    if start:
        ids = api.ids(user_id, start.session_id)
        session = await api.sessions.get_session(**ids, state=False, events=False)
        before, cursor = start.before, start.cursor
    has_more = start is None or cursor is not None
    while True:
        if session:
            async for turn in Tasks(api, user_id).turns(session, before):
                yield turn, _Position(session.id, turn.first.seq, cursor)
        if not has_more:
            return
        # One at a time, since a position needs the cursor that follows its session.
        page = await api.sessions.list_sessions(
            app_name=api.app.name, user_id=user_id, limit=1, cursor=cursor
        )
        session, before, cursor = next(iter(page), None), None, page.next_cursor
        has_more = cursor is not None
