"""The state keys that a session shares with its front end."""

from typing import Any

from ag_ui import core

from plait.events import Event, ExecutionPhase, NodeExecutionMetadata
from plait.jsonable import full_json
from plait.server.backend import Backend
from plait.server.guards import Resent
from plait.sessions.blobs import Blobs, Tree
from plait.sessions.codec import Codec
from plait.sessions.head import Head
from plait.storage.base import SessionKey

_ABSENT = object()


class SharedState:
    """Keeps one request's client up to date. It loads only the shared keys, and only when they have changed."""

    def __init__(self, api: Backend, key: SessionKey, resent: Resent) -> None:
        allowed = api.options.front_end
        self._api, self._key, self._resent = api, key, resent
        self._keys = {*allowed.state, *allowed.writable_state}
        # The client's state. One that is no object can't be patched.
        self._client: dict[str, Any] = dict(resent.state) if isinstance(resent.state, dict) else {}
        self._needs_snapshot = not isinstance(resent.state, dict | None)
        self._sent = [key for key in allowed.writable_state if key in self._client]
        self._trees: dict[str, Tree] = {}
        # The shared keys that the session has had. A regenerated turn may take one away.
        self._stored: set[str] = set()
        self._is_stale = False

    async def edits(self, head: Head) -> dict[str, Any]:
        """The writable keys whose values the client has changed, as JSON.

        From now on, the client is sent these keys only if the session's values change.
        """
        stored = await self._load(head, self._sent)
        edits = {key: it for key in self._sent if (it := self._client[key]) != stored.get(key, _ABSENT)}
        self._resent.check_size(edits, "The edited state")
        return edits

    async def after(self, event: Event) -> list[core.BaseEvent]:
        """The changes that a node's event may have brought."""
        if (node := NodeExecutionMetadata.from_event(event)) is None:
            return []
        is_due = self._is_stale = self._is_stale or not self._keys.isdisjoint(event.actions.state_delta)
        # A node's writes reach the state when its step ends, which is before the next node starts.
        if node.phase == ExecutionPhase.START:
            self._is_stale = False
        return await self.changes() if is_due else []

    async def changes(self) -> list[core.BaseEvent]:
        """The event that gives the client the session's values, if it lacks any."""
        if not (self._keys and (row := await self._api.app.storage.read(self._key))):
            return []
        head = Head.load(row.head)
        loaded = await self._load(head, sorted(self._keys))
        gone = sorted((self._stored - head.state.keys()) & self._client.keys())
        for key in gone:
            del self._client[key]
            self._trees.pop(key, None)
        changed = {key: value for key, value in loaded.items() if value != self._client.get(key, _ABSENT)}
        self._client |= changed
        if self._needs_snapshot:
            self._needs_snapshot = False
            return [core.StateSnapshotEvent(snapshot=changed)]
        patch = [{"op": "add", "path": _pointer(key), "value": value} for key, value in changed.items()]
        patch += [{"op": "remove", "path": _pointer(key)} for key in gone]
        return [core.StateDeltaEvent.model_validate({"delta": patch})] if patch else []

    async def _load(self, head: Head, keys: list[str]) -> dict[str, Any]:
        """The values of those of `keys` that have changed since they were last loaded."""
        app, blobs = self._api.app, Blobs()
        self._stored |= self._keys & head.state.keys()
        trees = {key: head.state[key] for key in keys if key in head.state}
        trees = {key: tree for key, tree in trees.items() if tree != self._trees.get(key, _ABSENT)}
        await blobs.fetch(app.storage, self._key, trees.values())
        self._trees |= trees
        codec = Codec(app.program.allowed, blobs, lenient=True)
        return {key: full_json(codec.decode(tree)) for key, tree in trees.items()}


def _pointer(key: str) -> str:
    return "/" + key.replace("~", "~0").replace("/", "~1")
