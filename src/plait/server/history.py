"""Routes for a session's steps, and for forking one."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Path, Query
from pydantic import Field

from plait.errors import InvalidArgument
from plait.jsonable import jsonable
from plait.server.access import CallerAccess, PathId
from plait.server.backend import Api
from plait.server.bodies import MAX_NUMBER, Body, Limit, Page, SessionDetail
from plait.server.paging import MAX_ITEMS, PageBudget
from plait.server.patches import Patch
from plait.sessions import Change, Slice, Step, StepChanges
from plait.sessions.service import DEFAULT_MAX_ITEMS, read_steps
from plait.sessions.steps import StepReader

router = APIRouter(prefix="/users/{user}/sessions/{session}", tags=["sessions"])

S = TypeVar("S", Step, StepChanges)

_MAX_PATCHES = 100
_ITEMS_PER_READ = 32

Number = Annotated[int | None, Query(ge=1, le=MAX_NUMBER)]
StepNumber = Annotated[int, Path(ge=1, le=MAX_NUMBER)]
StepLimit = Annotated[int, Query(ge=1, le=100)]
Items = Annotated[
    int, Query(ge=0, le=MAX_ITEMS, description="How many last items of a list or dict to give.")
]


class ForkRequest(Body):
    """The keys of `state` replace those of the step, and each `patch` then changes one field within a key.

    Without a `session_id`, the copy gets a random one.
    """

    step: int = Field(ge=0, le=MAX_NUMBER, strict=True)
    state: dict[str, Any] = Field(default_factory=dict)
    patch: list[Patch] = Field(default_factory=list, max_length=_MAX_PATCHES, fail_fast=True)
    session_id: str | None = None


@router.get("/history")
async def get_history(
    user: PathId, session: PathId, api: Api, limit: StepLimit = 20, cursor: Number = None
) -> Page[Step]:
    """The whole state after each step, newest first. For a long session, use `steps`."""
    return await read_steps(
        api.sessions, api.app.key(user, session), lambda steps: _page(steps.states(cursor, None), limit)
    )


@router.get("/steps")
async def get_steps(
    user: PathId,
    session: PathId,
    api: Api,
    limit: StepLimit = 20,
    cursor: Number = None,
    event: Number = None,
    turn: Number = None,
    items: Items = DEFAULT_MAX_ITEMS,
) -> Page[StepChanges]:
    """What each step changed, newest first.

    Given an event's `seq`, `event` starts at the step that it is in, and `turn` at the last step of its turn.
    """
    if event and turn:
        raise InvalidArgument("Give either event or turn.")

    async def read(steps: StepReader) -> Page[StepChanges]:
        before = cursor
        if event and not cursor:
            before = await steps.step_of_event(event) + 1
        elif turn and not cursor:
            before = await steps.last_step_of_turn(turn) + 1
        return await _page(steps.changes(before, items), limit)

    return await read_steps(api.sessions, api.app.key(user, session), read)


async def _page(steps: AsyncGenerator[S, None], limit: int) -> Page[S]:
    items: list[S] = []
    budget = PageBudget()
    async with aclosing(steps):
        async for step in steps:
            # With two steps at least, a page of states shows what one of them changed.
            if len(items) == limit or (budget.is_spent and len(items) > 1):
                return Page(items=items, next_cursor=str(items[-1].number))
            plain = await budget.add(jsonable(step))
            if "changes" in plain:
                plain["changes"] = {key: Change(**change) for key, change in plain["changes"].items()}
            items.append(type(step)(**plain))
    return Page(items=items, next_cursor=None)


@router.get("/steps/{number}")
async def get_step(
    user: PathId, session: PathId, number: StepNumber, api: Api, items: Items = DEFAULT_MAX_ITEMS
) -> Step:
    """The state after one step. `lengths` has the full length of each list or dict that `items` cut short."""

    async def read(steps: StepReader) -> Step:
        return await steps.step(await steps.record(number), items)

    return Step(**jsonable(await read_steps(api.sessions, api.app.key(user, session), read)))


@router.get("/steps/{number}/items")
async def get_items(
    user: PathId,
    session: PathId,
    number: StepNumber,
    key: str,
    api: Api,
    start: Annotated[int, Query(ge=-MAX_NUMBER, le=MAX_NUMBER)] = 0,
    limit: Limit = 100,
) -> Slice:
    """A part of the list or dict at `key` after a step. It may be short. A negative `start` counts from the end."""
    ids: Any = api.ids(user, session)
    budget = PageBudget()

    async def read(start: int, count: int) -> Slice:
        part = await api.sessions.get_items(
            **ids, key=key, step=number, start=start, limit=min(count, _ITEMS_PER_READ)
        )
        return Slice(await budget.add(jsonable(part.value)), part.start, part.length)

    page = await read(start, limit)
    stop = min(page.start + limit, page.length or 0)
    for position in range(page.start + _ITEMS_PER_READ, stop, _ITEMS_PER_READ):
        if budget.is_spent:
            break
        more = (await read(position, stop - position)).value
        (page.value.extend if isinstance(more, list) else page.value.update)(more)
    return page


@router.post("/fork", status_code=201)
async def fork(
    user: PathId, session: PathId, body: ForkRequest, api: Api, caller: CallerAccess, state: bool = True
) -> SessionDetail:
    """Copy a session as it was after a step. Resume the copy, or send it a message.

    With `state=false`, the reply's state is left empty.
    """
    caller.require_operator("fork: a fork can change the state and repeat effects")
    ids: Any = api.ids(user, session)
    schema = api.plan.schema
    edits = {key: schema.from_json(key, value) for key, value in body.state.items()}
    for patch in body.patch:
        if patch.key not in edits:
            stored = await api.sessions.get_items(**ids, key=patch.key, step=body.step, limit=None)
            edits[patch.key] = stored.value
        edits[patch.key] = patch.apply(edits[patch.key], schema.hints.get(patch.key, Any))
    copy = await api.sessions.fork_session(
        **ids, step=body.step, state=edits, new_session_id=body.session_id, max_items=None if state else 0
    )
    if not state:
        copy.state, copy.lengths = {}, {}
    return SessionDetail.of(copy)
