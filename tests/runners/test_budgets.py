import asyncio
import random
import subprocess
import sys

import pytest

from plait.agents import LlmAgent, Window
from plait.errors import InvalidArgument, LimitExceeded, ModelError, RunFailed
from plait.graph import END, Command, ModelExecutionMetadata, Send, State, StateGraph
from plait.models import FallbackModel, LlmResponse
from plait.testing import ScriptedModel, tool_call
from plait.tools import FunctionTool
from plait.types import Content, Part, UsageMetadata
from tests.support.graphs import App, agent_of, link, results, side_by_side

# A thousandth of a dollar for each token of a reply.
PRICES = {"scripted": {"input": 0, "output": 1000}}
OPENAI, ANTHROPIC = "https://api.openai.com", "https://api.anthropic.com"


def reply(output=10, prompt=0, part=None, **counts):
    usage = UsageMetadata(
        prompt_token_count=prompt, candidates_token_count=output, total_token_count=prompt + output, **counts
    )
    return LlmResponse(content=Content(role="model", parts=[part or Part(text="Done.")]), usage=usage)


def hosted(name, server_url, *replies, provider="openai"):
    model = ScriptedModel(list(replies), model_name=name)
    model.provider, model.server_url = provider, server_url
    return model


def fan_out(count, add):
    graph = StateGraph(State)
    add(graph)
    graph.add_conditional_edges("__start__", lambda state: [Send("work", dict(state)) for _ in range(count)])
    return graph


class Gauge:
    """Counts the work that is under way at once. Time passes in turns of the event loop."""

    now = most = 0

    async def work(self, turns=20):
        self.now += 1
        self.most = max(self.most, self.now)
        for _ in range(turns):
            await asyncio.sleep(0)
        self.now -= 1


@pytest.mark.parametrize(
    ("name", "server_url", "cost"),
    [
        # 500 fresh tokens, 200 read from the cache, 300 written to it, and 100 of output.
        ("claude-sonnet-4-5", ANTHROPIC, (500 * 3 + 200 * 0.3 + 300 * 3.75 + 100 * 15) / 1e6),
        ("gpt-4o", OPENAI, (800 * 2.5 + 200 * 1.25 + 100 * 10) / 1e6),
        ("gpt-4o", "http://localhost:8000", None),
        ("gpt-4o", "https://models.example.com", None),
        ("no-such-model", OPENAI, None),
    ],
)
async def test_cost_is_by_the_price_of_whoever_serves_the_model(name, server_url, cost):
    used = reply(100, 1000, cached_content_token_count=200, cache_write_token_count=300)
    app = App(LlmAgent("a", model=hosted(name, server_url, used)))
    events = await app.send()
    stored = await app.session()
    [call] = [it for it in map(ModelExecutionMetadata.from_event, stored.events) if it and it.usage]
    assert [events[-1].usage_metadata.cost, call.usage.cost, stored.usage.cost] == [pytest.approx(cost)] * 3


async def test_own_prices_come_before_the_table():
    used = reply(100, 1000, cached_content_token_count=200, cache_write_token_count=300)
    prices = {"gpt-4o": {"input": 1, "output": 2, "cache_read": 0.5}}
    result = await App(LlmAgent("a", model=hosted("gpt-4o", OPENAI, used)), prices=prices).run()
    assert result.usage.cost == pytest.approx((800 + 200 * 0.5 + 100 * 2) / 1e6)


@pytest.mark.parametrize("order", [("priced", "unpriced"), ("unpriced", "priced")])
async def test_one_call_without_a_price_makes_the_turns_cost_unknown(order):
    graph = StateGraph(State)
    graph.add_llm_node("priced", ScriptedModel([reply()]), "")
    graph.add_llm_node("unpriced", hosted("mine", "http://localhost", reply()), "")
    result = await App(link(graph, *order), prices=PRICES).run()
    assert (result.usage.cost, result.usage.total_token_count) == (None, 20)


async def test_fallbacks_reply_costs_what_the_model_that_gave_it_charges():
    model = FallbackModel(hosted("gpt-4o", OPENAI, ModelError("Down.")), ScriptedModel([reply(7)]))
    result = await App(LlmAgent("a", model=model), prices=PRICES, max_cost=1).run()
    assert result.usage.cost == pytest.approx(0.007)


def test_max_cost_with_a_local_fallback_is_refused_when_the_runner_is_built():
    model = FallbackModel(ScriptedModel([]), hosted("gpt-4o", "http://localhost:8000"))
    with pytest.raises(InvalidArgument, match="'gpt-4o' at http://localhost:8000 has no known price"):
        App(LlmAgent("a", model=model), prices=PRICES, max_cost=1)


def test_max_cost_with_an_unpriced_summarizer_is_refused_when_the_runner_is_built():
    window = Window(8000, summarizer=hosted("small", "http://localhost:8000"))
    with pytest.raises(InvalidArgument, match="'small' at"):
        App(LlmAgent("a", model=ScriptedModel([]), window=window), prices=PRICES, max_cost=1)


async def test_max_cost_with_a_later_model_that_the_table_lacks_fails_before_any_call():
    graph, first = StateGraph(State), hosted("gpt-4o", OPENAI, reply())
    graph.add_llm_node("first", first, "", error_handler=lambda state: {})
    graph.add_agent_node("second", LlmAgent("a", model=hosted("no-such-model", OPENAI)))
    with pytest.raises(RunFailed, match=r"'no-such-model' at .* has no known price"):
        await App(link(graph, "first", "second"), max_cost=1).run()
    assert first.requests == []


@pytest.mark.parametrize(
    "options",
    [
        {"max_cost": 0},
        {"max_cost": "1"},
        {"max_cost": float("nan")},
        {"max_parallel": 0},
        {"max_parallel_model_calls": 1.5},
        {"prices": [1]},
        {"prices": {"m": {"input": 1}}},
        {"prices": {"m": {"input": 1, "output": -1}}},
        {"prices": {"m": {"input": 1, "output": 1, "cached": 1}}},
    ],
)
def test_wrong_limit_is_refused_by_name(options):
    with pytest.raises(InvalidArgument, match=next(iter(options))):
        App(LlmAgent("a", model=ScriptedModel([])), **options)


async def test_cost_lasts_through_a_pause_and_a_raised_limit_and_starts_anew_each_turn():
    def pay():
        return "paid"

    model = ScriptedModel(lambda request: reply(part=None if results(request) else tool_call("pay")))
    agent = LlmAgent("a", model=model, tools=[FunctionTool(pay, require_approval=True)])
    app = App(agent, prices=PRICES, max_cost=0.01)
    [approval] = (await app.send()).questions
    with pytest.raises(RunFailed, match=r"max_cost=0.01 \(it used 0.01\)"):
        await app.answer(approval, {"status": "approved"})
    assert (await App(agent, app.service, prices=PRICES, max_cost=1).resume())[-1].usage_metadata.cost == 0.02
    assert (await app.run()).usage.cost == 0.01


async def test_replies_without_usage_are_not_free():
    def ping():
        return "pong"

    model = ScriptedModel(lambda request: LlmResponse(content=Content(parts=[tool_call("ping")])))
    app = App(LlmAgent("a", model=model, tools=[ping]), prices=PRICES, max_cost=0.03)
    with pytest.raises(RunFailed, match="max_cost"):
        await app.run()
    assert (await app.session()).usage.cost is None


LENGTHS = {
    "equal": lambda dice: 50,
    "tiny": lambda dice: 2,
    "varied": lambda dice: dice.randint(10, 600),
    "a long tail": lambda dice: 1500 if dice.random() < 0.3 else 20,
}


@pytest.mark.parametrize("lengths", LENGTHS)
async def test_fan_out_of_200_calls_runs_wide_and_ends_near_max_cost(lengths):
    dice, gauge = random.Random(1), Gauge()
    sizes = [LENGTHS[lengths](dice) for _ in range(200)]
    max_cost = sum(sizes) / 1000 / 2

    async def respond(request):
        # A long reply takes longer, so the short ones come first.
        await gauge.work(100 + (size := sizes.pop()) // 10)
        return reply(size)

    graph = fan_out(200, lambda graph: graph.add_llm_node("work", ScriptedModel(respond), ""))
    app = App(graph, prices=PRICES, max_cost=max_cost)
    with pytest.raises(RunFailed) as failure:
        await app.run()
    assert isinstance(failure.value.__cause__, LimitExceeded)
    assert 0.9 <= (await app.session()).usage.cost / max_cost <= 1.1
    assert gauge.most >= 20


async def test_max_parallel_caps_a_graphs_nodes():
    gauge = Gauge()

    async def work(state):
        await gauge.work()

    events = await App(fan_out(12, lambda graph: graph.add_node("work", work)), max_parallel=3).send()
    assert (gauge.most, len(events.finished)) == (3, 12)


@pytest.mark.parametrize("handler", [None, "fails", "mends"])
async def test_node_that_waits_for_its_turn_begins_only_if_the_graph_has_not_failed(handler):
    ran = []

    async def broken(state):
        await asyncio.sleep(0)
        raise OSError("Down.")

    async def handle(state):
        if handler == "fails":
            raise OSError("Still down.")
        return Command(goto=END)

    async def later(state):
        ran.append("later")

    graph = StateGraph(State)
    graph.add_node("broken", broken, error_handler=handler and handle)
    graph.add_node("later", later)
    app = App(side_by_side(graph, "broken", "later"), max_parallel=1)
    [outcome] = await asyncio.gather(app.run(), return_exceptions=True)
    assert (isinstance(outcome, RunFailed), ran) == ((False, ["later"]) if handler == "mends" else (True, []))


async def test_limits_of_one_hold_across_sessions_and_do_not_deadlock_nested_agents():
    gauge = Gauge()

    async def respond(request):
        await gauge.work()
        return "Done."

    inner = fan_out(3, lambda graph: graph.add_llm_node("work", ScriptedModel(respond), ""))
    outer = fan_out(2, lambda graph: graph.add_agent_node("work", agent_of(inner, "inner")))
    runner = App(outer, max_parallel=1, max_parallel_model_calls=1).runner
    done = await asyncio.gather(*(runner.run("hi", user_id="u") for _ in range(3)))
    assert (gauge.most, [result.text for result in done]) == (1, ["Done."] * 3)


def test_table_of_prices_is_not_loaded_for_a_model_that_it_cannot_have():
    program = (
        "import asyncio, sys; from plait.agents import LlmAgent; from plait.testing import ScriptedModel;"
        "from tests.support.graphs import App; asyncio.run(App(LlmAgent('a', model=ScriptedModel('Hi'))).run());"
        "sys.exit('genai_prices' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
