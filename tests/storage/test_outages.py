"""Connections that break, and servers that crash, hang, fill up or refuse."""

import asyncio
from contextlib import closing

import pytest

from plait.errors import LeaseLost, StorageError
from plait.storage.base import Batch
from tests.support.servers import PASSWORD, MariaDB, Postgres, Proxy, Redis
from tests.support.storages import KEY, lapsed, lease_on, save


@pytest.fixture(params=["postgres", "mariadb", "redis"])
def server(request):
    return request.getfixturevalue(f"{request.param}_server")


@pytest.fixture
def url(server):
    return server.fresh_url()


@pytest.fixture
def proxy(url):
    # In the clear, so that the proxy can tell the requests apart.
    with Proxy(url + "?ssl_disabled=true" if url.startswith("mariadb") else url) as proxy:
        yield proxy


def lose_reply_to_commit(proxy, then=None):
    proxy.lose_reply_to(b"COMMIT" if proxy.url.startswith("mariadb") else b"marked", then)


async def test_a_dropped_connection_is_reopened(proxy, connect):
    storage = connect(proxy.url)
    lease = await lease_on(storage)
    for number in range(1, 4):
        proxy.drop()
        await storage.commit(lease, Batch(events=[b"step"]))
        assert await storage.events(KEY) == [b"step"] * number


async def test_a_commit_whose_reply_is_lost_lands_once(proxy, connect):
    storage = connect(proxy.url)
    lease = await lease_on(storage)
    # Enough to have the statement prepared, which takes a request of its own.
    await storage.commit(lease, Batch(events=[b"first"]))
    for release in False, True:
        lose_reply_to_commit(proxy)
        await storage.commit(lease, Batch(events=[b"marked"], release=release))
    assert proxy.drops == 2
    assert await storage.events(KEY) == [b"first", b"marked", b"marked"]
    assert lease.event_count == 3


async def test_a_release_whose_reply_is_lost_succeeds_though_the_next_run_has_begun(proxy, url, connect):
    storage, successor = connect(proxy.url), connect(url)
    lease = await lease_on(storage)
    await storage.commit(lease, Batch())
    lose_reply_to_commit(proxy, lambda: asyncio.run(save(successor, events=[b"successor"])))
    await storage.commit(lease, Batch(events=[b"marked"], release=True))
    assert await storage.events(KEY) == [b"marked", b"successor"]


async def test_an_acquire_whose_reply_is_lost_is_not_busy_with_itself(proxy, connect):
    storage = connect(proxy.url)
    key = KEY._replace(session_id="marked")
    await save(storage, key)
    proxy.lose_reply_to(b"marked")
    await save(storage, key, head=b"mine")
    assert proxy.drops == 1
    assert (await storage.read(key)).head == b"mine"


async def test_a_run_that_missed_its_own_commit_is_stopped_and_the_session_freed(url, connect):
    storage = connect(url)
    lease = await lease_on(storage)
    await storage.commit(lease, Batch(events=[b"landed"]))
    # As the lease is left when the reply is lost and the server then stays away.
    lease.revision, lease.event_count = 0, 0
    with pytest.raises(LeaseLost, match="Resume the session"):
        await storage.commit(lease, Batch(events=[b"stale"]))
    await save(storage, events=[b"resumed"])
    assert await storage.events(KEY) == [b"landed", b"resumed"]


@pytest.mark.parametrize("kind", [Postgres, MariaDB, Redis])
async def test_a_crash_of_the_server_loses_nothing(kind, connect):
    with kind() as server:
        url = server.fresh_url()
        patient, hasty = connect(url + "?timeout=60"), connect(url + "?timeout=0.2")
        lease = await lease_on(patient)
        await patient.commit(lease, Batch(events=[b"before"]))
        server.kill()

        errors = await asyncio.gather(*(hasty.read(KEY) for _ in range(2000)), return_exceptions=True)
        assert {type(error) for error in errors} == {StorageError}
        assert "can't be reached" in str(errors[0])
        assert f"127.0.0.1:{server.port}" in str(errors[0])
        assert PASSWORD not in str(errors[0])

        await asyncio.gather(
            patient.commit(lease, Batch(events=[b"during"])), asyncio.to_thread(server.start)
        )
        assert await patient.events(KEY) == [b"before", b"during"]


async def test_a_server_that_hangs_is_given_up(postgres_server, mariadb_server, redis_server, connect):
    servers = postgres_server, mariadb_server, redis_server
    storages = [connect(server.fresh_url() + "?timeout=1") for server in servers]
    leases = [await lease_on(storage) for storage in storages]
    with postgres_server.frozen(), mariadb_server.frozen(), redis_server.frozen():
        commits = [storage.commit(lease, Batch()) for storage, lease in zip(storages, leases, strict=True)]
        errors = await asyncio.gather(*commits, return_exceptions=True)
    assert all(isinstance(error, StorageError) and "doesn't answer" in str(error) for error in errors)
    assert all([await storage.read(KEY) for storage in storages])


async def test_a_wrong_password_or_database_is_named(url, connect):
    with pytest.raises(StorageError, match="refused access") as caught:
        await connect(url.replace(PASSWORD, "hunter2")).read(KEY)
    assert "hunter2" not in str(caught.value)
    with pytest.raises(StorageError, match="9999 does not exist"):
        await connect(url + "9999").read(KEY)


@pytest.mark.parametrize("server", ["postgres", "mariadb"], indirect=True)
async def test_a_locked_row_is_reported_and_the_commit_can_follow(server, url, connect):
    storage = connect(url + "?timeout=0.5")
    lease = await lease_on(storage)
    with closing(server.connect(url)) as holder, holder.cursor() as cursor:
        cursor.execute("BEGIN")
        cursor.execute("SELECT * FROM plait_sessions FOR UPDATE")
        with pytest.raises(StorageError, match="locked by another connection"):
            await storage.commit(lease, Batch(events=[b"refused"]))
    await storage.commit(lease, Batch(events=[b"saved"]))
    assert await storage.events(KEY) == [b"saved"]


async def test_a_worker_frozen_inside_a_transaction_does_not_keep_the_session(mariadb_url, connect):
    successor = connect(mariadb_url)
    with Proxy(mariadb_url + "?ssl_disabled=true&timeout=2") as proxy:
        frozen = connect(proxy.url)
        lease = await lease_on(frozen, seconds=0.01)
        await lapsed(successor)
        proxy.lose_reply_to(b"INTO plait_events", lambda: asyncio.run(save(successor, events=[b"successor"])))
        with pytest.raises(LeaseLost):
            await frozen.commit(lease, Batch(events=[b"frozen"]))
    assert await successor.events(KEY) == [b"successor"]


# A trigger raises the error code that each server gives for a full disk.
FULL_DISK = {
    "postgresql": [
        "CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END'",
        "CREATE TRIGGER no_room BEFORE INSERT ON plait_records FOR EACH ROW EXECUTE FUNCTION no_room()",
    ],
    "mariadb": [
        "CREATE TRIGGER no_room BEFORE INSERT ON plait_records FOR EACH ROW "
        "SIGNAL SQLSTATE 'HY000' SET MYSQL_ERRNO = 1114"
    ],
}


@pytest.mark.parametrize("server", ["postgres", "mariadb"], indirect=True)
async def test_a_full_disk_refuses_the_whole_commit(server, url, connect):
    storage = connect(url)
    lease = await lease_on(storage)
    for statement in FULL_DISK[server.scheme]:
        server.execute(statement, url)
    with pytest.raises(StorageError, match="out of space"):
        await storage.commit(lease, Batch(head=b"refused", events=[b"refused"], puts={"a": b"refused"}))
    await storage.commit(lease, Batch(events=[b"saved"]))
    assert ((await storage.read(KEY)).head, await storage.events(KEY)) == (b"", [b"saved"])


async def test_a_full_redis_refuses_commits_but_lets_sessions_be_deleted(connect):
    with Redis() as server, server.connect() as admin:
        storage = connect(server.fresh_url())
        lease = await lease_on(storage)
        await storage.commit(lease, Batch(puts={"a": b"kept"}))
        admin.config_set("maxmemory", 1)
        with pytest.raises(StorageError, match="out of space"):
            await storage.commit(lease, Batch(status="done", deletes=["a"], events=[b"refused"]))
        assert (await storage.scan(KEY, ""), await storage.events(KEY)) == ({"a": b"kept"}, [])
        assert await storage.delete(KEY)
        with server.connect(f"redis://:{PASSWORD}@127.0.0.1:{server.port}/1") as client:
            assert sorted(client.keys()) == [b"plait:last_id", b"plait:version"]


async def test_a_redis_that_would_lose_runs_gets_a_warning(redis_url, connect, caplog):
    await save(connect(redis_url))
    assert not caplog.text
    with Redis("--appendonly", "no", "--maxmemory", "1gb", "--maxmemory-policy", "allkeys-lru") as server:
        await save(connect(server.fresh_url()))
    assert "appendonly off" in caplog.text
    assert "noeviction" in caplog.text


async def test_a_head_larger_than_a_packet_names_the_setting(mariadb_url, connect):
    with pytest.raises(StorageError, match="max_allowed_packet"):
        await save(connect(mariadb_url), head=bytes(9 << 20))


async def test_a_migration_that_was_cut_short_is_finished(mariadb_server, mariadb_url, connect):
    await connect(mariadb_url).read(KEY)
    mariadb_server.execute("DELETE FROM plait_storage_version", mariadb_url)
    mariadb_server.execute("DROP TABLE plait_records", mariadb_url)
    storage = connect(mariadb_url)
    await save(storage, puts={"a": b"1"})
    assert await storage.scan(KEY, "") == {"a": b"1"}
