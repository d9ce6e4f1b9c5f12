"""Routes for memory, seen as one user's and one agent's."""

from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query
from pydantic import BaseModel, Field

from plait.errors import InvalidArgument
from plait.memory import AgentMemory, Entry, EntryChanged, MemoryStore
from plait.memory.checks import MAX_RESULTS, position
from plait.server.access import Access, CallerAccess, PathId
from plait.server.backend import Api
from plait.server.bodies import Body, Limit, Page

router = APIRouter(prefix="/memory", tags=["memory"])


class MemoryOwner(BaseModel):
    user_id: str | None
    agent_id: str | None
    namespace: str
    entries: int


class MemoryOrigin(BaseModel):
    """The turn that wrote an entry's text, and the user's words if it was learned from them."""

    app_name: str
    session_id: str
    invocation_id: str
    quote: str | None


class MemoryEntry(BaseModel):
    """Only the results of a search have a `score` and a `rank`."""

    id: str
    content: str
    title: str | None
    tags: list[str]
    namespace: str
    user_id: str | None
    author: str | None
    session_id: str | None
    source: str | None
    line: int | None
    value: dict[str, Any] | None
    key: str | None
    origin: MemoryOrigin | None
    created_at: str
    updated_at: str
    score: float | None = None
    rank: int | None = None


class MemoryVersion(BaseModel):
    """An earlier text of an entry. `replaced_by` is an agent, or null."""

    content: str
    replaced_at: str
    replaced_by: str | None


class Edit(Body):
    """`expected` is the text that was read. If the entry has another by now, the edit is refused with 409."""

    content: str
    expected: str | None = None


class NewEntry(Body):
    """Without a `namespace`, the entry goes to the agent's private one, else to `default`."""

    content: str
    title: str | None = None
    tags: list[str] = Field(default_factory=list, fail_fast=True)
    namespace: str | None = None
    key: str | None = None


class Added(BaseModel):
    id: str
    namespace: str


class Forgotten(BaseModel):
    """How many entries the conversation had a part in."""

    entries: int


async def _store(api: Api) -> MemoryStore:
    if api.runner.memory is None:
        raise HTTPException(404, "This app has no memory. Give its Runner one.")
    return api.runner.memory


Store = Annotated[MemoryStore, Depends(_store)]


@dataclass(frozen=True, slots=True)
class _Viewer:
    memory: AgentMemory
    caller: Access

    def may_see(self, entry: Entry) -> bool:
        # Entries that are common to all users are for the agents, and may be internal.
        return self.caller.user_id in (None, entry["user_id"])

    async def entry(self, id: str) -> Entry:
        entry = await self.memory.get(id)
        if entry is None or not self.may_see(entry):
            raise HTTPException(404, f"There is no entry {id!r} in this agent's and user's memory.")
        return entry


async def _viewer(
    store: Store, caller: CallerAccess, user: str | None = None, agent: str | None = None
) -> _Viewer:
    user = caller.narrow(user)
    return _Viewer(store.unbound(user) if agent is None else store.for_agent(agent, user), caller)


Viewer = Annotated[_Viewer, Depends(_viewer)]


@router.get("/owners")
async def list_owners(
    store: Store,
    caller: CallerAccess,
    user: str | None = None,
    q: str | None = None,
    limit: Limit = 100,
    cursor: str | None = None,
) -> Page[MemoryOwner]:
    """Which users, agents and namespaces have entries. `q` is a part of a user's id."""
    return Page[MemoryOwner].model_validate(
        await store.owners(caller.narrow(user), matching=q, limit=limit, cursor=cursor)
    )


@router.get("/entries")
async def list_entries(
    viewer: Viewer,
    q: str | None = None,
    namespace: str | None = None,
    tag: Annotated[list[str] | None, Query()] = None,
    include_shared: bool | None = None,
    limit: Limit = 100,
    cursor: str | None = None,
) -> Page[MemoryEntry]:
    """The entries that `agent` sees for `user`, newest first, or with `q` the best 1,000 matches."""
    memory = viewer.memory
    if memory.agent_id and namespace is not None:
        raise InvalidArgument("Give an agent or a namespace, not both: an agent reads its own and 'shared'.")
    if q:
        start = 0 if cursor is None else position(cursor)
        end = start + limit
        # Entries that are hidden from a user must not crowd out their own.
        count = min(end + 1, MAX_RESULTS) if viewer.caller.user_id is None else MAX_RESULTS
        hits = [*filter(viewer.may_see, await memory.search(q, count, namespace, tag, include_shared))]
        ranked = enumerate(hits[start:end], start + 1)
        best = [MemoryEntry.model_validate({**hit, "rank": rank}) for rank, hit in ranked]
        return Page(items=best, next_cursor=str(end) if len(hits) > end else None)
    page = await memory.list(
        namespace=namespace, tag_filter=tag, include_shared=include_shared, limit=limit, cursor=cursor
    )
    items = [MemoryEntry.model_validate(entry) for entry in page["items"] if viewer.may_see(entry)]
    return Page(items=items, next_cursor=page["next_cursor"])


@router.post("/entries", status_code=201)
async def add_entry(viewer: Viewer, body: NewEntry) -> Added:
    """Remember a text. If the same one is there already, this gives its id. A `key` replaces its entry."""
    return Added(**await viewer.memory.add(body.content, body.title, body.tags, body.namespace, key=body.key))


@router.get("/entries/{id}")
async def get_entry(id: PathId, viewer: Viewer) -> MemoryEntry:
    """One entry, as it is now."""
    return MemoryEntry.model_validate(await viewer.entry(id))


@router.get("/entries/{id}/history")
async def get_entry_history(id: PathId, viewer: Viewer) -> Page[MemoryVersion]:
    """An entry's earlier texts, oldest first."""
    await viewer.entry(id)
    return Page(items=[MemoryVersion(**each) for each in await viewer.memory.history(id)], next_cursor=None)


@router.patch("/entries/{id}")
async def edit_entry(id: PathId, viewer: Viewer, body: Edit) -> MemoryEntry:
    """Replace an entry's text."""
    await viewer.entry(id)
    try:
        entry = await viewer.memory.update(id, body.content, expected=body.expected)
    except EntryChanged as error:
        raise HTTPException(409, str(error)) from None
    return MemoryEntry.model_validate(entry)


@router.delete("/entries/{id}", status_code=204)
async def delete_entry(id: PathId, viewer: Viewer) -> None:
    """Remove an entry and its history for good."""
    if (await viewer.entry(id))["user_id"] != viewer.memory.user_id:
        raise InvalidArgument(f"Entry {id!r} is common to all users. To delete it, leave out the user.")
    await viewer.memory.delete(id)


@router.delete("/conversations/{session}")
async def forget_conversation(
    session: PathId, api: Api, store: Store, caller: CallerAccess, user: str | None = None
) -> Forgotten:
    """Remove what a session of this app wrote to memory, and restore what it replaced. The session stays."""
    if (user := caller.narrow(user)) is None:
        raise InvalidArgument("Name the conversation's user, with ?user=.")
    count = await store.forget_conversation(app_name=api.runner.app_name, user_id=user, session_id=session)
    return Forgotten(entries=count)
