"""The store, and its handles with a fixed identity."""

import hashlib
import json
import os
from collections import Counter
from dataclasses import replace
from typing import Literal

from plait.errors import InvalidArgument
from plait.memory import checks, embedders, forgetting, learned
from plait.memory.backends import backend_at
from plait.memory.bindings import Bindings
from plait.memory.embedders import Embedder
from plait.memory.engine import Engine, GuardedEngine
from plait.memory.methods import MemoryMethods
from plait.memory.results import Entry, Origin, Owner, Page
from plait.memory.scope import NOBODY, Caller
from plait.memory.tables import maintenance


class AgentMemory(MemoryMethods):
    """One agent's and user's memory, from `MemoryStore.for_agent` or `MemoryStore.unbound`.

    Its identity is fixed: it neither makes nor inherits a binding. A session that it starts is its own.
    """

    def __init__(self, engine: Engine, caller: Caller, prefix: str | None = None) -> None:
        self._engine = engine
        self._fixed = caller
        self._prefix = prefix
        self._calls: Counter[str] = Counter()

    @property
    def agent_id(self) -> str | None:
        """The agent whose memory this is."""
        return self._fixed.agent or None

    @property
    def user_id(self) -> str | None:
        """The user whose memory this is."""
        return self._fixed.user or None

    @property
    def session_id(self) -> str | None:
        """The session that this handle has open."""
        return self._fixed.session

    def with_idempotency(self, prefix: str) -> "AgentMemory":
        """A handle for work that may run again. Make a new one, with the same prefix, for each attempt.

        An `add` or `log_event` that an earlier attempt made with the same arguments, for this prefix, agent
        and user, stores nothing and gets the first result, even if the entry was changed or deleted since.
        """
        return AgentMemory(self._engine, self._fixed, checks.text(prefix, "The prefix", checks.MAX_CONTENT))

    async def close(self) -> None:
        """End this handle's session, if it has one. The store stays open."""
        await self.end_session()

    def _within_run(self, origin: Origin) -> "AgentMemory":
        """A handle whose writes have this origin."""
        return AgentMemory(self._engine, replace(self._fixed, origin=origin), self._prefix)

    async def _guard_against_erasure(self) -> None:
        """Make this handle's later writes raise `ErasedMeanwhile` if any user is erased from now on.

        Call it again to accept the erasures so far.
        """
        self._engine = GuardedEngine(self._engine, await self._engine.read(maintenance.erasures))

    async def _search_related(self, message: str, top_k: int) -> list[Entry]:
        """The best of the entries that are related to a message. For small talk there are none."""
        view, text = self._fixed.view(), checks.query(message)
        if not text:
            return []
        found = await self._engine.call(
            lambda: self._engine.searcher.search(view, text, top_k, [], related_only=True)
        )
        return [record.entry() for record, _ in found]

    async def _similar_notes(self, message: str, sent_at: float, namespace: str | None) -> list[learned.Note]:
        """The notes that a fact learned from this message may replace."""
        where, text = self._fixed.destination(namespace), checks.query(message)
        return await self._engine.call(
            lambda: learned.similar_notes(self._engine, self._fixed, where, text, sent_at)
        )

    async def _store_facts(
        self, facts: list[learned.Fact], namespace: str | None, gist: learned.Gist
    ) -> list[str]:
        where, key = self._fixed.destination(namespace), self._receipt_key("learn")
        return await self._engine.call(
            lambda: learned.store_facts(self._engine, self._fixed, where, facts, gist, key)
        )

    def _caller(self) -> Caller:
        return self._fixed

    def _session_caller(self, agent_id: str | None) -> Caller:
        if agent_id not in (None, self._fixed.agent):
            raise InvalidArgument(
                f"A handle's identity is fixed, so it can't act as {agent_id!r}. Use the store's for_agent()."
            )
        return self._fixed

    def _enter(self, caller: Caller) -> Caller:
        replaced, self._fixed = self._fixed, caller
        return replaced

    def _leave(self) -> Caller:
        return self._enter(replace(self._fixed, session=None))

    def _receipt_key(self, *call: object) -> str | None:
        if self._prefix is None:
            return None
        # Keyed by arguments, not by position: a retry may skip a call, which would shift the later ones.
        name = hashlib.sha256(json.dumps([self._prefix, *call]).encode()).hexdigest()[:32]
        self._calls[name] += 1
        return f"{name}.{self._calls[name]}"


class MemoryStore(MemoryMethods):
    """Agents' private and shared memory. It connects on first use, and works from any event loop.

    `location` is a SQLite file's path, a `sqlite:///` or `postgresql://` URL, or `":memory:"` for a store
    that is not saved. `None` means `$PLAIT_MEMORY`, else `.plait/memory.db`, as on the command line.

    `embedder` is `"auto"` (what `$PLAIT_EMBEDDER` names, else the local model if its extra is installed),
    `None` (keywords alone), an `OpenAIEmbedder` or a LangChain `Embeddings`.
    """

    def __init__(
        self,
        location: str | os.PathLike[str] | None = None,
        embedder: Embedder | Literal["auto"] | None = "auto",
    ) -> None:
        self._engine = Engine(backend_at(location), embedders.choose(embedder))
        self._bindings = Bindings()

    @property
    def agent_id(self) -> str | None:
        """The agent that the running task is bound to."""
        return self._bindings.peek().agent or None

    @property
    def session_id(self) -> str | None:
        """The session that the running task is in."""
        return self._bindings.peek().session

    def for_agent(self, agent_id: str, user_id: str | None = None) -> AgentMemory:
        """A cheap handle on one agent's memory: of one user, or of no user."""
        return AgentMemory(self._engine, Caller(_user(user_id), checks.agent_id(agent_id)))

    def unbound(self, user_id: str | None = None) -> AgentMemory:
        """A handle with no agent, whatever sessions are open: for documents, and for operators."""
        return AgentMemory(self._engine, Caller(_user(user_id)))

    async def owners(
        self,
        user_id: str | None = None,
        *,
        matching: str | None = None,
        limit: int = 100,
        cursor: str | None = None,
    ) -> Page[Owner]:
        """A page of who has entries, of all users, of one, or of those with `matching` in their id.

        Each item has `user_id`, `namespace`, `agent_id` (for a private one) and the number of `entries`.
        """
        user, limit = _user(user_id) or None, checks.count(limit, "limit")
        part = checks.text(matching, "The part of a user id") if matching else None
        return await self._engine.read(lambda db: maintenance.owners(db, user, part, cursor, limit))

    async def erase_user(self, user_id: str) -> int:
        """Delete all that the store has of a user, and return the number of entries. Then `compact`."""
        user = checks.user_id(user_id)
        return await self._engine.write(user, lambda db: maintenance.erase_user(db, user))

    async def forget_conversation(self, *, app_name: str, user_id: str, session_id: str) -> int:
        """Remove what a conversation's runs wrote, history included, and restore what they replaced.

        A text that another conversation also said stays, and so does a later change. Returns the number of
        entries that the conversation had a part in.
        """
        user = checks.user_id(user_id)
        names = checks.text(app_name, "The app name"), checks.text(session_id, "The session id")
        return await self._engine.write(user, lambda db: forgetting.forget_conversation(db, user, *names))

    async def import_from(self, folder: str | os.PathLike[str]) -> int:
        """Add what an export has and this store lacks, each for its owner. Returns the entries added."""
        from plait.memory.export.transfer import import_from

        path = checks.path(folder)
        return await self._engine.call(lambda: import_from(self._engine, path))

    async def compact(self) -> None:
        """Rewrite the database's files without what was deleted or has expired. Writers wait meanwhile."""
        await self._engine.call(lambda: maintenance.compact(self._engine.backend))

    async def close(self) -> None:
        """End the open sessions, and let go of connections and threads. The store may be used again."""
        try:
            for caller in self._bindings.release_all():
                await self._end(caller, None)
        finally:
            await self._engine.close()

    def _caller(self) -> Caller:
        return self._bindings.current()

    def _export_caller(self) -> Caller | None:
        caller = self._caller()
        return caller if caller.agent else None

    def _session_caller(self, agent_id: str | None) -> Caller:
        return Caller(agent=agent_id or NOBODY)

    def _enter(self, caller: Caller) -> Caller | None:
        return self._bindings.bind(caller)

    def _leave(self) -> Caller:
        return self._bindings.release()


def _user(user_id: str | None) -> str:
    return NOBODY if user_id is None else checks.user_id(user_id)
