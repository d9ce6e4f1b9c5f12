"""A support desk that uses every durable feature, and tells `ctx.deps` of each call that it makes.

Each version of it renames a node and moves a key of the state. All its customers say the same things.
"""

import json
import re
from contextvars import ContextVar
from functools import partial
from hashlib import sha256
from typing import Annotated

from plait.agents import Learning, LlmAgent, Window
from plait.graph import GraphAgent, State, StateGraph, append_list
from plait.middleware import Middleware, Redact
from plait.testing import ScriptedModel
from plait.tools import FunctionTool
from plait.types import FunctionCall

APP = "desk"
CARD = "4111 1111 1111 1111"
INSTRUMENTS = "oboe", "cello", "harp"
MESSAGES = [f"Order {n} broke. I play the {it}. Refund {CARD}." for n, it in enumerate(INSTRUMENTS, 1)]
SCHEDULED = f"Order {len(MESSAGES) + 1} is the weekly one."
SLEEP_SECONDS = 0.5
# The two parallel branches. The calls of each follow one another.
BRANCHES = "clerk", "bank"

_ID_OR_DATE = re.compile(r'"(id|date)": "[^"]+"')
_context = ContextVar("context")


def order_in(text):
    return int(re.search(r"Order (\d)", text)[1])


async def effect(ctx, name, branches):
    await ctx.deps(order_in(ctx.user_input), name, branches, ctx.idempotency_key)
    return f"{name} {order_in(ctx.user_input)}"


def once(ctx, name, branches):
    return ctx.once(name, partial(effect, ctx, name, branches))


class Stamp(Middleware):
    """Lets the models see the context, and marks what tools and models give."""

    async def on_model(self, ctx, request, call):
        _context.set(ctx)
        return await call(request)

    async def on_tool(self, ctx, tool_call, call):
        return {"checked": await call(tool_call)}

    async def on_output(self, ctx, text):
        return text.replace("Sorry", "We are sorry")


MIDDLEWARE = [Redact(r"\b(?:\d ?){15}\d\b"), Stamp()]


def model(name, reply):
    """A call is named for its request, so one that a fault has changed shows as another call."""

    async def respond(request):
        ctx = _context.get()
        said = [(it.role, it.get_text(), repr(it.get_function_responses())) for it in request.contents]
        order = order_in(ctx.user_input)
        digest = sha256(_ID_OR_DATE.sub("", repr(said)).encode()).hexdigest()
        await ctx.deps(order, f"{name} {digest[:6]}", ["clerk"])
        return reply(order, request.contents[-1])

    return ScriptedModel(respond, model_name=name, record=False)


def calls_then_says(tools, text):
    def reply(order, last):
        done = [result.name for result in last.get_function_responses()]
        rest = list(tools)[list(tools).index(done[0]) + 1 :] if done else list(tools)
        if order > len(MESSAGES) or not rest:
            return text
        args = {key: value.format(order) for key, value in tools[rest[0]].items()}
        return FunctionCall(id=f"{rest[0]}-{order}", name=rest[0], args=args)

    return reply


def propose(order, last):
    quote = f"I play the {INSTRUMENTS[order - 1]}"
    return json.dumps({"facts": [{"quote": quote, "fact": fact_of(order), "replaces": None}]})


def fact_of(order):
    return f"The user plays the {INSTRUMENTS[order - 1]}."


def build(version):
    paid = f"paid_{version}"
    keys = {"log": Annotated[list[str], append_list], paid: int}
    books = type(State)("Books", (State,), {"__annotations__": keys, "__module__": __name__})

    def migrate(state, from_version):
        state[paid] = state.pop(f"paid_{from_version}", 0)
        return state

    async def intake(ctx):
        return {"log": [await once(ctx, "intake", BRANCHES)]}

    async def look_up(ctx):
        return f"{await effect(ctx, 'look up', ['clerk'])} was paid with {CARD}"

    async def refund(ctx):
        return await effect(ctx, "refund", ["clerk"])

    async def bank(state, ctx):
        log = [await once(ctx, "ask the bank", ["bank"])]
        await ctx.sleep(SLEEP_SECONDS)
        log.append(await once(ctx, "remind the bank", ["bank"]))
        euros = await ctx.wait_for("paid")
        log.append(await once(ctx, "thank the bank", ["bank"]))
        return {"log": log, paid: state.get(paid, 0) * 10 + euros}

    async def close(state, ctx):
        return {"log": [await once(ctx, "close", BRANCHES)], "last_response": f"Paid {state[paid]}."}

    specialist = LlmAgent(
        "specialist",
        "Looks into an order.",
        model("specialist", calls_then_says({"look_up": {}}, "It did break.")),
        tools=[look_up],
    )
    steps = {"specialist": {"request": "Order {}?"}, "refund": {}}
    graph = StateGraph(books).add_node("intake", intake).add_node("close", close)
    graph.add_llm_node(
        "clerk",
        model("clerk", calls_then_says(steps, "Sorry for the trouble. " * 12)),
        "Help.",
        [specialist, FunctionTool(refund, require_approval=True)],
        window=Window(
            700, summarizer=model("summary", lambda order, last: f"Refunded before order {order}.")
        ),
    )
    # Not the clerk: the ids of recalled notes differ in size, so its window would fill at different calls.
    host = model("host", lambda order, last: "Enjoy your music.")
    graph.add_llm_node("host", host, "Be kind.", memory=Learning(model("learning", propose)))
    *former, name = (f"bank_{each}" for each in range(1, version + 1))
    graph.add_node(name, bank, formerly=former)
    graph.set_entry_point("intake").add_edge("intake", "clerk").add_edge("intake", name)
    graph.add_edge("clerk", "host").add_edge(["host", name], "close")
    return GraphAgent(APP, graph=graph.compile(version=version, migrate=migrate if former else None))
