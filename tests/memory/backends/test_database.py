import asyncio
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest

from plait.database import address
from plait.errors import InvalidArgument, StorageError
from plait.memory import MemoryStore
from tests.support.servers import PASSWORD, Proxy

WRITER = """
import asyncio, sys
from plait.memory import MemoryStore

async def main(location, name):
    store = MemoryStore(location, None)
    print(flush=True)
    input()
    for n in range(20):
        await store.add(f"note {name}{n}")
        await store.add(f"note common{n}")
    await store.close()

asyncio.run(main(*sys.argv[1:]))
"""


def test_importing_and_making_a_store_loads_nothing_heavy(tmp_path):
    code = """import sys, plait.memory
plait.memory.MemoryStore().for_agent("a")
heavy = {"numpy", "langgraph", "langchain_core", "fastembed", "psycopg", "openai", "mcp"}
print(*heavy & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).strip() == ""
    assert list(tmp_path.iterdir()) == []


async def test_processes_create_and_share_one_database(location, embedder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, location, name], **pipes) for name in "abc"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.flush()
    async with MemoryStore(location, embedder) as store:
        while any(writer.poll() is None for writer in writers):
            await store.search("note")
            await asyncio.sleep(0.02)
        assert [(writer.communicate(), writer.returncode)[1] for writer in writers] == [0, 0, 0]
        assert len(await store.search("note", top_k=200)) == 80


async def test_parallel_reads_and_writes_of_many_users_all_succeed(store):
    async def work(user, n):
        memory = store.for_agent("a", user)
        id = (await memory.add(f"first {n}"))["id"]
        await memory.update(id, f"second word{n}")
        hit = (await memory.search(f"word{n}"))[0]
        return hit["id"] == id and await memory.delete(id)

    assert all(await asyncio.gather(*(work(f"user{n % 3}", n) for n in range(45))))
    assert (await store.owners())["items"] == []


async def test_location_is_a_path_a_url_or_the_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PLAIT_MEMORY", raising=False)
    file = tmp_path / ".plait/memory.db"
    for n, location in enumerate([None, file, "sqlite:///.plait/memory.db", f"sqlite+aiosqlite:///{file}"]):
        async with MemoryStore(location, None) as store:
            await store.add(str(n))
            assert len((await store.list())["items"]) == n + 1
    assert file.stat().st_mode & 0o077 == 0
    monkeypatch.setenv("PLAIT_MEMORY", ":memory:")
    assert (await MemoryStore(embedder=None).list())["items"] == []


@pytest.mark.parametrize(
    "location",
    [
        "",
        3,
        "redis://u:hunter2@host",
        "sqlite://host/a",
        "postgresql://u:hunter2%zz@host/db",
        "postgresql://u:a@hunter2@host/db",
        "postgresql:/u:hunter2@host/db",
        "host=db password=hunter2",
    ],
)
def test_bad_location_is_refused_without_its_password(location):
    with pytest.raises(InvalidArgument) as caught:
        MemoryStore(location, None)
    assert "hunter2" not in f"{caught.value} {caught.value.__context__}"


async def test_file_that_is_no_database_is_named_and_left_alone(tmp_path):
    file = tmp_path / "notes.txt"
    file.write_text("my notes " * 100)
    for location in (file, tmp_path, file / "below.db"):
        with pytest.raises(StorageError, match=location.name):
            await MemoryStore(location, None).add("x")
    assert file.read_text() == "my notes " * 100


async def test_file_from_a_newer_release_is_refused_untouched(tmp_path):
    file = tmp_path / "memory.db"
    async with MemoryStore(file, None):
        pass
    with closing(sqlite3.connect(file)) as db:
        db.executescript("PRAGMA journal_mode = DELETE; INSERT INTO memory_migrations VALUES (999)")
    before = file.read_bytes()
    with pytest.raises(StorageError, match="newer release"):
        await MemoryStore(file, None).add("x")
    assert (file.read_bytes(), list(tmp_path.iterdir())) == (before, [file])


async def test_file_is_shared_with_other_tables(tmp_path):
    with closing(sqlite3.connect(tmp_path / "both.db")) as db:
        db.executescript("CREATE TABLE plait_x (a); INSERT INTO plait_x VALUES (1); PRAGMA user_version = 77")
        async with MemoryStore(tmp_path / "both.db", None) as store:
            await store.add("x")
            await store.compact()
        tables = {name.split("_")[0] for (name,) in db.execute("SELECT name FROM sqlite_master")}
        assert tables == {"plait", "memory", "sqlite"}
        assert db.execute("SELECT * FROM plait_x, pragma_user_version").fetchall() == [(1, 77)]


async def test_compaction_wipes_what_was_deleted_from_the_files(
    store, location, tmp_path, request, monkeypatch
):
    for n in range(40):
        await store.add(f"zkept{n}")
    id = (await store.add("qqfirst", title="qqtitle", tags=["qqtag"], namespace="qqspace"))["id"]
    await store.update(id, "qqsecond")
    user = store.for_agent("a", "qquser")
    await user.start_session()
    await user.with_idempotency("p").add("qqprivate")
    await user.log_event("note", "qqevent")
    await user.scratch_set("key", "qqscratch")
    await user.end_session("qqsummary")
    await store.scratch_set("key", "qqexpired", ttl_seconds=60)
    await store.as_langgraph_store().aput(("default",), "key", {"text": "qqitem"}, ttl=1)

    def stored_bytes():
        if "://" not in location:
            return b"".join(read_apart(path) for path in tmp_path.iterdir())
        server = request.getfixturevalue("postgres_server")
        server.execute("CHECKPOINT")
        sql = r"""SELECT pg_read_binary_file(pg_relation_filepath(oid)) FROM pg_class
            WHERE relname LIKE 'memory\_%'"""
        return b"".join(data for (data,) in server.execute(sql, location))

    assert b"qqsecond" in stored_bytes()
    await store.delete(id)
    assert await store.erase_user("qquser") == 1
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 61)
    await store.compact()
    left = stored_bytes()
    words = "first title tag space second user private event scratch summary expired item"
    assert [word for word in words.split() if f"qq{word[:3]}".encode() in left] == []
    assert b"zkept39" in left
    assert (await store.search("zkept7"))[0]["content"] == "zkept7"


def read_apart(path):
    """Closing a database's file in this process would drop SQLite's locks on it."""
    return subprocess.check_output(["cat", path])


async def test_postgres_from_a_newer_release_is_refused(postgres_server, fresh_postgres):
    url = fresh_postgres()
    async with MemoryStore(url, None):
        postgres_server.execute("INSERT INTO memory_migrations VALUES (999)", url)
    with pytest.raises(StorageError, match="newer release"):
        await MemoryStore(url, None).add("x")


async def test_postgres_reconnects_and_a_lost_reply_is_loud_and_not_doubled(fresh_postgres):
    with Proxy(fresh_postgres()) as proxy:
        async with MemoryStore(f"{proxy.url}?timeout=5", None) as store:
            await store.add("note one")
            proxy.drop()
            await store.add("note two")
            proxy.lose_reply_to(b"COMMIT\0")
            with pytest.raises(StorageError):
                await store.unbound().with_idempotency("p").log_event("step", "done")
            await store.unbound().with_idempotency("p").log_event("step", "done")
            assert (len(await store.search("note")), len((await store.events())["items"])) == (2, 1)
    with pytest.raises(StorageError, match="PostgreSQL") as caught:
        await store.search("note")
    assert PASSWORD not in str(caught.value)


async def test_postgres_that_stops_answering_is_given_up_and_then_used_again(
    postgres_server, fresh_postgres, monkeypatch
):
    monkeypatch.setattr(address, "DEFAULT_TIMEOUT", 1)
    async with MemoryStore(fresh_postgres(), None) as store:
        await store.add("note one")
        with postgres_server.frozen(), pytest.raises(StorageError, match="doesn't answer"):
            await store.add("note two")
        assert [hit["content"] for hit in await store.search("note")] == ["note one"]


async def test_postgres_is_awaited_for_as_long_as_an_erasure_takes(
    postgres_server, fresh_postgres, monkeypatch
):
    monkeypatch.setattr(address, "DEFAULT_TIMEOUT", 1)
    url = fresh_postgres()
    async with MemoryStore(url, None) as store:
        await store.unbound("ann").add("note")
        slow = "CREATE RULE slow AS ON DELETE TO memory_scratch DO ALSO SELECT pg_sleep(2.5)"
        postgres_server.execute(slow, url)
        assert await store.erase_user("ann") == 1


async def test_wrong_password_or_database_is_named(fresh_postgres):
    url = fresh_postgres()
    with pytest.raises(StorageError, match="refused access") as caught:
        await MemoryStore(url.replace(PASSWORD, "hunter2"), None).add("x")
    assert "hunter2" not in f"{caught.value} {caught.value.__cause__}"
    with pytest.raises(StorageError, match="9999 does not exist"):
        await MemoryStore(url + "9999", None).add("x")


async def test_first_schema_of_the_search_path_gets_its_own_store(postgres_server, fresh_postgres):
    url = fresh_postgres()
    postgres_server.execute("DROP SCHEMA IF EXISTS mine CASCADE; CREATE SCHEMA mine", url)
    async with MemoryStore(url, None) as public:
        await public.add("note")
    async with MemoryStore(url + "?options=-csearch_path%3Dmine,public", None) as mine:
        assert await mine.search("note") == []
