import threading
from types import SimpleNamespace
from typing import Annotated

import pytest
from langchain_core.documents import Document
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolArg, InjectedToolCallId, Tool, ToolException, tool
from langgraph.prebuilt import InjectedState, InjectedStore, ToolRuntime
from langgraph.store.base import BaseStore
from langgraph.types import Command, interrupt

from plait.agents import LlmAgent
from plait.memory import MemoryStore
from plait.runners import answer
from plait.testing import ScriptedModel, tool_call
from plait.tools import LangChainTool
from tests.support.graphs import App, results


def app_calling(given, args=None, **options):
    model = ScriptedModel([tool_call(given.name, **args or {}), "Done."])
    return App(LlmAgent("agent", model=model, tools=[given]), **options), model.requests


async def result_of(given, args=None, **options):
    app, requests = app_calling(given, args, **options)
    await app.send()
    return results(requests[-1])[0]


@tool
def double(number: int):
    """Double a number."""
    assert threading.current_thread() is not threading.main_thread()
    return number * 2


@tool
async def halve(number: int):
    """Halve a number."""
    return number // 2


class Negate(BaseTool):
    name: str = "negate"
    description: str = "Negate a number."

    def _run(self, number: int):
        return -number


@pytest.mark.parametrize(
    ("given", "args", "expected"),
    [
        (double, {"number": "4"}, "8"),
        (halve, {"number": 4}, "2"),
        (Negate(), {"number": 4}, "-4"),
        (Tool("shout", lambda text: text.upper(), "Shout."), {"__arg1": "hi"}, "HI"),
    ],
)
async def test_each_kind_of_tool_runs(given, args, expected):
    assert await result_of(given, args) == {"result": expected}


async def test_wrong_arguments_are_an_error_result():
    assert "number" in (await result_of(double, {"number": "four"}))["error"]


@pytest.mark.parametrize(
    ("handling", "says"), [(False, "No stock."), (True, "No stock."), ("Later.", "Later.")]
)
async def test_tool_exception_is_an_error_result(handling, says):
    @tool
    def order():
        """Order."""
        raise ToolException("No stock.")

    order.handle_tool_error = handling
    assert await result_of(order) == {"error": says}


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
async def test_injected_arguments_come_from_the_run_and_never_from_the_model():
    got = {}

    @tool
    def look(
        topic: str,
        account: Annotated[str, InjectedToolArg],
        call_id: Annotated[str, InjectedToolCallId],
        said: Annotated[list, InjectedState("messages")],
        store: Annotated[BaseStore, InjectedStore()],
        runtime: ToolRuntime,
        config: RunnableConfig,
    ):
        """Look."""
        runtime.stream_writer("halfway")
        store.put(("shared",), "seen", {"text": topic})
        got.update(locals())

    deps = SimpleNamespace(account="mine")
    async with MemoryStore(embedder=None) as memory:
        args = {"topic": "tea", "account": "theirs"}
        app, requests = app_calling(look, args, deps=lambda _: deps, memory=memory)
        events = await app.send()
        assert results(requests[-1]) == [{"result": "null"}]
        kept = await memory.for_agent("agent", "u").as_langgraph_store().aget(("shared",), "seen")
    assert list(requests[0].tools[0].parameters["properties"]) == ["topic"]
    assert (got["account"], got["runtime"].context, kept.value) == ("mine", deps, {"text": "tea"})
    assert got["call_id"] == got["runtime"].tool_call_id == requests[1].contents[1].get_function_calls()[0].id
    assert [(message.type, message.content) for message in got["said"]] == [("human", "hi")]
    assert got["config"]["configurable"]["thread_id"] == "s"
    assert [event.custom_metadata["progress"] for event in events if event.custom_metadata] == ["halfway"]


async def test_injected_argument_that_nothing_supplies_is_named():
    @tool
    def look(account: Annotated[str, InjectedToolArg]):
        """Look."""

    assert "injected argument 'account'" in (await result_of(look, {"account": "theirs"}))["error"]


async def test_artifact_goes_to_an_event_and_an_image_to_the_model():
    @tool(response_format="content_and_artifact")
    def search():
        """Search."""
        image = {"type": "image", "base64": "AAEC", "mime_type": "image/png"}
        return [{"type": "text", "text": "One hit."}, image], [Document("The whole page.")]

    app, requests = app_calling(search)
    await app.send()
    [artifact] = [it.custom_metadata["artifact"] for it in (await app.session()).events if it.custom_metadata]
    assert artifact[0]["page_content"] == "The whole page."
    [result] = requests[-1].contents[-1].get_function_responses()
    assert result.response == {"result": ["One hit.", "[attachment 1: image/png]"]}
    assert result.parts[0].inline_data.data == b"\0\1\2"


async def test_command_updates_the_state():
    @tool
    def rename(runtime: ToolRuntime):
        """Rename."""
        return Command(
            update={"name": "Mia", "messages": [ToolMessage("Ok.", tool_call_id=runtime.tool_call_id)]}
        )

    app, requests = app_calling(rename)
    assert (await app.run()).state["name"] == "Mia"
    assert results(requests[-1]) == [{"result": "Ok."}]


async def test_approval_and_then_two_interrupts_of_a_sync_tool():
    @tool
    def greet():
        """Greet."""
        return f"{interrupt('First?')} {interrupt('Last?')}"

    app, requests = app_calling(LangChainTool(greet, require_approval=True))
    result = await app.run()
    for response in ({"status": "approved"}, {"value": "Mia"}, {"value": "Berg"}):
        result = await app.run(answer({result.interrupts[0].id: response}))
    assert results(requests[-1]) == [{"result": "Mia Berg"}]


async def test_injected_value_that_the_tool_rejects_is_in_no_event():
    @tool
    def look(token: Annotated[int, InjectedToolArg]):
        """Look."""

    app, requests = app_calling(look, deps=lambda _: {"token": "sk-secret"})
    await app.send()
    assert "token" in results(requests[-1])[0]["error"]
    assert "sk-secret" not in repr((await app.session()).events)


async def test_deps_are_in_no_warning(recwarn):
    @tool
    def look(runtime: ToolRuntime):
        """Look."""
        return runtime.context["token"][:2]

    assert await result_of(look, deps=lambda _: {"token": "sk-secret"}) == {"result": "sk"}
    assert not any("sk-secret" in str(warning.message) for warning in recwarn)


def test_return_direct_is_said_to_have_no_effect(caplog):
    LangChainTool(double.model_copy(update={"return_direct": True}))
    assert "return_direct" in caplog.text
