"""An older and a newer worker on one task queue, on a real Temporal server."""

from plait.graph import GraphAgent, State, StateGraph, interrupt
from plait.runners import answer
from tests.support.waiting import until


class Till(State):
    dollars: int
    cents: int


def till(version):
    async def price(state):
        return {"dollars": 7} if version == 1 else {"cents": 700}

    async def ask(state):
        interrupt("first?"), interrupt("second?")
        return {"last_response": f"version {version} paid {state.get('cents')}"}

    def migrate(state, from_version):
        return state | {"cents": state["dollars"] * 100}

    name, options = ("ask", {}) if version == 1 else ("approve", {"version": 2, "migrate": migrate})
    graph = StateGraph(Till).add_node("price", price).add_node(name, ask, formerly="ask" if options else None)
    return GraphAgent("flow", graph=graph.set_entry_point("price").add_edge("price", name).compile(**options))


async def test_older_worker_leaves_a_newer_sessions_messages_for_a_newer_worker(site_of, caplog):
    site = site_of(till(1))
    async with site.worker():
        first = await site.run()
    async with site.worker(site.runner(till(2))):
        second = await site.answer(first, {})

    await site.work()
    run = await site.send(answer({second.interrupts[0].id: {}}))
    await until(lambda: "last run by version 2, and this is version 1" in caplog.text)
    assert len(await site.records("i/")) == 1
    assert (await site.run(session_id="another")).status == "paused"

    await site.work(site.runner(till(2)))
    assert (await run.result()).text == "version 2 paid 700"
