"""A step in which many `Send`s wait, and are answered one at a time."""

import operator
from collections import Counter
from typing import Annotated

import pytest

from plait.graph import START, Send, State, StateGraph, interrupt
from plait.runners import answer
from tests.support.graphs import IDS, App


class Payments(State):
    paid: Annotated[list, operator.add]


def payments(count, ran):
    async def approve(invoice):
        ran[invoice] += 1
        if invoice % 3 and interrupt({"about": {"invoice": invoice}}).get("unsure"):
            interrupt({"about": {"invoice": invoice}})
        return {"paid": [invoice]}

    async def report(state):
        return {"last_response": " ".join(map(str, state["paid"]))}

    graph = StateGraph(Payments).add_node("approve", approve).add_node("report", report)
    graph.add_conditional_edges(START, lambda state: [Send("approve", n) for n in range(count)])
    return graph.add_conditional_edges("approve", lambda state: "report")


def by_invoice(interrupts):
    return {each.payload["about"]["invoice"]: each for each in interrupts}


async def test_each_answer_runs_only_its_own_send_and_the_last_ends_the_step(connect):
    ran = Counter()
    apps = [App(payments(9, ran), connect()) for _ in range(2)]
    waiting = by_invoice((await apps[0].run()).interrupts)
    result = await apps[1].run(answer({waiting[4].id: {"unsure": True}}))
    assert sorted(by_invoice(result.interrupts)) == sorted(waiting)
    for turn, invoice in enumerate([7, 1, 4, 8, 5, 2]):
        waiting = by_invoice(result.interrupts)
        result = await apps[turn // 2 % 2].run(answer({waiting.pop(invoice).id: {}}))
        assert by_invoice(result.interrupts) == waiting
    assert result.text == "0 1 2 3 4 5 6 7 8"
    assert [ran[n] for n in range(9)] == [1, 2, 2, 1, 3, 2, 1, 2, 2]


async def test_changing_an_interrupt_that_was_handed_out_changes_no_later_one():
    app = App(payments(3, Counter()))
    first, second = (await app.run()).interrupts
    second.payload["about"]["invoice"] = "changed"
    assert list(by_invoice((await app.run(answer({first.id: {}}))).interrupts)) == [2]


async def test_interrupts_are_yielded_without_a_read_each_and_not_once_they_are_answered(monkeypatch):
    app, reads, yielded = App(payments(150, Counter())), [], []
    read = app.service._storage.read
    monkeypatch.setattr(app.service._storage, "read", lambda key: reads.append(key) or read(key))
    async for event in app.runner.run_async(**IDS, new_message="hi"):
        yielded += [event.interrupt] if event.outcome == "paused" else []
        if len(yielded) == 10:
            await app.run(answer({by_invoice((await app.session()).interrupts)[17].id: {}}))
    assert list(by_invoice(yielded)) == [n for n in range(150) if n % 3 and n != 17]
    assert len(reads) < len(yielded) / 2


@pytest.mark.parametrize("how", ["cancel", "delete"])
async def test_no_interrupt_is_yielded_after_the_consumer_has_ended_them_all_however_quickly(
    how, monkeypatch
):
    monkeypatch.setattr("plait.runtime.driver._FRESH_SECONDS", 60)
    app, yielded = App(payments(9, Counter())), 0
    async for event in app.runner.run_async(**IDS, new_message="hi"):
        yielded += event.outcome == "paused"
        if yielded == 2 and how == "cancel":
            await app.runner.cancel_run_async(**IDS)
        elif yielded == 2:
            await app.service.delete_session(app_name="app", **IDS)
    assert yielded == 2
