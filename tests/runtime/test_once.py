"""The keys of `ctx.once`, and that skipping an action changes nothing for the code after it."""

import asyncio
from typing import Annotated

import pytest

from plait.agents import LlmAgent
from plait.errors import RunFailed
from plait.graph import State, StateGraph, append_list, interrupt
from plait.testing import ScriptedModel, tool_call
from tests.support.graphs import App, chain, link, texts


class Logged(State):
    log: Annotated[list, append_list]
    room: str


def app_around(code, place, **options):
    """Runs `code(ctx)` in a node or in a tool."""

    async def work(ctx):
        await code(ctx)

    if place == "node":
        graph = StateGraph(Logged).add_node("work", work, **options)
    else:
        model = ScriptedModel(lambda request: "Done" if len(request.contents) > 1 else tool_call("work"))
        graph = StateGraph(Logged).add_llm_node("work", model, tools=[work], **options)
    return App(link(graph, "work"))


async def through_pauses(app):
    """Runs a turn, and answers each interrupt with its own payload."""
    events = await app.send()
    while events.questions:
        events = await app.answer(events.questions[0], events.questions[0].payload)
    return await app.state()


in_both = pytest.mark.parametrize("place", ["node", "tool"])


@in_both
async def test_each_action_of_a_loop_has_its_own_key_and_keeps_it_when_it_runs_again(place):
    calls, own = [], set()

    async def code(ctx):
        def pay(number):
            calls.append((number, ctx.idempotency_key))
            if number == 2:
                interrupt("Go on?")

        for number in range(4):
            await ctx.once("pay", lambda number=number: pay(number))
            own.add(ctx.idempotency_key)

    await through_pauses(app_around(code, place))
    assert [number for number, _ in calls] == [0, 1, 2, 2, 3]
    assert len(set(calls)) == len({key for _, key in calls}) == 4
    assert own == {calls[0][1]}


@in_both
async def test_concurrent_actions_keep_their_keys_when_they_begin_in_another_order(place):
    calls, order = [], ["a", "b", "c"]

    async def code(ctx):
        async def pay(name):
            calls.append((name, ctx.idempotency_key))
            return interrupt(name)["value"]

        order.reverse()
        paid = await asyncio.gather(
            *(ctx.once(name, lambda name=name: pay(name)) for name in order), return_exceptions=True
        )
        ctx.state["log"] = sorted(zip(order, map(str, paid), strict=True))

    state = await through_pauses(app_around(code, place))
    assert state["log"] == [("a", "a"), ("b", "b"), ("c", "c")]
    assert len(calls) > len(set(calls)) == len({key for _, key in calls}) == 3


@in_both
async def test_action_inside_a_skipped_one_is_not_taken_for_a_later_one_of_its_name(place):
    keys = []

    async def code(ctx):
        def pay(what):
            keys.append(ctx.idempotency_key)
            return what

        async def both():
            return [await ctx.once("pay", lambda: pay("a")), await ctx.once("pay", lambda: pay("b"))]

        paid = await ctx.once("both", both)
        paid.append(await ctx.once("pay", lambda: pay("c")))
        interrupt("Go on?")
        ctx.state["log"] = [*paid, await ctx.once("pay", lambda: pay("d"))]

    assert (await through_pauses(app_around(code, place)))["log"] == ["a", "b", "c", "d"]
    assert len(keys) == len(set(keys)) == 4


async def test_action_inside_another_has_a_key_of_its_own():
    keys = []

    async def code(ctx):
        async def order():
            keys.append(ctx.idempotency_key)
            await ctx.once("mail", lambda: keys.append(ctx.idempotency_key))

        await ctx.once("order", order)
        await ctx.once("order", order)

    await through_pauses(app_around(code, "node"))
    assert len(set(keys)) == 4


async def test_keys_differ_between_turns_and_between_tool_calls():
    keys = []

    async def pay(ctx):
        for _ in range(2):
            await ctx.once("pay", lambda: keys.append(ctx.idempotency_key))

    app = App(LlmAgent("a", model=ScriptedModel([[tool_call("pay")] * 2, "Paid"] * 2), tools=[pay]))
    await app.send(invocation_id="same")
    await app.send(invocation_id="same")
    assert len(set(keys)) == 8


@in_both
async def test_agent_after_a_skipped_action_gets_its_own_replies_and_sees_what_was_said(place):
    model = ScriptedModel(["first", "second", "third"])
    child = LlmAgent("child", model=model)

    async def code(ctx):
        async def ask():
            return [event.get_text() async for event in child.run_async(ctx)]

        said = await ctx.once("ask", ask) + await ask()
        interrupt("Go on?")
        ctx.state["log"] = said + await ask()

    assert (await through_pauses(app_around(code, place)))["log"] == ["first", "second", "third"]
    assert [text for text in texts(model.requests[2]) if text in ("first", "second")] == ["first", "second"]


async def test_memory_call_after_a_skipped_action_is_not_taken_for_one_inside_it(store):
    async def work(ctx, memory):
        async def note():
            await memory.log_event("step", "same")
            return len((await memory.events())["items"])

        seen = [await ctx.once("note", note)]
        interrupt("Go on?")
        return {"log": [*seen, await note()]}

    assert (await through_pauses(App(chain(work, schema=Logged), memory=store)))["log"] == [1, 2]


@in_both
async def test_interrupt_after_a_skipped_action_does_not_get_the_answer_to_one_inside_it(place):
    async def code(ctx):
        inner = await ctx.once("ask", lambda: interrupt("inner"))
        ctx.state["log"] = [inner["value"], interrupt("outer")["value"], interrupt("last")["value"]]

    assert (await through_pauses(app_around(code, place)))["log"] == ["inner", "outer", "last"]


async def test_event_after_a_skipped_action_is_stored_though_one_inside_it_was_alike():
    async def work(ctx, writer):
        await ctx.once("say", lambda: writer.write_text("tick", partial=False))
        interrupt("Go on?")
        writer.write_text("tick", partial=False)
        interrupt("Sure?")

    app = App(chain(work))
    await through_pauses(app)
    assert [event.get_text() for event in (await app.session()).events].count("tick") == 2


@in_both
async def test_writes_of_a_skipped_action_count_once_and_in_their_place(place):
    async def code(ctx):
        def reserve():
            ctx.state["room"] = "4"
            ctx.state["log"].append("inside")

        ctx.state["log"].append("before")
        await ctx.once("reserve", reserve)
        interrupt("Go on?")
        ctx.state["log"].append(f"after {ctx.state['room']}")

    state = await through_pauses(app_around(code, place))
    assert (state["room"], state["log"]) == ("4", ["before", "inside", "after 4"])


async def test_list_that_was_read_before_an_action_can_still_be_edited_after_it():
    async def code(ctx):
        log = ctx.state["log"]
        await ctx.once("note", lambda: ctx.state["log"].append("inside"))
        log.append("after")

    assert (await through_pauses(app_around(code, "node")))["log"] == ["inside", "after"]


async def test_action_that_the_code_tried_again_after_an_error_takes_effect_once():
    paid, errors = set(), [TimeoutError()]

    async def code(ctx):
        def pay():
            if errors:
                raise errors.pop()
            paid.add(ctx.idempotency_key)

        try:
            await ctx.once("pay", pay)
        except TimeoutError:
            await ctx.once("pay", pay)
        interrupt("Go on?")

    await through_pauses(app_around(code, "node"))
    assert len(paid) == 1


@pytest.mark.parametrize("collects", [False, True])
async def test_action_whose_error_failed_its_node_is_called_again_though_later_ones_succeeded(collects):
    sent, down = [], {"a"}

    async def send(item):
        await asyncio.sleep(0)
        if item in down:
            raise ConnectionError(item)
        sent.append(item)

    async def code(ctx):
        one_at_a_time = asyncio.Lock()

        async def one(item):
            async with one_at_a_time:
                await ctx.once("send", lambda: send(item))

        for error in filter(None, await asyncio.gather(*map(one, "abc"), return_exceptions=collects)):
            raise error

    app = app_around(code, "node")
    with pytest.raises(RunFailed):
        await app.send()
    down.clear()
    await app.resume()
    assert set(sent) == {"a", "b", "c"}


async def test_action_that_failed_is_not_called_again_after_a_pause_once_another_took_its_place():
    paid, errors = [], [ConnectionError()]

    def card():
        if errors:
            raise errors.pop()
        paid.append("card")

    async def code(ctx):
        try:
            await ctx.once("card", card)
        except ConnectionError:
            await ctx.once("invoice", lambda: paid.append("invoice"))
        interrupt("Go on?")

    await through_pauses(app_around(code, "node"))
    assert paid == ["invoice"]
