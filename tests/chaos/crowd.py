"""`python -m tests.chaos.crowd --faults 1000` keeps a crowd of customers talking to the desk through that many
kills and freezes, with crashes of the servers and deploys, spread over the four databases and Temporal.
"""

import argparse
import asyncio
import itertools
import pickle
import random
import shutil
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import Path
from tempfile import mkdtemp

from plait.errors import SessionBusy, StorageError, Unavailable
from plait.evals import Recording
from plait.workers import Fleet
from tests.chaos import checks, desk
from tests.chaos.databases import SERVERS
from tests.chaos.faults import Faults
from tests.chaos.ledger import Ledger
from tests.chaos.staff import Site
from tests.support import processes
from tests.support.servers import Postgres, Temporal

BACKENDS = {name: [kind] if kind else [] for name, kind in SERVERS.items()} | {
    "Temporal": [Postgres, Temporal]
}
# A slow machine is no failure. A conversation in which nothing happens for this long is.
PATIENCE_SECONDS = 300


class GivenUp(Exception):
    """As the manual says, a run that is cut off four times at one step fails, and learning is not tried again."""


async def persistently(request):
    while True:
        with suppress(StorageError, Unavailable, SessionBusy):
            return await request()
        await asyncio.sleep(0.5)


class Customer:
    """Queues three messages and schedules a fourth, plays the bank, and runs nothing."""

    def __init__(self, runner, fleet, book, rng, user):
        self._runner, self._fleet, self._book, self._rng, self._user = runner, fleet, book, rng, user
        self._ids = {"user_id": user, "session_id": "s"}

    async def talk(self):
        send = partial(self._fleet.send, if_busy="queue") if self._fleet else self._runner.enqueue
        for order, message in enumerate(desk.MESSAGES, 1):
            await persistently(partial(send, message, **self._ids, idempotency_key=f"order {order}"))
        await self._schedule()
        for order in range(1, len(desk.MESSAGES) + 2):
            await self._until_called(order, self._rng.choice(["intake", "remind the bank"]))
            signal = partial((self._fleet or self._runner).signal, "paid", order, **self._ids)
            await asyncio.gather(*(persistently(partial(signal, idempotency_key=str(order))) for _ in "12"))
        await self._until_called(order, "close")
        async with asyncio.timeout(PATIENCE_SECONDS):
            while (await self._session(events=False)).status not in ("completed", "failed"):
                await asyncio.sleep(0.5)
        await self._check_for_failure()

    async def evidence(self):
        recording = partial(Recording.of, self._runner.session_service, app_name=desk.APP, **self._ids)
        entries = await persistently(self._runner.memory.for_agent("host", self._user).list)
        return checks.Evidence(
            await self._session(),
            await persistently(recording),
            sorted(entry["content"] for entry in entries["items"]),
            list(self._book.read().of_user[self._user]),
            list(self._book.faults),
        )

    async def _schedule(self):
        while True:
            at = int(time.time()) + 3
            cron = f"{datetime.fromtimestamp(at, UTC):%S %M %H %d %m} *"
            stored = await persistently(
                partial(self._runner.schedule, "w", cron, desk.SCHEDULED, **self._ids)
            )
            # If this process was held up past that time, the line means next year.
            if stored.next_at == at or stored.last_session_id:
                return

    async def _until_called(self, order, name):
        notes, began = self._book.of_user[self._user], time.time()
        for look in itertools.count(1):
            self._book.read()
            if any((note.order, note.name) == (order, name) for note in notes):
                return
            if look % 100 == 0:
                await self._check_for_failure()
            since = max([began, *(note.at for note in notes if note.name)])
            assert time.time() - since < PATIENCE_SECONDS, f"stuck before {name!r} of order {order}"
            await asyncio.sleep(0.2)

    async def _check_for_failure(self):
        for event in (await self._session()).events:
            if event.outcome == "failed":
                assert "taken up 3 times" in event.error_message, f"a run failed: {event.error_message}"
                raise GivenUp(event.error_message)
            if why := (event.custom_metadata or {}).get("learning_failed"):
                assert "can't be reached" in why, f"learning failed: {why}"
                raise GivenUp(why)

    async def _session(self, **options):
        sessions = self._runner.session_service
        return await persistently(partial(sessions.get_session, app_name=desk.APP, **self._ids, **options))


async def trial(site, total, rng, servers=(), *, customers=12, crash_every=25, deploy_every=40):
    """Gives what was counted, and what went wrong by customer. Their evidence is then in the site's folder."""
    counts, problems, book, numbers = Counter(), {}, Ledger(site.ledger), itertools.count(1)
    runner, agent = site.runner(1), cache(desk.build)
    customer = partial(Customer, runner, site.temporal and Fleet(runner, site.temporal), book, rng)

    async def converse():
        while not striking.done():
            one = customer(user := f"customer {next(numbers)}")
            try:
                await one.talk()
                evidence = await one.evidence()
                checks.check_nothing_lost(evidence, calm)
                counts.update(checks.check_repeats(evidence, calm), calls=len(evidence.calls))
                await checks.check_replays(evidence, agent(faults.version))
                counts["conversations"] += 1
                if counts["conversations"] % 20 == 0:
                    print(dict(counts), file=sys.stderr, flush=True)
                continue
            except GivenUp as why:
                counts["given up"] += 1
                print(f"{user} was given up: {why}", flush=True)
            except (AssertionError, TimeoutError) as error:
                problems[user] = repr(error)
                print(f"{user}: {error!r:.2000}", flush=True)
            (site.folder / f"{user}.pickle").write_bytes(pickle.dumps((await one.evidence(), calm)))

    async with runner.session_service, runner.memory:
        with Faults(site, book, rng, counts) as faults:
            await (first := customer("calm")).talk()
            checks.check_calm(calm := await first.evidence())
            async with asyncio.TaskGroup() as tasks:
                striking = tasks.create_task(faults.strike(total, servers, crash_every, deploy_every))
                for _ in range(customers):
                    tasks.create_task(converse())
    return counts, problems


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lease-seconds", type=float, default=4, help="raise it on a busy machine")
    parser.add_argument("--only", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    options = parser.parse_args()
    processes.CONTEXT.set_forkserver_preload([*processes.PRELOADED, "tests.chaos.preload"])
    rng, is_clean = random.Random(options.seed), True
    for name in options.only:
        folder, start = Path(mkdtemp(prefix="plait-chaos-")), time.monotonic()
        with ExitStack() as stack:
            servers = [stack.enter_context(kind()) for kind in BACKENDS[name]]
            # A server ends a frozen process's transaction after half of the timeout.
            url = f"{servers[0].fresh_url()}?timeout=8" if servers else str(folder / "chaos.db")
            site = Site(
                url, folder, options.lease_seconds, servers[-1].address if name == "Temporal" else None
            )
            counts, problems = asyncio.run(trial(site, -(-options.faults // len(options.only)), rng, servers))
        print(
            f"{name}: {counts['kills']} kills, {counts['freezes']} freezes, {counts['restarts']} restarts of a "
            f"server and {counts['deploys']} deploys in {time.monotonic() - start:.0f} s. "
            f"{counts['conversations']} conversations passed, {len(problems)} failed and {counts['given up']} "
            f"were given up. Of {counts['calls']} calls, {counts['repeats']} were repeats, "
            f"{counts['lapses']} of them after a lease lapsed in an unharmed process.",
            flush=True,
        )
        is_clean &= not problems
        if problems or counts["given up"]:
            print(f"The evidence is in {folder}.", flush=True)
        else:
            shutil.rmtree(folder)
    sys.exit(0 if is_clean else 1)


if __name__ == "__main__":
    main()
