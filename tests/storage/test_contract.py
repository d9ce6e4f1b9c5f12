"""What `plait.storage.base` promises, on every backend."""

import asyncio
import itertools
import random
import time
from dataclasses import replace

import pytest

from plait.errors import InvalidArgument, LeaseLost, SessionBusy
from plait.storage.base import MAX_ID_LENGTH, MAX_NAME_LENGTH, NEW, Batch, Query, SessionKey
from tests.support.storages import KEY, lapsed, lease_on, save

OTHER = KEY._replace(session_id="s2")


async def test_a_missing_session_reads_as_nothing(storage):
    assert await storage.acquire(KEY, 30, create=False) is None
    assert await storage.read(KEY) is None
    assert await storage.events(KEY) == []
    assert await storage.get(KEY, ["a"]) == await storage.scan(KEY, "") == {}
    assert await storage.names(KEY, "") == []
    assert await storage.find(Query()) == ([], None)
    assert await storage.cancel_requests([]) == []
    assert not await storage.request_cancel(KEY)
    assert not await storage.delete(KEY)


async def test_a_commit_changes_only_what_its_batch_holds(storage):
    lease, new = await storage.acquire(KEY, 30, create=True)
    assert (new.key, new.head, new.status, new.waiting, new.event_count) == (KEY, b"", NEW, False, 0)
    assert new.created_at == pytest.approx(time.time(), abs=60)
    assert 0 < new.lease_left <= 30.001

    await storage.commit(lease, Batch(head=b"\0\xff", waiting=True, events=[b"1", b""]))
    row = await storage.read(KEY)
    assert row == replace(new, head=b"\0\xff", event_count=2, lease_left=row.lease_left)

    await storage.commit(lease, Batch(status="paused", waiting=True))
    await storage.commit(lease, Batch(events=[b"3"], release=True))
    row = await storage.read(KEY)
    assert (row.head, row.status, row.waiting, row.lease_left) == (b"\0\xff", "paused", True, 0)
    assert row.updated_at > new.updated_at
    assert row.created_at == new.created_at
    assert (lease.revision, lease.event_count) == (3, 3)

    lease, row = await storage.acquire(KEY, 30, create=False)
    assert (row.head, lease.revision, lease.event_count) == (b"\0\xff", 3, 3)
    await storage.commit(lease, Batch(head=b""))
    assert (await storage.read(KEY)).head == b""


async def test_events_are_paged_by_number(storage):
    events = [b"%d" % number for number in range(1, 3001)]
    await save(storage, events=events[:5])
    await save(storage, events=events[5:])
    for after, limit in itertools.product([0, 2, 2999, 3000, 10**30], [None, 0, 1, 7, 10**30]):
        assert await storage.events(KEY, after, limit) == events[after:][:limit]


async def test_only_one_of_many_takers_gets_the_lease(storage):
    results = await asyncio.gather(*(lease_on(storage) for _ in range(8)), return_exceptions=True)
    refused = [result for result in results if isinstance(result, SessionBusy)]
    assert len(refused) == 7
    assert all(0 < error.retry_after <= 30.001 for error in refused)


async def test_a_lapsed_lease_is_good_until_somebody_takes_the_session(storage):
    frozen = await lease_on(storage, seconds=0.01)
    await lapsed(storage)
    assert not await storage.request_cancel(KEY)
    await storage.commit(frozen, Batch(head=b"kept", events=[b"kept"], puts={"a": b"kept"}))

    await lapsed(storage)
    await lease_on(storage)
    stale = Batch(
        b"x", "x", events=[b"x"], puts={"b": b"x"}, deletes=["a"], delete_prefixes=[""], release=True
    )
    with pytest.raises(LeaseLost, match="taken over"):
        await storage.commit(frozen, stale)
    row = await storage.read(KEY)
    assert (row.head, row.status, frozen.event_count) == (b"kept", NEW, 1)
    assert row.lease_left > 0
    assert (await storage.events(KEY), await storage.scan(KEY, "")) == ([b"kept"], {"a": b"kept"})


async def test_a_commit_renews_the_lease_and_none_follows_a_release(storage):
    lease = await lease_on(storage, seconds=1)
    lease.seconds = 3600
    await storage.commit(lease, Batch())
    assert (await storage.read(KEY)).lease_left > 3000
    await storage.commit(lease, Batch(release=True))
    with pytest.raises(LeaseLost):
        await storage.commit(lease, Batch())


async def test_a_request_to_cancel_reaches_only_the_present_holder(storage):
    lease, other = await lease_on(storage), await lease_on(storage, OTHER)
    assert await storage.request_cancel(KEY)
    assert await storage.request_cancel(KEY)
    await storage.commit(lease, Batch(head=b"step"))
    assert await storage.cancel_requests([other, lease]) == [lease]

    await storage.commit(lease, Batch(release=True))
    assert not await storage.request_cancel(KEY)
    successor = await lease_on(storage)
    assert await storage.cancel_requests([lease, successor]) == []
    await storage.request_cancel(KEY)
    assert await storage.cancel_requests([lease, successor]) == [successor]


async def test_keys_are_compared_exactly(storage):
    ids = ["a", "A", "a ", "á", "a\u0301", "'\"\\%s_*", "a:b", "1:a", "😀" * MAX_ID_LENGTH]
    keys = [SessionKey(each, each, each) for each in ids]
    keys += [SessionKey("a", "a", each) for each in ids[1:]] + [
        SessionKey("x", "yz", "s"),
        SessionKey("xy", "z", "s"),
    ]
    for key in keys:
        await save(storage, key, head=repr(key).encode())
    for key in keys:
        row = await storage.read(key)
        assert (row.key, row.head) == (key, repr(key).encode())
        rows, _ = await storage.find(Query(app_name=key.app_name, user_id=key.user_id))
        assert {row.key for row in rows} == {each for each in keys if each[:2] == key[:2]}


async def test_records_behave_as_a_dict_under_random_batches(storage):
    rng = random.Random(1)

    def names(most, shortest=1):
        return [
            "".join(rng.choices("aA %_\\~/", k=rng.randint(shortest, 3))) for _ in range(rng.randint(0, most))
        ]

    await save(storage, OTHER, puts={"a": b"other"})
    lease, model = await lease_on(storage), {}
    for _ in range(40):
        puts = {name: rng.randbytes(rng.randint(0, 9)) for name in names(12)}
        batch = Batch(
            puts=puts, deletes=names(6) + [*puts][:1], delete_prefixes=names(2, rng.choice([0, 1, 1, 1]))
        )
        await storage.commit(lease, batch)
        doomed = tuple(batch.delete_prefixes)
        model = {k: v for k, v in model.items() if k not in batch.deletes and not k.startswith(doomed)} | puts

        for prefix in ["", *names(2)]:
            expected = sorted(item for item in model.items() if item[0].startswith(prefix))
            assert list((await storage.scan(KEY, prefix)).items()) == expected
            assert await storage.names(KEY, prefix) == [name for name, _ in expected]
        asked = names(20)
        assert await storage.get(KEY, asked) == {name: model[name] for name in asked if name in model}
    assert await storage.scan(OTHER, "") == {"a": b"other"}


async def test_more_names_than_a_statement_has_parameters(storage):
    puts = {f"b/{number}": b"%d" % number for number in range(9000)} | {"~" * MAX_NAME_LENGTH: b"long"}
    await save(storage, puts=puts)
    assert await storage.get(KEY, [*puts, *map(str, range(57_000))]) == puts
    await save(storage, deletes=list(puts)[1:])
    assert await storage.names(KEY, "") == ["b/0"]


async def test_a_commit_of_64_megabytes(storage):
    megabyte = random.Random(1).randbytes(1_000_000)
    record, event = megabyte * 43, megabyte * 20
    await save(storage, head=megabyte, puts={"b/big": record}, events=[event, b"next"])
    # Compared apart from the assertion, whose report would print them.
    same = [
        (await storage.read(KEY)).head == megabyte,
        await storage.get(KEY, ["b/big"]) == {"b/big": record},
        await storage.events(KEY, 0, 2) == [event, b"next"],
    ]
    assert all(same)
    assert await storage.names(KEY, "b/") == ["b/big"]
    await save(storage, puts={"b/big": b"small"})
    assert await storage.scan(KEY, "") == {"b/big": b"small"}


async def test_sessions_that_commit_at_once_stay_apart(storage):
    leases = [await lease_on(storage, KEY._replace(session_id=str(number))) for number in range(20)]
    await storage.delete(leases[7].key)

    async def run(lease):
        name = lease.key.session_id.encode()
        for step in range(5):
            batch = Batch(head=name, events=[b"%d" % step], puts={f"w/{step}": name}, delete_prefixes=["w/"])
            await storage.commit(lease, batch)
        return (
            (await storage.read(lease.key)).head,
            await storage.events(lease.key),
            await storage.scan(lease.key, ""),
        )

    results = await asyncio.gather(*map(run, leases), return_exceptions=True)
    for number, result in enumerate(results):
        if number == 7:
            assert isinstance(result, LeaseLost)
        else:
            assert result == (b"%d" % number, [b"0", b"1", b"2", b"3", b"4"], {"w/4": b"%d" % number})


async def test_a_cancelled_commit_leaves_the_lease_usable(storage):
    lease = await lease_on(storage)
    for _ in range(10):
        task = asyncio.ensure_future(storage.commit(lease, Batch(events=[b"cancelled"])))
        await asyncio.sleep(0)
        task.cancel()
        await storage.commit(lease, Batch(events=[b"next"]))
    assert await storage.events(KEY) == [b"cancelled", b"next"] * 10
    assert lease.event_count == 20


async def test_every_filter_pages_latest_first(storage):
    rng = random.Random(2)
    keys = [SessionKey(rng.choice("ab"), rng.choice("uv"), str(number)) for number in range(24)]
    for key in keys + rng.sample(keys, 12):
        await save(storage, key, status=rng.choice(["done", "paused"]), waiting=rng.random() < 0.5)
    await lease_on(storage, SessionKey("a", "u", "just made"))
    keys.append(SessionKey("a", "u", "just made"))
    rows = sorted([await storage.read(key) for key in keys], key=lambda row: -row.updated_at)

    for app, user, status, waiting_only, before in itertools.product(
        [None, "a"], [None, "u"], [None, "paused"], [False, True], [None, rows[8].updated_at]
    ):
        expected = [
            row.key
            for row in rows
            if app in (None, row.key.app_name)
            and user in (None, row.key.user_id)
            and status in (None, row.status)
            and (row.waiting or not waiting_only)
            and (before is None or row.updated_at < before)
        ]
        query = Query(
            app_name=app,
            user_id=user,
            status=status,
            waiting_only=waiting_only,
            updated_before=before,
            limit=3,
        )
        pages = []
        while not pages or query.cursor:
            page, cursor = await storage.find(query)
            pages.append([row.key for row in page])
            query = replace(query, cursor=cursor)
        assert pages == [expected[at : at + 3] for at in range(0, len(expected) or 1, 3)]


async def test_a_record_can_be_amended_while_another_holds_the_lease(storage):
    assert not await storage.amend(KEY, "i/1", b"early")
    lease, before = await storage.acquire(KEY, 30, create=True)
    large = random.Random(1).randbytes(1 << 20)
    for name, data in (
        ("i/1", large),
        ("i/1", b""),
        ("i/2", large),
        ("i/3", b"3"),
        ("i/3", None),
        ("i/4", None),
    ):
        assert await storage.amend(KEY, name, data)
    assert await storage.scan(KEY, "") == {"i/1": b"", "i/2": large}
    row = await storage.read(KEY)
    assert row == replace(before, lease_left=row.lease_left)

    await storage.commit(lease, Batch(deletes=["i/2"]))
    assert await storage.scan(KEY, "") == {"i/1": b""}
    await storage.delete(KEY)
    await lease_on(storage)
    assert await storage.scan(KEY, "") == {}


async def test_a_cursor_that_no_page_gave_is_refused(storage):
    await save(storage)
    for cursor in ["", "12345", "1-2-3", "' OR 1=1", "٣", "9" * 5000]:
        with pytest.raises(InvalidArgument, match="cursor"):
            await storage.find(Query(app_name="app", cursor=cursor))


async def test_a_deleted_session_leaves_nothing_to_its_successor(storage):
    await save(storage, OTHER, events=[b"other"], puts={"a": b"other"})
    lease = await lease_on(storage)
    await storage.commit(lease, Batch(b"old", "paused", True, events=[b"old"], puts={"a": b"old"}))
    assert await storage.delete(KEY)
    await storage.compact()
    assert [row.key for row in (await storage.find(Query(app_name="app")))[0]] == [OTHER]
    assert await storage.find(Query(app_name="app", waiting_only=True)) == ([], None)

    _, row = await storage.acquire(KEY, 30, create=True)
    with pytest.raises(LeaseLost):
        await storage.commit(lease, Batch(events=[b"late"]))
    assert (row.head, row.event_count, await storage.events(KEY), await storage.scan(KEY, "")) == (
        b"",
        0,
        [],
        {},
    )
    assert (await storage.events(OTHER), await storage.scan(OTHER, "")) == ([b"other"], {"a": b"other"})


async def test_it_works_from_other_loops_and_after_close(storage):
    lease = await asyncio.to_thread(asyncio.run, lease_on(storage))
    await storage.close()
    await storage.close()
    await storage.commit(lease, Batch(events=[b"1"]))
    assert await asyncio.to_thread(asyncio.run, storage.events(KEY)) == [b"1"]
