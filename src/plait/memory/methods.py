"""The methods that a store and its handles have in common."""

from __future__ import annotations

import builtins
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from plait.errors import InvalidArgument
from plait.memory import checks, edits
from plait.memory.backends.base import Connection
from plait.memory.engine import Engine
from plait.memory.results import (
    Added,
    Entry,
    Hit,
    IndexReport,
    LoggedEvent,
    Page,
    Scratch,
    SessionRecord,
    Version,
)
from plait.memory.scope import DEFAULT, PRIVATE, Caller, agent_of
from plait.memory.tables import activity, entries
from plait.memory.tables.entries import Record, new_id

if TYPE_CHECKING:
    from langgraph.store.base import BaseStore, TTLConfig


class MemoryMethods(ABC):
    _engine: Engine

    @abstractmethod
    def _caller(self) -> Caller:
        """The user, agent and session on whose behalf the running call is made."""

    @abstractmethod
    def _session_caller(self, agent_id: str | None) -> Caller:
        """The caller for a new session, bound to `agent_id` if that is given."""

    @abstractmethod
    def _enter(self, caller: Caller) -> Caller | None:
        """Make this caller's session the current one. Return the caller whose session it replaces, if any."""

    @abstractmethod
    def _leave(self) -> Caller: ...

    def _export_caller(self) -> Caller | None:
        """The caller whose data an export holds, or `None` for the whole store."""
        return self._caller()

    def _receipt_key(self, *call: object) -> str | None:
        """The idempotency key of a write, or `None` if this object's writes have none."""
        return None

    @abstractmethod
    async def close(self) -> None: ...

    async def __aenter__(self) -> Self:
        await self._engine.read(lambda db: None)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def add(
        self,
        content: str,
        title: str | None = None,
        tags: Iterable[str] | None = None,
        namespace: str | None = None,
        force_unsafe: bool = False,
        *,
        key: str | None = None,
    ) -> Added:
        """Remember a text, and return its `id` and `namespace`.

        It goes to `namespace`, else to the agent's private one, else to `default`. If the same title
        and text are there already, that entry gains the tags and its id is returned. If an entry there
        has this `key`, it is replaced, and its text goes to its `history`.
        """
        caller = self._caller()
        record = Record(
            user_id=caller.user,
            namespace=caller.destination(namespace),
            content=checks.safe_text(content, "The entry", force_unsafe),
            title=checks.safe_text(title, "The title", force_unsafe, checks.MAX_NAME) if title else None,
            tags=[checks.safe_text(tag, "A tag", force_unsafe) for tag in checks.tags(tags)],
            author=caller.agent or None,
            session_id=caller.session,
            note_key=None if key is None else checks.safe_text(key, "The key", force_unsafe, checks.MAX_NAME),
            origin=caller.origin,
        )
        if key and agent_of(record.namespace) and not caller.view_of(record.namespace):
            raise InvalidArgument(
                f"Agent {caller.agent!r} can't use a key in {record.namespace!r}: it would replace another "
                "agent's private entry. Leave out the key."
            )
        call = (record.namespace, record.digest, sorted(record.tags), *filter(None, [key]))
        receipt_key = self._receipt_key("add", *call)
        return await self._engine.call(lambda: edits.add(self._engine, caller, record, receipt_key))

    async def search(
        self,
        query: str,
        top_k: int = 10,
        namespace: str | None = None,
        tag_filter: str | Iterable[str] | None = None,
        include_shared: bool | None = None,
    ) -> builtins.list[Hit]:
        """The entries that best match a query, which is plain text with no operators.

        An agent searches its private namespace and, unless `include_shared` is false, `shared`. With no
        agent, `namespace` names what to search (commas between several); the default is all that is
        not private. `tag_filter` keeps the entries that have any of its tags.
        """
        view = self._caller().view(namespace, include_shared)
        text, count, tags = checks.query(query), checks.count(top_k, "top_k"), checks.tags(tag_filter)
        if not text:
            return []
        found = await self._engine.call(lambda: self._engine.searcher.search(view, text, count, tags))
        return [{**record.entry(), "score": score, "rank": n} for n, (record, score) in enumerate(found, 1)]

    async def list(
        self,
        *,
        namespace: str | None = None,
        tag_filter: str | Iterable[str] | None = None,
        include_shared: bool | None = None,
        limit: int = 100,
        cursor: str | None = None,
    ) -> Page[Entry]:
        """A page of the entries that `search` covers with the same arguments, newest first."""
        view, tags = self._caller().view(namespace, include_shared), checks.tags(tag_filter)
        before, limit = checks.position(cursor), checks.count(limit, "limit")
        found = await self._engine.read(lambda db: entries.latest(db, view, tags, before, limit + 1))
        return activity.page([(record.seq, record.entry()) for record in found], limit)

    async def get(self, id: str) -> Entry | None:
        """An entry, or `None` if there is none that `search` would cover."""
        caller, id = self._caller(), checks.text(id, "The id")
        record = await self._engine.read(lambda db: edits.get(db, caller, id))
        return record.entry() if record else None

    async def update(
        self, id: str, content: str, *, force_unsafe: bool = False, expected: str | None = None
    ) -> Entry:
        """Replace an entry's text. The old text goes to its `history`.

        `expected` is the text that you read. If the entry has another by now, this raises `EntryChanged`.
        """
        caller, id = self._caller(), checks.text(id, "The id")
        content = checks.safe_text(content, "The entry", force_unsafe)
        if expected is not None:
            checks.text(expected, "The expected text", checks.MAX_VALUE)
        record = await self._engine.call(lambda: edits.update(self._engine, caller, id, content, expected))
        return record.entry()

    async def history(self, id: str) -> builtins.list[Version]:
        """An entry's earlier texts, oldest first: each a `content`, `replaced_at` and `replaced_by`."""
        caller, id = self._caller(), checks.text(id, "The id")

        def read(db: Connection) -> builtins.list[Version]:
            record = edits.get(db, caller, id)
            texts = entries.earlier_texts(db, [record])[record.seq] if record else []
            return [
                Version(content=text.content, replaced_at=text.replaced_at, replaced_by=text.replaced_by)
                for text in texts
            ]

        return await self._engine.read(read)

    async def delete(self, id: str) -> bool:
        """Remove an entry and its history for good. False if there is none that this caller may change."""
        caller, id = self._caller(), checks.text(id, "The id")
        return await self._engine.write(
            caller.user, lambda db: edits.delete(db, caller, edits.get(db, caller, id))
        )

    async def index(
        self,
        path: str | os.PathLike[str],
        recursive: bool = True,
        namespace: str | None = None,
        *,
        force_unsafe: bool = False,
        progress: Callable[[int, int], object] | None = None,
    ) -> IndexReport:
        """Keep a folder's text, Markdown, PDF, DOCX and HTML files, or one file, as chunks. Redo only changes.

        Returns the number of `files`, of chunks `added`, `unchanged` and `removed`, and the `path` and
        `reason` of each file that was `skipped`. `progress` gets the files done and their total.
        """
        from plait.memory.documents.indexer import Indexer

        caller = self._caller()
        indexer = Indexer(self._engine, caller, caller.destination(namespace), force_unsafe)
        files = await self._engine.call(partial(indexer.scan, checks.path(path), recursive))
        for done, file in enumerate(files, 1):
            await self._engine.call(partial(indexer.index, file))
            if progress:
                progress(done, len(files))
        return await self._engine.call(indexer.finish)

    async def export(self, folder: str | os.PathLike[str]) -> int:
        """Write Markdown files in place of any earlier export there, and return the number of entries.

        A handle, or a store bound to an agent, exports what it sees. An unbound store exports everything.
        """
        from plait.memory.export.transfer import export

        return await self._engine.call(
            partial(export, self._engine, self._export_caller(), checks.path(folder))
        )

    def as_langgraph_store(self, *, ttl: TTLConfig | None = None, force_unsafe: bool = False) -> BaseStore:
        """The same entries, within the same scope, as a LangGraph store. `("a", "b")` is namespace `a/b`."""
        from plait.memory.langgraph_store.store import LangGraphStore

        return LangGraphStore(lambda: self._engine, self._caller, ttl, force_unsafe)

    async def start_agent_session(self, agent_id: str, *, namespace: str | None = None) -> str:
        """Record a session and act as this agent from here on. Returns the session's id.

        `namespace` only labels the record: the agent's entries still go to its private namespace.
        """
        caller = self._session_caller(checks.agent_id(agent_id))
        return await self._start(caller, agent_id, PRIVATE + agent_id if namespace is None else namespace)

    async def start_session(self, agent_id: str | None = None, namespace: str = DEFAULT) -> str:
        """Record a session, with `agent_id` and `namespace` as labels, and return its id.

        This binds no agent. For private memory, use `start_agent_session`.
        """
        caller = self._session_caller(None)
        label = caller.agent or DEFAULT if agent_id is None else checks.agent_id(agent_id)
        return await self._start(caller, label, namespace)

    async def _start(self, caller: Caller, agent_id: str, namespace: str) -> str:
        session, label = new_id(), checks.namespace(namespace)
        caller = replace(caller, session=session)
        await self._engine.write(caller.user, lambda db: activity.open_session(db, caller, agent_id, label))
        if replaced := self._enter(caller):
            await self._end(replaced, None)
        return session

    async def end_session(
        self, summary: str | None = None, *, force_unsafe: bool = False
    ) -> SessionRecord | None:
        """End the session, and with it a store's binding to an agent. Returns its record, if one was open."""
        summary = checks.safe_text(summary, "The summary", force_unsafe) if summary else None
        return await self._end(self._leave(), summary)

    async def _end(self, caller: Caller, summary: str | None) -> SessionRecord | None:
        if caller.session is None:
            return None
        return await self._engine.write(caller.user, lambda db: activity.close_session(db, caller, summary))

    async def sessions(self, *, limit: int = 100, cursor: str | None = None) -> Page[SessionRecord]:
        """A page of this agent's and user's recorded sessions, newest first."""
        caller, before, limit = self._caller(), checks.position(cursor), checks.count(limit, "limit")
        rest = "AND seq < ? ORDER BY seq DESC LIMIT ?"
        found = await self._engine.read(lambda db: activity.sessions(db, caller, rest, before, limit + 1))
        return activity.page(found, limit)

    async def log_event(self, event_type: str, content: str, *, force_unsafe: bool = False) -> str:
        """Record what happened, in the open session if there is one, and return the event's id."""
        caller, kind = self._caller(), checks.text(event_type, "The event type")
        content = checks.safe_text(content, "The event", force_unsafe)
        key = self._receipt_key("event", kind, content)
        return await self._engine.write(
            caller.user,
            lambda db: activity.once(db, caller, key, lambda: activity.log_event(db, caller, kind, content)),
        )

    async def events(
        self, session_id: str | None = None, *, limit: int = 100, cursor: str | None = None
    ) -> Page[LoggedEvent]:
        """A page of this agent's and user's events, of one session or of all, newest first."""
        caller, before, limit = self._caller(), checks.position(cursor), checks.count(limit, "limit")
        session = None if session_id is None else checks.text(session_id, "The session id")
        return await self._engine.read(lambda db: activity.events(db, caller, session, before, limit))

    async def scratch_set(
        self, key: str, value: Any, ttl_seconds: float | None = None, *, force_unsafe: bool = False
    ) -> None:
        """Keep a JSON value under a key, for this agent and user alone. It is never searched."""
        caller, key = self._caller(), checks.text(key, "The key")
        encoded = checks.as_json(value, "The value", force_unsafe)
        seconds = None if ttl_seconds is None else checks.lifetime(ttl_seconds, "ttl_seconds")
        await self._engine.write(
            caller.user, lambda db: activity.set_scratch(db, caller, key, encoded, seconds)
        )

    async def scratch_get(self, key: str) -> Any:
        """The value under a key, or `None` if there is none or it has expired."""
        caller, key = self._caller(), checks.text(key, "The key")
        found = await self._engine.read(lambda db: activity.scratch(db, caller, key))
        return found[0]["value"] if found else None

    async def scratch_list(self) -> builtins.list[Scratch]:
        """Each `key` with its `value` and `expires_at`, in the order of the keys."""
        caller = self._caller()
        return await self._engine.read(lambda db: activity.scratch(db, caller))

    async def scratch_delete(self, key: str) -> bool:
        """Remove a key. False if there was none."""
        caller, key = self._caller(), checks.text(key, "The key")
        return await self._engine.write(caller.user, lambda db: activity.delete_scratch(db, caller, key))
