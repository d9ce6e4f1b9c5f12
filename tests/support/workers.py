"""What the recovery tests run in other processes."""

import os
import signal
from typing import Annotated

from plait.errors import PlaitError
from plait.graph import MemorySaverOption, State, StateGraph, append_list, interrupt
from plait.sessions import session_service
from tests.support.graphs import App, Events, agent_of, chain, side_by_side
from tests.support.waiting import until


class Logged(State):
    log: Annotated[list[str], append_list]


def step(name, log, then=None):
    async def action(state):
        log.add(name)
        if then:
            await then()
        return {"log": [name]}

    action.__name__ = name
    return action


async def die():
    os.kill(os.getpid(), signal.SIGKILL)


async def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def branches(log, then=None, option=None):
    """first, then sibling beside risky, then last."""
    graph = StateGraph(Logged)
    for name in ("first", "sibling", "risky", "last"):
        graph.add_node(name, step(name, log, then if name == "risky" else None))
    side_by_side(graph, "first").add_edge("first", "sibling").add_edge("first", "risky")
    return agent_of(graph.add_edge(["sibling", "risky"], "last"), option=option)


def unsaved_branches(log, then=None):
    return branches(log, then, MemorySaverOption())


def payment(log, then=None):
    async def decide(state):
        status = interrupt("Pay?")["status"]
        log.add(f"acted on {status}")
        if then:
            await then()
        return {"log": [status]}

    return agent_of(chain(decide, schema=Logged), option=MemorySaverOption())


async def send(url, build, log, then, message, barrier=None):
    async def after_sibling():
        if build in (branches, unsaved_branches):
            # An event is yielded only after its commit.
            await until(lambda: "sibling" in Events(app.events).finished)
        await then()

    async with session_service(url) as service:
        app = App(build(log, then and after_sibling), service, lease_seconds=0.5)
        if barrier:
            await app.session()
            barrier.wait(60)
        try:
            await app.send(message)
        except PlaitError as error:
            log.add(f"refused {type(getattr(error, 'cause', error)).__name__}")
