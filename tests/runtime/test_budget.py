"""A spent budget ends the run, whatever code is around the model call, and a resume goes on from there."""

import asyncio
from contextlib import nullcontext, suppress

import pytest

from plait.agents import LlmAgent
from plait.errors import LimitExceeded, RunFailed
from plait.graph import START, Send, StateGraph
from plait.models import LlmResponse
from plait.testing import ScriptedModel, tool_call
from plait.types import GenerateContentConfig, UsageMetadata, as_content
from tests.support.graphs import App, link


@pytest.mark.parametrize("catches", [False, True])
@pytest.mark.parametrize("place", ["node", "once", "tool", "parallel tool", "once in a tool"])
async def test_budget_stop_is_never_a_result_and_a_resume_repeats_no_call(place, catches):
    model, handled = ScriptedModel(["one", "two", "three"]), []
    child = LlmAgent("child", model=model)

    async def ask(ctx):
        said = []
        for _ in range(3):
            with suppress(Exception) if catches else nullcontext():
                said += [event.get_text() async for event in child.run_async(ctx)]
        return " ".join(said)

    async def consult(ctx):
        return await (ctx.once("ask", lambda: ask(ctx)) if "once" in place else ask(ctx))

    async def node(ctx):
        return {"last_response": await consult(ctx)}

    options = {"retry": 3, "error_handler": lambda state, error: handled.append(error)}
    if "tool" in place:
        outer = ScriptedModel(
            [tool_call("consult"), lambda request: request.contents[-1].parts[0].function_response.response]
        )
        graph = StateGraph().add_llm_node(
            "work", outer, tools=[consult], tool_parallel="parallel" in place, **options
        )
    else:
        graph = StateGraph().add_node("work", node, **options)
    app = App(link(graph, "work"), max_model_calls=2)
    with pytest.raises(RunFailed, match="max_model_calls=2") as failure:
        await app.send()
    assert isinstance(failure.value.cause, LimitExceeded)
    assert ((await app.session()).status, handled) == ("failed", [])
    assert "one two three" in (await App(graph, app.service).resume()).text
    assert len(model.requests) == 3


def fan_out(reply, **options):
    graph = StateGraph().add_llm_node("ask", ScriptedModel(reply), **options)
    sends = [Send("ask", {"user_input": str(number)}) for number in range(30)]
    return graph.add_conditional_edges(START, lambda state: sends, ["ask"])


@pytest.mark.parametrize("cap", [None, 100])
async def test_fan_out_passes_max_tokens_by_about_one_call_and_loses_no_reply(cap):
    asked = []

    async def reply(request):
        asked.append(request.contents[-1].get_text())
        await asyncio.sleep(0)
        usage = UsageMetadata(prompt_token_count=1, candidates_token_count=99, total_token_count=100)
        return LlmResponse(content=as_content("ok", "model"), usage=usage)

    graph = fan_out(reply, generation_config=GenerateContentConfig(max_output_tokens=cap))
    app = App(graph, max_tokens=950)
    with pytest.raises(RunFailed, match="max_tokens=950"):
        await app.send()
    assert (await app.session()).usage.total_token_count == 100 * len(asked) == 1000
    await App(graph, app.service).resume()
    assert sorted(map(int, asked)) == list(range(30))


async def test_calls_run_at_once_while_the_budget_has_room_for_them():
    all_began = asyncio.Barrier(30)

    async def reply(request):
        async with asyncio.timeout(60):
            await all_began.wait()
        return "ok"

    assert (await App(fan_out(reply), max_tokens=1_000_000).run()).status == "completed"
