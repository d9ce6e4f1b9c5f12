"""Reads and forks take no lease, so a prune or a delete may come between any two of their queries."""

import itertools

import pytest

from plait.errors import InvalidArgument, SessionNotFound
from plait.events import new_id
from plait.sessions import SessionService
from tests.support.graphs import IDS, App, chain

KEY = {"app_name": "app", **IDS}


async def write(state):
    return {"last_response": new_id() * 9, "node_responses": {new_id(): new_id() * 9}}


class Interrupted:
    """A storage that lets something else happen before one of its reads."""

    def __init__(self, storage, number, action):
        self.storage, self.left, self.action = storage, number, action

    def __getattr__(self, name):
        async def read(*arguments):
            self.left -= 1
            if self.left == 0:
                await self.action()
            return await getattr(self.storage, name)(*arguments)

        return read if name in ("read", "get", "events") else getattr(self.storage, name)


async def turn_and_prune(app):
    await app.run()
    await app.service.prune(keep_steps=1, session_id="s")


async def delete(app):
    await app.service.delete_session(**KEY)


async def fork(service):
    try:
        made = await service.fork_session(**KEY, step=2, new_session_id="fork")
    except InvalidArgument as error:
        if not (isinstance(error, SessionNotFound) or "pruned" in str(error)):
            raise
        assert await service.get_session(**KEY | {"session_id": "fork"}) is None
    else:
        whole = await service.get_session(**KEY | {"session_id": made.id})
        assert (len(whole.events), len(whole.state["node_responses"])) == (3, 1)


async def read_session(service):
    session = await service.get_session(**KEY)
    assert session is None or len(session.events) == session.event_count == 4 * len(
        session.state["node_responses"]
    )


async def read_events(service):
    assert len(await service.get_events(**KEY)) in (0, 4, 8)


async def read_history(service):
    try:
        assert [step.number for step in await service.get_history(**KEY)] in ([2, 1], [4])
    except SessionNotFound:
        assert await service.get_session(**KEY) is None


@pytest.mark.parametrize("upkeep", [turn_and_prune, delete])
@pytest.mark.parametrize("read", [fork, read_session, read_events, read_history])
async def test_read_that_races_upkeep_is_whole_or_clearly_refused(read, upkeep):
    for number in itertools.count(1):
        app = App(chain(write))
        await app.run()
        storage = Interrupted(app.service._storage, number, lambda app=app: upkeep(app))
        await read(SessionService(storage))
        if storage.left > 0:
            break
    assert number > 2
