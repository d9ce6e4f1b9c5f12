"""Routes for a user's schedules."""

from typing import Any, Self

from fastapi import APIRouter, Depends, HTTPException
from pydantic import BaseModel

from plait.jsonable import jsonable
from plait.runners import Schedule
from plait.server.access import CallerAccess, PathId
from plait.server.backend import Api
from plait.server.bodies import Body, Page, TextOrMessage, content_of
from plait.sessions.schedule_records import schedules_key


async def _check_open(api: Api, caller: CallerAccess) -> None:
    if not api.options.user_schedules:
        caller.require_operator("reach schedules, since this app has not opened them to users")


router = APIRouter(prefix="/users/{user}/schedules", tags=["schedules"], dependencies=[Depends(_check_open)])


class ScheduleRequest(Body):
    """Without a `session_id`, each time gets a new session."""

    cron: str
    message: TextOrMessage
    timezone: str = "UTC"
    session_id: str | None = None


class ScheduleReply(BaseModel):
    """`next_at` is in seconds since the epoch. `last_session_id` is where the last message went."""

    name: str
    cron: str
    timezone: str
    message: dict[str, Any]
    user_id: str
    session_id: str | None = None
    next_at: float
    last_session_id: str | None = None

    @classmethod
    def of(cls, schedule: Schedule) -> Self:
        return cls.model_validate(jsonable(schedule))


@router.get("")
async def list_schedules(user: PathId, api: Api) -> Page[ScheduleReply]:
    """All of the user's schedules, by name."""
    schedules = await api.runner.list_schedules(user_id=user)
    return Page(items=list(map(ScheduleReply.of, schedules)), next_cursor=None)


@router.put("/{name}")
async def put_schedule(user: PathId, name: PathId, body: ScheduleRequest, api: Api) -> ScheduleReply:
    """Send a message at the times of a cron line. This replaces the user's schedule of the same name."""
    schedule = await api.runner.schedule(
        name,
        body.cron,
        content_of(body.message),
        user_id=user,
        session_id=body.session_id,
        timezone=body.timezone,
    )
    await api.dispatcher.wake(schedules_key(api.app.name, user))
    return ScheduleReply.of(schedule)


@router.delete("/{name}", status_code=204)
async def delete_schedule(user: PathId, name: PathId, api: Api) -> None:
    """Remove a schedule. A run that it has begun goes on."""
    if not await api.runner.unschedule(name, user_id=user):
        raise HTTPException(404, f"User {user!r} has no schedule {name!r}.")
