"""The checkpointer as a user's LangGraph graph needs it: for the graphs within its nodes too, sync or async."""

import asyncio
from collections.abc import Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import ChannelVersions, Checkpoint, CheckpointMetadata, CheckpointTuple

from plait.graph.engine.checkpointer import Checkpointer, config_at
from plait.graph.engine.checkpoints import Checkpoints
from plait.sessions.blobs import digest

T = TypeVar("T")

_LATEST = "latest"


class SubgraphCheckpointer(Checkpointer):
    """`outermost` has the graph's own checkpoint. Those of its subgraphs go in the journal beneath it.

    A subgraph keeps all of them, since a `DeltaChannel` is rebuilt from the writes of earlier ones.
    """

    def __init__(self, outermost: Checkpoints) -> None:
        super().__init__()
        self._outermost, self._writer = outermost, outermost.writer
        # Subgraphs that were invoked synchronously on the event loop, which then can't store anything.
        self._blocking: set[str] = set()

    def _path(self, config: RunnableConfig) -> str:
        return f"{self._outermost.path}/~{digest(_namespace(config))}"

    def _at(self, config: RunnableConfig, checkpoint_id: str) -> Checkpoints:
        path, codec = f"{self._path(config)}/{checkpoint_id}", self._outermost.values.codec
        return Checkpoints(self._writer, codec, path=path, namespace=_namespace(config))

    def _checkpoints(self, config: RunnableConfig | None) -> AbstractAsyncContextManager[Checkpoints]:
        if not (config and _namespace(config)):
            return nullcontext(self._outermost)
        latest: Any = self._writer.journal.at(self._path(config)).get(_LATEST)
        return nullcontext(self._at(config, config["configurable"].get("checkpoint_id") or latest))

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await self._on_loop(config, super().aget_tuple(config))

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        if not _namespace(config):
            return await super().aput(config, checkpoint, metadata, new_versions)

        async def save() -> None:
            parent = config["configurable"].get("checkpoint_id")
            self._at(config, checkpoint["id"]).save(checkpoint, metadata, new_versions, parent)
            self._writer.journal.put(self._path(config), _LATEST, checkpoint["id"])
            await self._writer.commit()

        await self._on_loop(config, save())
        return config_at(config, _namespace(config), checkpoint["id"])

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        await self._on_loop(config, super().aput_writes(config, writes, task_id, task_path))

    # A sync subgraph calls these from threads that have no event loop. Only its first call may be on the loop.

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return asyncio.run(self.aget_tuple(config))
        self._blocking.add(_namespace(config))
        return None

    def put(self, *args: Any, **kwargs: Any) -> RunnableConfig:
        return asyncio.run(self.aput(*args, **kwargs))

    def put_writes(self, *args: Any, **kwargs: Any) -> None:
        asyncio.run(self.aput_writes(*args, **kwargs))

    async def _on_loop(self, config: RunnableConfig, work: Coroutine[Any, Any, T]) -> T | None:
        """Only the run's own event loop may touch its journal."""
        if self._writer.closed.done() or _namespace(config).startswith(tuple(self._blocking)):
            work.close()
            return None
        if asyncio.get_running_loop() is self._writer.loop:
            return await work
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._writer.loop))


def _namespace(config: RunnableConfig) -> str:
    return str(config["configurable"].get("checkpoint_ns", ""))
