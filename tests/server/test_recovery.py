"""Servers that take up each other's runs. `test_command.py` does it with real kills."""

import asyncio

from plait.sessions import InMemorySessionService
from tests.server.harness import Gate, S, echo
from tests.support.graphs import chain


async def cut_off(client, gate):
    """Stop a server while its run waits at the gate."""
    await gate.reached.wait()
    gate.reached.clear()
    await client.api.state.plait.drain()


async def stalled(serve, gate):
    """The session service of a run that no server has."""
    client = await serve(gate.graph, service := InMemorySessionService())
    await asyncio.gather(client.say(), cut_off(client, gate))
    return service


async def test_a_server_that_is_up_takes_over_from_a_peer_and_its_follower_gets_the_result(serve):
    gate, service = Gate(), InMemorySessionService()
    client, peer = await serve(gate.graph, service), await serve(gate.graph, service, lease_seconds=1)
    running = asyncio.create_task(client.say())
    await gate.reached.wait()
    async with peer.following("GET", f"{S}/events?until=result") as stream:
        await cut_off(client, gate)
        gate.opened.set()
        read = [frame async for frame in stream]
    assert (await running).status_code == 503
    assert (read[-1].data["text"], gate.calls) == ("You said hi", ["first", "wait", "wait"])


async def test_a_run_that_is_drained_at_one_step_again_and_again_goes_on(serve):
    gate = Gate()
    service = await stalled(serve, gate)
    for _ in range(4):
        await cut_off(await serve(gate.graph, service), gate)
    gate.opened.set()
    await (await serve(gate.graph, service)).reaches("completed")
    assert gate.calls == ["first", *["wait"] * 6]


async def test_a_run_that_no_longer_fits_the_graph_fails_and_is_kept(serve):
    gate = Gate()
    service = await stalled(serve, gate)
    changed = await serve(chain(echo), service)
    result = (await changed.streamed("GET", f"{S}/events?until=result"))[-1].data
    assert result["status"] == "failed"
    assert "'wait'" in result["error"]
    gate.opened.set()
    assert (await (await serve(gate.graph, service)).post(f"{S}/resume")).json()["text"] == "You said hi"
    assert gate.calls == ["first", "wait", "wait"]
