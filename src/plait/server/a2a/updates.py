"""A turn's events as the updates of its task."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from a2a import types
from a2a.types import TaskState

from plait.errors import Unavailable
from plait.jsonable import jsonable
from plait.runtime.following import Follower
from plait.server.a2a.parts import text_part
from plait.server.a2a.tasks import Tasks, Turn
from plait.server.disclosure import remark

_WORKING = TaskState.TASK_STATE_WORKING


async def updates(
    tasks: Tasks, turn: Turn, follower: Follower, after: int
) -> AsyncGenerator[types.TaskStatusUpdateEvent | types.TaskArtifactUpdateEvent, None]:
    """What happens to a task after the event `after`, until it ends or needs input.

    What agents say on the way goes out in status messages. Only the answer is an artifact, since nobody
    knows beforehand which of a graph's texts that will be.
    """

    def update(status: types.TaskStatus) -> types.TaskStatusUpdateEvent:
        return types.TaskStatusUpdateEvent(task_id=turn.task_id, context_id=turn.session_id, status=status)

    streaming: set[tuple[str, str | None]] = set()
    async with aclosing(follower.events(after)) as events:
        async for event in events:
            speaker = event.author, event.branch
            if turn.is_replaced_by(event) or (turn.has(event) and event.outcome):
                task, _ = await tasks.read(turn)
                for artifact in task.artifacts:
                    yield types.TaskArtifactUpdateEvent(
                        task_id=task.id, context_id=task.context_id, artifact=artifact, last_chunk=True
                    )
                yield update(task.status)
                if task.status.state != _WORKING:
                    return
            elif turn.has(event) and (text := remark(event)):
                if event.partial:
                    streaming.add(speaker)
                elif speaker in streaming:
                    streaming.remove(speaker)
                    continue
                about = {"author": jsonable(event.author), "partial": event.partial}
                yield update(
                    turn.status(_WORKING, event, turn.message(event.id, [text_part(text)], metadata=about))
                )
    raise Unavailable(
        f"This server is stopping. The task {turn.task_id!r} is saved, and goes on when a server is back."
    )
