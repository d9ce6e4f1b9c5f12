"""A turn begins in one commit, however long it takes to read what it needs."""

import asyncio

import pytest

from plait.errors import RunFailed, StorageError
from plait.runners import Runner
from plait.runners.runner import app_of
from plait.runtime.request import Submission
from plait.sessions import InMemorySessionService
from plait.types import as_content
from tests.support.graphs import agent_of, chain

IDS = {"user_id": "u", "session_id": "s"}


async def test_queued_message_outlasts_an_opening_that_is_cut_off_after_a_renewal(monkeypatch):
    async def echo(state, ctx):
        await ctx.once("work", lambda: 1)
        if state["user_input"] == "fail":
            raise ValueError("This leaves a journal for the next turn to read.")
        return {"last_response": state["user_input"]}

    sessions = InMemorySessionService()
    runner = Runner("app", agent_of(chain(echo)), sessions, lease_seconds=0.15)
    with pytest.raises(RunFailed):
        await runner.run("fail", **IDS)
    message = Submission(**IDS, message=as_content("queued"), if_busy="queue").checked()
    await app_of(runner).inbox("u", "s").enqueue(message, "key")
    commit, renewed = sessions._storage.commit, asyncio.Event()

    async def noting_commit(*args):
        await commit(*args)
        renewed.set()

    async def cut_off_after_a_renewal(*args):
        await renewed.wait()
        raise StorageError("The database went away.")

    with monkeypatch.context() as patch:
        patch.setattr(sessions._storage, "commit", noting_commit)
        patch.setattr(sessions._storage, "scan", cut_off_after_a_renewal)
        assert await runner.run_due() == []
    assert renewed.is_set()
    assert [result.text for result in await runner.run_due()] == ["queued"]
