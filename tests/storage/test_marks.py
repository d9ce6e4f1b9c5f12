"""The indexes of marks, on every backend."""

import asyncio
import random
import sqlite3
from contextlib import closing

import pytest

from plait.errors import InvalidArgument, LeaseLost
from plait.storage.base import Batch, Mark, SessionKey
from tests.support.storages import KEY, lapsed, lease_on, save


async def every_mark(storage, app, index, **arguments):
    found, cursor = await storage.marked(app, index, **arguments)
    while cursor:
        page, cursor = await storage.marked(app, index, cursor=cursor, **arguments)
        assert page
        found += page
    return found


async def test_random_changes_list_as_they_do_in_a_dict(storage):
    rng = random.Random(1)
    keys = [SessionKey(app, "é ", id) for app in ("app", "App") for id in ("s", "\x01s", "\x01")]
    names, indexes = ["a", "A", "a ", "%'\\", "n" * 128], ["due", "Due", "due ", "~" * 128]
    times = [0, -0.0, 0.1 + 0.2, 0.3, -2.5, -1e300, 1e300, 1_800_000_000.1234567]
    expected = {key: {} for key in keys}

    async def change(key):
        choices = [None, *[(rng.choice(indexes), rng.choice(times)) for _ in range(3)]]
        changes = {rng.choice(names): rng.choice(choices) for _ in range(rng.randrange(4))}
        if rng.random() < 0.08:
            await storage.delete(key)
            expected[key] = {}
        await save(storage, key, marks=changes)
        expected[key] = {name: mark for name, mark in (expected[key] | changes).items() if mark}

    for _ in range(12):
        await asyncio.gather(*map(change, keys))
    assert {key: await storage.marks(key) for key in keys} == expected
    assert sum(map(len, expected.values())) > 10
    for index in indexes:
        for until, limit in (None, 1), (0.3, 2), (float("inf"), 100), (-1, 10**30):
            found = await every_mark(storage, "app", index, until=until, limit=limit)
            assert [mark.at for mark in found] == sorted(mark.at for mark in found)
            assert sorted(found) == sorted(
                Mark(key, name, at)
                for key in keys[:3]
                for name, (where, at) in expected[key].items()
                if where == index and (until is None or at <= until)
            )


async def test_pages_go_through_marks_of_one_time_while_they_are_removed(storage):
    keys = [KEY._replace(session_id=id) for id in "ab"]
    for key in keys:
        await save(storage, key, marks=dict.fromkeys("xyz", ("due", 0)))
    first, cursor = await storage.marked("app", "due", limit=2)
    await save(storage, keys[0], marks={"x": None, "y": None})
    rest, end = await storage.marked("app", "due", limit=4, cursor=cursor)
    assert (first + rest, end) == ([Mark(key, name, 0) for key in keys for name in "xyz"], None)
    for bad in "", "zz", cursor[2:], cursor + "0":
        with pytest.raises(InvalidArgument, match="cursor"):
            await storage.marked("app", "due", cursor=bad)
    with pytest.raises(InvalidArgument, match="limit"):
        await storage.marked("app", "due", limit=0)


async def test_a_commit_that_lost_its_lease_changes_no_mark(storage):
    await save(storage, marks={"kept": ("due", 1)})
    frozen = await lease_on(storage, seconds=0.01)
    await lapsed(storage)
    await lease_on(storage)
    with pytest.raises(LeaseLost):
        await storage.commit(frozen, Batch(marks={"kept": None, "new": ("due", 2)}))
    assert await storage.marked("app", "due") == ([Mark(KEY, "kept", 1)], None)


async def test_amend_sets_a_mark_that_outlasts_its_record_but_not_its_session(storage):
    assert not await storage.amend(KEY, "i/1", b"early", ("due", 1))
    await lease_on(storage)
    assert await storage.marks(KEY) == {}
    await storage.amend(KEY, "i/1", b"data", ("other", 9))
    await storage.amend(KEY, "i/1", b"data", ("due", 2))
    assert await storage.get(KEY, ["i/1"]) == {"i/1": b"data"}
    await storage.amend(KEY, "i/1", None)
    assert await storage.marks(KEY) == {"i/1": ("due", 2)}
    assert await storage.marked("app", "other") == ([], None)
    await storage.delete(KEY)
    await lease_on(storage)
    assert (await storage.marks(KEY), await storage.marked("app", "due")) == ({}, ([], None))


async def test_sessions_that_waited_before_there_were_marks_are_marked_once(db_url, connect, request):
    backend = request.node.callspec.params["db_url"]
    storage = connect(db_url)
    # On Redis, more than one batch of its migration.
    waiting = [KEY._replace(session_id=str(n)) for n in range(510 if backend == "redis" else 3)]
    await asyncio.gather(*(save(storage, key, status="paused", waiting=True) for key in waiting))
    await save(storage, status="completed")
    await storage.close()

    # Without these, the database is as the first release wrote it.
    undo = ["DROP TABLE plait_marks", "DELETE FROM plait_storage_version WHERE version > 1"]
    if backend == "redis":
        with request.getfixturevalue("redis_server").connect(db_url) as client:
            client.set("plait:version", 1)
    elif backend == "sqlite":
        with closing(sqlite3.connect(db_url.removeprefix("sqlite:///"))) as database:
            database.executescript(";".join(undo))
    else:
        for statement in undo:
            request.getfixturevalue(f"{backend}_server").execute(statement, db_url)

    for found in await asyncio.gather(*(every_mark(connect(db_url), "app", "due") for _ in range(2))):
        assert sorted(found) == sorted(Mark(key, "due", 0) for key in waiting)
    await save(storage, waiting[0], marks={"due": None})
    assert await connect(db_url).marks(waiting[0]) == {}
