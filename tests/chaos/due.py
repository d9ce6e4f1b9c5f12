"""`python -m tests.chaos.due --count 1000` puts that many each of timers, signals, queued messages and scheduled
runs through three processes that are killed at random, on each of the four persistent backends.
"""

import argparse
import asyncio
import json
import logging
import random
import time
from collections import defaultdict
from contextlib import ExitStack
from datetime import UTC, datetime
from itertools import islice

from plait.runners import Runner
from plait.runners.runner import app_of
from plait.runtime.request import Submission
from plait.sessions import session_service
from plait.types import as_content
from tests.chaos.databases import each_database
from tests.support.graphs import agent_of, chain
from tests.support.processes import Log, process
from tests.support.waiting import until

KINDS = "timer", "signal", "message", "schedule"
# Signals and messages that share a session, and schedules that share a user.
GROUP = 10
LEASE_SECONDS = 2
# More under way at once would only make each process slower to get anything done before it is killed.
MAX_OUTSTANDING = 240


def runner_for(url, sink):
    async def act(state, ctx):
        async def effect(item, not_before=0):
            async def call():
                sink.add(json.dumps([item, ctx.idempotency_key, time.time(), not_before]))
                # The time in which a kill loses the result of an effect that has happened.
                await asyncio.sleep(0.05)

            await ctx.once("effect", call)

        match state["user_input"].split():
            case ["sleep", item, seconds]:
                start = await ctx.once("start", time.time)
                await ctx.sleep(float(seconds))
                await effect(item, start + float(seconds))
            case ["listen"]:
                for _ in range(GROUP):
                    await effect(await ctx.wait_for("go"))
            case ["do", item, not_before]:
                await effect(item, float(not_before))

    return Runner("app", agent_of(chain(act)), session_service(url), lease_seconds=LEASE_SECONDS)


async def keep_time(url, sink, ready):
    logging.disable(logging.WARNING)
    async with runner_for(url, sink).background():
        ready.add("up")
        await asyncio.Event().wait()


class Sender:
    """Stores the work and runs none of it. Each message and signal is sent twice at once, under one key."""

    def __init__(self, runner, rng):
        self._runner, self._rng = runner, rng

    async def timer(self, item, number):
        await self._queue(item, f"sleep {item} {self._rng.uniform(0.5, 3)}")

    async def signal(self, item, number):
        ids = {"user_id": "u", "session_id": f"signals-{number // GROUP}"}
        if number % GROUP == 0:
            await self._queue(ids["session_id"], "listen")
        await asyncio.gather(
            *(self._runner.signal("go", item, **ids, idempotency_key=item) for _ in range(2))
        )

    async def message(self, item, number):
        await self._queue(f"messages-{number // GROUP}", f"do {item} {time.time()}")

    async def schedule(self, item, number):
        ids = {"user_id": f"user-{number // GROUP}", "session_id": "shared" if number % 2 else None}
        while True:
            at = int(time.time()) + self._rng.randint(2, 4)
            cron = f"{datetime.fromtimestamp(at, UTC):%S %M %H %d %m} *"
            # If this process was held up past that time, the line means next year.
            if (await self._runner.schedule(item, cron, f"do {item} {at}", **ids)).next_at == at:
                return

    async def _queue(self, session_id, text):
        submission = Submission(user_id="u", session_id=session_id, message=as_content(text), if_busy="queue")
        inbox = app_of(self._runner).inbox("u", session_id)
        await asyncio.gather(*(inbox.enqueue(submission.checked(), text) for _ in range(2)))


async def trial(url, count, rng, folder, seconds_between_kills=1.5):
    """Raises `AssertionError` unless all took effect once, in order and not early. Gives what was counted."""
    sink, ready = Log(folder / "sink"), Log(folder / "ready")
    runner, counts = runner_for(url, sink), {"kills": 0, "given up": 0}
    sessions, sender = runner.session_service, Sender(runner, rng)

    async def sessions_that_are(status):
        return await sessions.list_sessions(app_name="app", status=status)

    async def kill_at_random():
        while True:
            await until(lambda: len(ready.lines) >= 3 + counts["kills"])
            await asyncio.sleep(rng.uniform(0, 2 * seconds_between_kills))
            (stack := rng.choice(stacks)).close()
            stack.enter_context(process(keep_time, url, sink, ready))
            counts["kills"] += 1
            # A run that is cut off four times in a row at one step is failed, to be resumed by hand.
            for session in await sessions_that_are("failed"):
                assert "taken up 3 times" in session.error, session.error
                await runner.resume(user_id=session.user_id, session_id=session.id)
                counts["given up"] += 1

    async def whereabouts(item):
        """What became of an item that had no effect."""
        kind, number = item.split("-")
        group = int(number) // GROUP
        ids = {
            "timer": ("u", item),
            "signal": ("u", f"signals-{group}"),
            "message": ("u", f"messages-{group}"),
            "schedule": (f"user-{group}", "shared"),
        }[kind]
        session = await sessions.get_session(app_name="app", user_id=ids[0], session_id=ids[1])
        inbox = app_of(runner).inbox(*ids)
        told = (
            [(it.get_text(), it.outcome, it.error_message) for it in session.events if not it.execution]
            if session
            else []
        )
        return (
            item,
            session and session.status,
            told,
            await inbox.queue(),
            await inbox.storage.marks(inbox.key),
        )

    async def reaches(total):
        """Wait until this many have taken effect. A slow machine is no failure, and two minutes with none is."""
        count_before, since = 0, time.monotonic()
        while len(done := {json.loads(line)[0] for line in sink.lines}) < total:
            if len(done) > count_before:
                count_before, since = len(done), time.monotonic()
            missing = (item for n in range(count) for kind in KINDS if (item := f"{kind}-{n}") not in done)
            assert time.monotonic() - since < 120, [await whereabouts(item) for item in islice(missing, 5)]
            await asyncio.sleep(0.2)

    async def is_quiet():
        marks, _ = await sessions._storage.marked("app", "due", until=time.time() + 3600)
        unfinished = [
            await sessions_that_are(status) for status in ("running", "stalled", "waiting", "failed")
        ]
        return not (marks or any(map(list, unfinished)))

    await sessions_that_are("new")
    with ExitStack() as everything:
        stacks = [everything.enter_context(ExitStack()) for _ in range(3)]
        for stack in stacks:
            stack.enter_context(process(keep_time, url, sink, ready))
        await until(lambda: len(ready.lines) == 3)
        async with sessions, asyncio.TaskGroup() as tasks:
            killing = tasks.create_task(kill_at_random())
            for number in range(count):
                if number % GROUP == 0:
                    await reaches(len(KINDS) * number - MAX_OUTSTANDING)
                await asyncio.gather(*(getattr(sender, kind)(f"{kind}-{number}", number) for kind in KINDS))
            await reaches(len(KINDS) * count)
            await until(is_quiet)
            killing.cancel()
    return counts | check([json.loads(line) for line in sink.lines], count)


def check(calls, count):
    """The sink honours idempotency keys: of the calls with one key, only the first takes effect."""
    effects = {}
    for item, key, at, not_before in calls:
        assert effects.setdefault(key, item) == item, f"{item} was sent with the key of {effects[key]}"
        assert at >= not_before, f"{item} was {not_before - at:.3f} s early"
    assert sorted(effects.values()) == sorted(f"{kind}-{n}" for kind in KINDS for n in range(count))
    in_session = defaultdict(list)
    for kind, number in (item.split("-") for item in effects.values()):
        if kind in ("signal", "message"):
            in_session[kind, int(number) // GROUP].append(int(number))
    assert [numbers for numbers in in_session.values() if numbers != sorted(numbers)] == []
    return {"effects": len(effects), "repeats": len(calls) - len(effects)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help=f"of each kind; a multiple of {GROUP}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", help="names of databases, such as SQLite")
    options = parser.parse_args()
    if options.count < 1 or options.count % GROUP:
        parser.error(f"--count must be a multiple of {GROUP}")
    rng = random.Random(options.seed)
    for name, url, folder in each_database(options.only):
        counts = asyncio.run(trial(url, options.count, rng, folder))
        print(
            f"{name}: {counts['effects']} effects, each once and none early, through {counts['kills']} kills; "
            f"{counts['repeats']} calls were repeated with their key, and {counts['given up']} runs resumed by hand",
            flush=True,
        )


if __name__ == "__main__":
    main()
