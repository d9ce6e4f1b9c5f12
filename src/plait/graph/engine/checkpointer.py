"""LangGraph's view of a session's checkpoints. One checkpointer serves every backend."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)

from plait.errors import InvalidArgument
from plait.graph.engine.checkpoints import Checkpoints, for_langgraph
from plait.graph.engine.sends import hide_timeouts
from plait.sessions.leases import Leases
from plait.sessions.records import SENDS, Record
from plait.storage.base import SessionKey

# The key of a run's `Checkpoints` in LangGraph's `configurable`.
CHECKPOINTS = "__plait_checkpoints"
# What a run gives LangGraph as its `thread_id`.
RUN = "__plait_run"


class Checkpointer(BaseCheckpointSaver[int]):
    """A run brings its own `Checkpoints`, under the lease that it holds.

    Any other call takes the lease for as long as it lasts, on the session of `owner`, an app and a
    user, that has LangGraph's `thread_id` for its id.
    """

    def __init__(self, leases: Leases | None = None, owner: tuple[str, str] = ("", "")) -> None:
        super().__init__()
        self._leases, self._owner = leases, owner

    def _sessions(self) -> Leases:
        if self._leases is None:
            raise InvalidArgument("Run a compiled graph through GraphAgent and Runner.")
        return self._leases

    def _checkpoints(self, config: RunnableConfig | None) -> AbstractAsyncContextManager[Checkpoints]:
        settings = (config or {}).get("configurable", {})
        if CHECKPOINTS in settings:
            return nullcontext(settings[CHECKPOINTS])
        if "thread_id" not in settings:
            raise InvalidArgument("The checkpointer needs a thread_id.")
        return self._leased(settings)

    @asynccontextmanager
    async def _leased(self, settings: dict[str, Any]) -> AsyncIterator[Checkpoints]:
        key = SessionKey(*self._owner, str(settings["thread_id"]))
        async with self._sessions().hold(key, create=True) as writer:
            await writer.load_journal()
            yield Checkpoints(writer, writer.codec, namespace=settings.get("checkpoint_ns", ""))
            await writer.release()

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        if _is_users_graph(config):
            return None
        async with self._checkpoints(config) as checkpoints:
            await checkpoints.load(config["configurable"].get("checkpoint_id"))
            return (
                _as_tuple(config, checkpoints, checkpoints.record, checkpoints.channels)
                if checkpoints.record
                else None
            )

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        found: list[CheckpointTuple] = []
        config = config or {}
        if _is_users_graph(config):
            return
        async with self._checkpoints(config) as checkpoints:
            settings = config["configurable"]
            async for record in checkpoints.records():
                if len(found) == limit:
                    break
                if (
                    settings.get("checkpoint_ns") in (None, record["namespace"])
                    and settings.get("checkpoint_id") in (None, record["id"])
                    and (before is None or record["id"] < before["configurable"]["checkpoint_id"])
                    and all(record["metadata"].get(key) == value for key, value in (filter or {}).items())
                ):
                    found.append(
                        _as_tuple(config, checkpoints, record, await checkpoints.decode(record["values"]))
                    )
        for checkpoint in found:
            yield checkpoint

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        if _is_users_graph(config):
            return config_at(config, config["configurable"]["checkpoint_ns"], checkpoint["id"])
        parent = config["configurable"].get("checkpoint_id")
        async with self._checkpoints(config) as checkpoints:
            if parent:
                await checkpoints.load(parent)
            await checkpoints.advance(checkpoint, metadata, new_versions, parent)
            return config_at(config, checkpoints.namespace, checkpoint["id"])

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        if _is_users_graph(config):
            return
        checkpoint_id = config["configurable"]["checkpoint_id"]
        async with self._checkpoints(config) as checkpoints:
            if checkpoints.needs_writes(task_id) and await checkpoints.load(checkpoint_id):
                checkpoints.save_writes(checkpoint_id, task_id, writes)
                checkpoints.writer.commit_in_background()

    async def adelete_thread(self, thread_id: str) -> None:
        await self._sessions().storage.delete(SessionKey(*self._owner, thread_id))


def _is_users_graph(config: RunnableConfig) -> bool:
    """Whether a user's node or tool calls a LangGraph graph, which inherits this checkpointer. It stores nothing."""
    settings = config.get("configurable", {})
    return bool(settings.get("checkpoint_ns")) and (
        CHECKPOINTS in settings or settings.get("thread_id") == RUN
    )


def config_at(config: RunnableConfig, namespace: str, checkpoint_id: str) -> RunnableConfig:
    thread_id = config["configurable"]["thread_id"]
    return {
        "configurable": {"thread_id": thread_id, "checkpoint_ns": namespace, "checkpoint_id": checkpoint_id}
    }


def _as_tuple(
    config: RunnableConfig, checkpoints: Checkpoints, record: Record, values: dict[str, Any]
) -> CheckpointTuple:
    checkpoint = for_langgraph(record, values)
    if values.get(SENDS):
        checkpoint["channel_values"][SENDS] = hide_timeouts(values[SENDS])
    namespace = record["namespace"]
    return CheckpointTuple(
        config=config_at(config, namespace, record["id"]),
        checkpoint=checkpoint,
        metadata=record["metadata"],
        parent_config=config_at(config, namespace, record["parent"]) if record["parent"] else None,
        pending_writes=[
            (task, channel, hide_timeouts([value])[0] if channel == SENDS else value)
            for task, channel, value in checkpoints.writes(record)
        ],
    )
