"""What holds for every database that processes share."""

import asyncio
import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from plait.errors import StorageError
from plait.storage.base import Batch
from tests.support.storages import KEY, lease_on, save

RACER = """
import asyncio, json, sys
from plait.errors import SessionBusy
from tests.support.storages import lease_on, storage_at

async def race(storage):
    try:
        return bool(await lease_on(storage))
    except SessionBusy:
        return False

storage = storage_at(sys.argv[1])
print(flush=True)
input()
print(json.dumps(asyncio.run(race(storage))))
"""


def test_processes_that_open_a_new_database_together_agree_on_one_holder(db_url, pytestconfig):
    command = [sys.executable, "-c", RACER, db_url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    racers = [subprocess.Popen(command, cwd=pytestconfig.rootpath, bufsize=0, **pipes) for _ in range(3)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.write(b"\n")
    assert sorted(json.loads(racer.communicate()[0]) for racer in racers) == [False, False, True]


async def test_a_cancelled_acquire_leaves_the_session_free(db_url, connect):
    storage = connect(db_url)
    task = asyncio.create_task(lease_on(storage))
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    await save(storage, head=b"free")
    assert (await storage.read(KEY)).head == b"free"


async def test_one_bad_batch_fails_alone_and_whole(db_url, connect):
    storage = connect(db_url)
    leases = [await lease_on(storage, KEY._replace(session_id=str(number))) for number in range(12)]
    batches = [Batch(events=[b"1"], status="\ud800" if number == 6 else "done") for number in range(12)]
    results = await asyncio.gather(*map(storage.commit, leases, batches), return_exceptions=True)
    assert isinstance(results.pop(6), StorageError)
    assert results == [None] * 11
    assert [len(await storage.events(lease.key)) for lease in leases] == [1] * 6 + [0] + [1] * 5
    await storage.commit(leases[6], Batch(release=True))


async def test_a_database_from_a_newer_release_is_refused(db_url, connect, request):
    storage = connect(db_url)
    await save(storage, head=b"kept")
    await storage.close()

    def set_version(version):
        update = f"UPDATE plait_storage_version SET version = {version} WHERE version > 1"
        backend = request.node.callspec.params["db_url"]
        if backend == "sqlite":
            with closing(sqlite3.connect(db_url.removeprefix("sqlite:///"))) as database, database:
                database.execute(update)
        elif backend == "redis":
            with request.getfixturevalue("redis_server").connect(db_url) as client:
                client.set("plait:version", version)
        else:
            request.getfixturevalue(f"{backend}_server").execute(update, db_url)

    set_version(99)
    with pytest.raises(StorageError, match=r"newer release of Plait \(schema 99"):
        await save(storage, head=b"overwritten")
    set_version(2)
    assert (await storage.read(KEY)).head == b"kept"
