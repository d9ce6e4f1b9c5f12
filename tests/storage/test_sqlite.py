import asyncio
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from plait.errors import StorageError
from plait.sessions import SqlSessionService
from plait.storage.base import Batch
from tests.support.storages import KEY, lease_on, save


@pytest.fixture
def path(tmp_path):
    return tmp_path / "sessions.db"


@pytest.fixture
def run_script(path, pytestconfig):
    def run(script):
        prelude = (
            f"from tests.support.storages import *; import asyncio; storage = storage_at({str(path)!r})\n"
        )
        command = [sys.executable, "-c", prelude + script]
        return subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True, timeout=60)

    return run


async def test_a_closed_database_is_one_file_little_larger_than_its_data(path, connect):
    storage = connect(path)
    lease = await lease_on(storage)
    for turn in range(100):
        puts = {f"b/{turn:011}{number:011}": os.urandom(1024) for number in range(10)}
        await storage.commit(lease, Batch(events=[os.urandom(200)] * 20, puts=puts))
    await asyncio.gather(*(storage.read(KEY) for _ in range(4)))
    await storage.close()
    assert os.listdir(path.parent) == [path.name]
    # The table of marks and its two indexes are empty here, and take a page each.
    assert path.stat().st_size - 3 * 4096 < 1.35 * 100 * (10 * 1024 + 20 * 200)


def test_a_program_that_never_closes_leaves_one_file(path, run_script):
    run_script("asyncio.run(save(storage)); asyncio.run(storage.read(KEY))")
    assert os.listdir(path.parent) == [path.name]


def test_a_forked_child_keeps_its_writes_when_its_parent_closes(run_script):
    script = """
import multiprocessing, os
asyncio.run(save(storage, head=b"parent"))
ours, theirs = multiprocessing.Pipe()
if os.fork():
    ours.recv()
    asyncio.run(storage.close())
    ours.send("closed")
    os.wait()
else:
    lease = asyncio.run(asyncio.wait_for(lease_on(storage), 20))
    theirs.send("open")
    theirs.recv()
    async def commit():
        await storage.commit(lease, Batch(head=b"child"))
    asyncio.run(commit())
    os._exit(0)
print(asyncio.run(storage.read(KEY)).head.decode())
"""
    assert run_script(script) == "child\n"


def test_a_file_that_cannot_grow_keeps_its_last_commit(run_script):
    script = """
import resource
from plait.errors import StorageError

async def main():
    lease = await lease_on(storage)
    await storage.commit(lease, Batch(events=[b"before"]))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        await storage.commit(lease, Batch(events=[bytes(2 << 20)]))
    except StorageError as error:
        print(error)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    await storage.commit(lease, Batch(events=[b"after"]))
    print(await storage.events(KEY))

asyncio.run(main())
"""
    error, events = run_script(script).splitlines()
    assert "free space" in error
    assert events == "[b'before', b'after']"


async def test_compacting_shrinks_the_file_and_wipes_what_was_deleted(path, connect):
    storage = connect(path)
    await save(storage, events=[b"a secret " * 100_000])
    await storage.delete(KEY)
    await storage.compact()
    content = b"".join(file.read_bytes() for file in path.parent.iterdir())
    assert b"a secret" not in content
    assert len(content) < 100_000


async def test_a_lock_stops_writes_but_neither_reads_nor_the_loop(path, connect):
    patient, hasty = connect(path), connect(f"sqlite:///{path}?timeout=0.1")
    lease = await lease_on(patient)
    with closing(sqlite3.connect(path)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        waiting = asyncio.ensure_future(patient.commit(lease, Batch(events=[b"waited"])))
        with pytest.raises(StorageError, match="locked by another connection"):
            await hasty.request_cancel(KEY)
        assert await patient.events(KEY) == []
    await waiting
    assert await hasty.events(KEY) == [b"waited"]


async def test_a_damaged_file_is_named_and_left_alone(path, connect):
    storage = connect(path)
    await save(storage, events=[bytes(100_000)])
    await storage.close()
    whole = path.read_bytes()
    for damaged in b"some other file\n" * 100, whole[:4096] + b"\xff" * (len(whole) - 4096), whole[:50_000]:
        path.write_bytes(damaged)
        with pytest.raises(StorageError, match=r"sessions\.db is damaged"):
            await storage.events(KEY)
        assert path.read_bytes() == damaged


async def test_a_file_from_a_newer_release_keeps_every_byte(path, connect):
    with closing(sqlite3.connect(path)) as database:
        database.executescript("CREATE TABLE plait_storage_version AS SELECT 99 AS version")
    before = path.read_bytes()
    with pytest.raises(StorageError, match="newer release"):
        await save(connect(path))
    assert path.read_bytes() == before


async def test_the_file_may_hold_other_tables(path, connect):
    with closing(sqlite3.connect(path)) as database:
        database.executescript("CREATE TABLE sessions AS SELECT 'mine'; PRAGMA user_version = 7")
        await save(connect(path))
        assert database.execute("SELECT * FROM sessions, pragma_user_version").fetchall() == [("mine", 7)]
        assert database.execute("PRAGMA journal_mode").fetchall() == [("wal",)]


async def test_a_path_that_cannot_be_a_file_is_named(path, connect):
    path.touch()
    for impossible in path.parent, path / "below.db":
        with pytest.raises(StorageError, match="can't be opened"):
            await connect(impossible).read(KEY)


async def test_new_database_and_its_log_are_readable_by_their_owner_alone(tmp_path):
    async with SqlSessionService(str(tmp_path / "s.db")) as service:
        await service.create_session(app_name="app", user_id="u")
        assert {path.name: path.stat().st_mode & 0o077 for path in tmp_path.iterdir()} == dict.fromkeys(
            ["s.db", "s.db-shm", "s.db-wal"], 0
        )
