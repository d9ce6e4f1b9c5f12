"""Kill and freeze the scenario at random, and compare what is stored with a run that was left alone."""

import json
import os
import signal
from collections import Counter, defaultdict
from contextlib import contextmanager

from plait.events import ExecutionPhase, ModelExecutionMetadata, NodeExecutionMetadata, ToolExecutionMetadata
from plait.sessions import session_service
from tests.chaos.freezing import freeze, is_frozen
from tests.chaos.scenario import WOKEN, carry_on
from tests.support.processes import Log, ended, process
from tests.support.waiting import until


async def trial(url, faults, rng, folder):
    """Run sessions until there were that many faults. Returns the numbers of kills, freezes and sessions."""
    counts = Counter()
    if url.startswith(("postgres", "mysql", "mariadb")):
        # The server ends a frozen process's transaction after half of this.
        url += f"{'&' if '?' in url else '?'}timeout=10"
    async with session_service(url) as service:
        calm = await _Storm(service, url, "calm", rng, folder, counts, 0).run()
        while counts["kills"] + counts["freezes"] < faults:
            counts["sessions"] += 1
            stormy = await _Storm(
                service, url, f"storm {counts['sessions']}", rng, folder, counts, faults
            ).run()
            assert _state(stormy) == _state(calm)
            assert stormy.usage == calm.usage
            ours, theirs = _events(stormy), _events(calm)
            assert ours == theirs, f"doubled: {ours - theirs}; lost: {theirs - ours}"
    return counts


class _Storm:
    """One session, taken to its end by one process after another, until `counts` has `faults` faults."""

    def __init__(self, service, url, session_id, rng, folder, counts, faults):
        self.service, self.url, self.session_id, self.rng = service, url, session_id, rng
        self.log, self.counts, self.faults = Log(folder / f"{session_id}.log"), counts, faults

    async def run(self):
        code = None
        while code != 0:
            finished = await self._finished()
            freezes = self.counts["freezes"] < self.counts["kills"]
            with self._process(signal.SIGSTOP if freezes else signal.SIGKILL) as child:
                await until(lambda: child.exitcode is not None or is_frozen(child))
                if child.exitcode is None:
                    await self._take_over_from(child)
                code = await self._check_end(child, finished)
        session = await self._session()
        assert {name for name, _, _ in self._notes("ran")} <= await self._finished()
        assert [event.seq for event in session.events] == list(range(1, len(session.events) + 1))
        self._check_keys()
        return session

    @contextmanager
    def _process(self, fault):
        is_due = self.counts["kills"] + self.counts["freezes"] < self.faults
        when = self.rng.randint(1, 50) if is_due else None, self.rng.uniform(0, 0.005)
        with process(carry_on, self.url, self.session_id, self.log, fault, *when) as child:
            yield child

    async def _take_over_from(self, frozen):
        """Let a successor begin, and wake the frozen process while that one is at work or after its end."""
        await freeze(frozen, self.url)
        notes = [kind for pid, kind, *_ in map(json.loads, self.log.lines) if pid == frozen.pid]
        if frozen.exitcode is not None or [kind for kind in notes if kind in ("saw", "left")][-1:] != ["saw"]:
            # It is between two runs, and has nothing to lose.
            return _wake(frozen)
        self.counts["freezes"] += 1
        finished, known = await self._finished(), len(self._notes("ran", frozen))
        begun = {
            f"{event.invocation_id} {event.execution.tool_name}"
            for event in (await self._session()).events
            if isinstance(event.execution, ToolExecutionMetadata)
        }
        with self._process(signal.SIGKILL) as successor:
            events = self.rng.randint(1, 20)
            await until(
                lambda: successor.exitcode is not None or len(self._notes("saw", successor)) >= events
            )
            _wake(frozen)
            await ended(frozen)
            await self._check_end(successor, finished)
            if not self._notes("saw", successor):
                return None
        late = [(name, kind) for name, kind, _ in self._notes("ran", frozen)[known:] if kind != "node"]
        # A tool's start is on record. Of the other steps, only one can be between the check of the lease and its call.
        unannounced = [name for name, _ in late if name not in begun]
        assert len(unannounced) <= 1, f"begun without the lease: {unannounced}"
        assert not {name for name, _ in late} & finished, f"finished, and run again on waking: {late}"
        return None

    async def _check_end(self, child, finished):
        """`finished` is the work that was on record when the process began. Returns its exit code."""
        code = await ended(child)
        assert code in (0, WOKEN, -signal.SIGKILL)
        self.counts["kills"] += code == -signal.SIGKILL
        ran = {name for name, _, _ in self._notes("ran", child)}
        assert not ran & finished, f"finished, and run again: {ran & finished}"
        seen = {event for (event,) in self._notes("saw", child)}
        assert seen <= {event.id for event in (await self._session()).events}, (
            "an event was yielded, then lost"
        )
        return code

    def _check_keys(self):
        keys = defaultdict(set)
        for name, kind, key in self._notes("ran"):
            if key:
                keys[kind, name].add(key)
        assert all(len(used) == 1 for used in keys.values()), f"called again under another key: {keys}"
        for kind in ("tool", "once"):
            used = [key for (other, _), (key,) in keys.items() if other == kind]
            assert len(used) == len(set(used)), f"two calls share a key: {keys}"

    async def _finished(self):
        session = await self._session()
        stored = filter(None, map(_finished_work, session.events if session else ()))
        return {*stored, *(name for (name,) in self._notes("done"))}

    async def _session(self):
        return await self.service.get_session(app_name="chaos", user_id="u", session_id=self.session_id)

    def _notes(self, what, child=None):
        notes = map(json.loads, self.log.lines)
        return [facts for pid, kind, *facts in notes if kind == what and (child is None or pid == child.pid)]


def _wake(child):
    if child.exitcode is None:
        os.kill(child.pid, signal.SIGCONT)


def _finished_work(event):
    match event.execution:
        case ToolExecutionMetadata(phase=ExecutionPhase.COMPLETE, tool_name=name):
            return f"{event.invocation_id} {name}"
        case (
            NodeExecutionMetadata(phase=ExecutionPhase.COMPLETE)
            | ModelExecutionMetadata(phase=ExecutionPhase.COMPLETE)
        ):
            return f"{event.invocation_id} {event.execution.path.rpartition('/')[2]}"
    return None


def _state(session):
    return {key: value for key, value in session.state.items() if key != "last_response_id"}


def _events(session):
    """Events without their ids and times. Parallel branches give them in any order."""
    return Counter(
        (
            event.invocation_id,
            event.author,
            event.get_text(),
            event.outcome,
            str([call.name for call in event.get_function_calls()]),
            str([response.response for response in event.get_function_responses()]),
            event.execution and (event.execution.path, event.execution.phase),
            str(event.actions.state_delta.get("log")),
        )
        for event in session.events
    )
