"""Each name, argument and option that a ported program may use, used as such programs use it.

Porting must stay a rename, so nothing here uses what Plait adds, but for its scripted model.
"""

import threading
from datetime import datetime
from functools import partial
from typing import Any

import pytest
from google.genai import types as genai
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.vectorstores import InMemoryVectorStore
from pydantic import BaseModel
from typing_extensions import Annotated  # noqa: UP035

from plait import agents
from plait.agents import BaseAgent, LlmAgent
from plait.code_executors import BaseCodeExecutor, ContainerCodeExecutor, UnsafeLocalCodeExecutor
from plait.context import InvocationContext
from plait.errors import RunFailed
from plait.events import Event, LongRunningEvent
from plait.graph import (
    END,
    START,
    STATE_KEY_LAST_RESPONSE,
    STATE_KEY_LAST_RESPONSE_ID,
    STATE_KEY_LAST_TOOL_RESPONSE,
    STATE_KEY_MESSAGES,
    STATE_KEY_NODE_RESPONSES,
    STATE_KEY_NODE_STRUCTURED,
    STATE_KEY_USER_INPUT,
    AsyncEventWriter,
    CompiledStateGraph,
    EventUtils,
    EventWriter,
    ExecutionPhase,
    GraphAgent,
    MemorySaverOption,
    ModelExecutionMetadata,
    NodeCallbackContext,
    NodeCallbacks,
    NodeConfig,
    NodeExecutionMetadata,
    State,
    StateGraph,
    StateMapper,
    SubgraphResult,
    ToolExecutionMetadata,
    append_list,
    interrupt,
    merge_dict,
    messages_reducer,
)
from plait.knowledge import LangchainKnowledgeSearchTool
from plait.memory import MemoryStore
from plait.models import LLMModel, OpenAIModel
from plait.runners import Runner
from plait.sessions import InMemorySessionService, RedisSessionService, SqlSessionService
from plait.testing import ScriptedModel, tool_call
from plait.tools import (
    AgentTool,
    BaseToolSet,
    FunctionTool,
    McpStdioServerParameters,
    MCPToolset,
    SseConnectionParams,
    StdioConnectionParams,
    StreamableHTTPConnectionParams,
)
from plait.types import Content, FunctionResponse, GenerateContentConfig, Part
from tests.support.graphs import App, link, texts
from tests.support.mcp_servers import SDK_SERVER, listening
from tests.support.model_server import Http, ModelServer, Reply, call
from tests.support.servers import free_port

IDS = {"user_id": "reader", "session_id": "visit"}
KEY = {"app_name": "library", **IDS}
either_way = pytest.mark.parametrize("by_position", [False, True], ids=["by keyword", "by position"])


class Loan(State):
    title: str
    shelf: str
    user_card: str
    review: Any
    log: Annotated[list[dict[str, Any]], append_list]
    copies: Annotated[dict[str, Any], merge_dict]
    messages: Annotated[list[genai.Content], messages_reducer]


class Rating(BaseModel):
    stars: int


class Program:
    """Keeps its agent and its session service, and makes and closes a Runner for each turn."""

    def __init__(self, graph, service=None):
        is_graph = isinstance(graph, StateGraph)
        self.agent = (
            GraphAgent(name="desk", description="Lends", graph=graph.compile()) if is_graph else graph
        )
        self.service = service or InMemorySessionService()

    async def turn(self, message="Dune"):
        content = Content(parts=[Part.from_text(text=message)]) if isinstance(message, str) else message
        runner = Runner(app_name="library", agent=self.agent, session_service=self.service)
        self.events = []
        try:
            async for event in runner.run_async(**IDS, new_message=content):
                self.events.append(event)
        finally:
            await runner.close()
        return (await self.service.get_session(**KEY)).state

    def metadata(self, kind):
        return [found for event in self.events if (found := kind.from_event(event))]


def invoke(function, by_position, leading, **options):
    return function(*leading.values(), **options) if by_position else function(**leading, **options)


def writes(**update):
    async def node(state: Loan) -> dict[str, Any]:
        return update

    return node


def graph_of(*actions, callbacks=None):
    graph = StateGraph(Loan, callbacks=callbacks)
    for number, action in enumerate(actions):
        graph.add_node(name=f"n{number}", action=action)
    return link(graph, *(f"n{number}" for number in range(len(actions))))


async def run_node(method, by_position, leading, node_type, before=None, **options):
    """Run one node after `n0`, and check the options that all nodes have. Returns the state."""
    graph, seen = graph_of(before or writes()), []
    callbacks = NodeCallbacks()
    callbacks.register_before_node(
        lambda ctx, state: seen.append((ctx.node_id, ctx.node_name, ctx.node_type))
    )
    config = NodeConfig(name="Shown", description="Does work", metadata={"team": "loans"})
    invoke(getattr(graph, method), by_position, leading, config=config, callbacks=callbacks, **options)
    graph.add_edge("n0", "work")
    program = Program(graph)
    state = await program.turn()
    assert seen == [("work", "Shown", node_type)]
    assert program.agent.graph.get_node_config("work").metadata == {"team": "loans"}
    reports = program.metadata(NodeExecutionMetadata)[2:]
    own = [(it.phase, it.node_type, it.node_description, it.error) for it in reports if it.node_id == "work"]
    assert own == [
        (phase, node_type, "Does work", None) for phase in (ExecutionPhase.START, ExecutionPhase.COMPLETE)
    ]
    return state


async def find_shelf(title: str) -> dict[str, str]:
    return {"shelf": f"{title[0]}4"}


@either_way
async def test_function_node(by_position):
    state = await run_node(
        "add_node", by_position, {"name": "work", "action": writes(shelf="D4")}, "function"
    )
    assert state["shelf"] == "D4"


@either_way
async def test_llm_node_on_a_model_whose_key_and_url_are_empty(by_position, monkeypatch):
    with ModelServer([call("shelf", title="Dune"), call("shelf", title="Emma")], "On E4.") as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        settings = {
            "model_name": "m",
            "api_key": "",
            "base_url": "",
            "client_args": {"default_headers": {"x-a": "b"}},
        }
        state = await run_node(
            "add_llm_node",
            by_position,
            {"name": "work", "model": invoke(OpenAIModel, by_position, settings), "instruction": "Find it."},
            "llm",
            tools={"shelf": FunctionTool(find_shelf)},
            tool_parallel=by_position,
            max_tool_iterations=1,
            generation_config=GenerateContentConfig(temperature=0.3, max_output_tokens=50),
        )
    sent = server.requests[0]
    assert (sent["model"], sent["temperature"], sent["max_tokens"]) == ("m", 0.3, 50)
    assert [message["content"] for message in sent["messages"]] == ["Find it.", "Dune"]
    assert (server.headers[0]["authorization"], server.headers[0]["x-a"]) == ("Bearer sk-scripted-key", "b")
    assert state[STATE_KEY_LAST_RESPONSE] == state[STATE_KEY_NODE_RESPONSES]["work"] == "On E4."
    assert (state[STATE_KEY_LAST_RESPONSE_ID], state[STATE_KEY_LAST_TOOL_RESPONSE]) == (
        "reply-1",
        '{"shelf": "E4"}',
    )


async def test_llm_node_with_no_tools_and_a_genai_config_that_has_a_schema():
    config = genai.GenerateContentConfig(response_mime_type="application/json", response_schema=Rating)
    leading = {"name": "work", "model": ScriptedModel({"stars": 4}), "instruction": "Rate it."}
    state = await run_node("add_llm_node", False, leading, "llm", tools={}, generation_config=config)
    assert state[STATE_KEY_NODE_STRUCTURED]["work"] == {"stars": 4}


@either_way
@pytest.mark.parametrize(("language", "code"), [("python", "print(7)"), ("bash", "echo 7"), ("sh", "echo 7")])
async def test_code_node(by_position, language, code, tmp_path):
    kept = language == "sh"
    settings = {"timeout": 30, "work_dir": str(tmp_path) if kept else "", "clean_temp_files": not kept}
    executor = invoke(UnsafeLocalCodeExecutor, by_position, settings)
    leading = {"name": "work", "code_executor": executor, "code": code, "language": language}
    state = await run_node("add_code_node", by_position, leading, "code")
    assert state[STATE_KEY_NODE_RESPONSES]["work"] == "7\n"
    assert any(tmp_path.iterdir()) == kept


def test_both_executors_are_made_with_no_arguments():
    assert all(
        isinstance(kind(), BaseCodeExecutor) for kind in (UnsafeLocalCodeExecutor, ContainerCodeExecutor)
    )


@either_way
@pytest.mark.parametrize("query", ["Dune", lambda state: state.get(STATE_KEY_USER_INPUT, "")])
@pytest.mark.parametrize(("wanted", "found"), [(None, "Dune"), ({"lent": False}, "Emma")])
async def test_knowledge_node(by_position, query, wanted, found):
    store = InMemoryVectorStore(DeterministicFakeEmbedding(size=8))
    store.add_texts(["Dune", "Emma"], [{"lent": True}, {"lent": False}])
    settings = {"rag": store, "top_k": 1, "min_score": 0.0, "knowledge_filter": wanted}
    leading = {
        "name": "work",
        "query": query,
        "tool": invoke(LangchainKnowledgeSearchTool, by_position, settings),
    }
    state = await run_node("add_knowledge_node", by_position, leading, "knowledge")
    assert [passage["text"] for passage in state[STATE_KEY_NODE_RESPONSES]["work"]["documents"]] == [found]


@pytest.fixture(scope="module")
def mcp_url():
    port = free_port()
    with listening([*SDK_SERVER, str(port)], port):
        yield f"http://127.0.0.1:{port}"


@pytest.mark.parametrize(("transport", "by_position"), [("stdio", False), ("sse", False), ("http", True)])
async def test_mcp_node(transport, by_position, mcp_url):
    server = McpStdioServerParameters(command=SDK_SERVER[0], args=SDK_SERVER[1:], env={"LANG": "C.UTF-8"})
    params = {
        "stdio": StdioConnectionParams(server_params=server, timeout=60),
        "sse": SseConnectionParams(url=f"{mcp_url}/sse", timeout=60),
        "http": StreamableHTTPConnectionParams(url=f"{mcp_url}/mcp"),
    }
    toolset = invoke(MCPToolset, by_position, {"connection_params": params[transport]})
    leading = {"name": "work", "mcp_toolset": toolset, "selected_tool_name": "add", "req_src_node": "n0"}
    request = writes(node_responses={"n0": '{"a": 2, "b": 5}' if by_position else {"a": 2, "b": 5}})
    state = await run_node("add_mcp_node", by_position, leading, "tool", before=request)
    assert state[STATE_KEY_NODE_RESPONSES]["work"] == {"sum": 7}


@either_way
async def test_agent_node_and_its_mappers(by_position):
    model = ScriptedModel("A classic.")
    state = await run_node(
        "add_agent_node",
        by_position,
        {"node_id": "work", "agent": LlmAgent(name="critic", model=model)},
        "agent",
        before=writes(title="Emma", last_response="Ulysses"),
        isolated_messages=True,
        input_from_last_response=by_position,
        event_scope="reviews",
        input_mapper=StateMapper.rename({"title": STATE_KEY_USER_INPUT}),
        output_mapper=StateMapper.merge_response("review"),
    )
    assert texts(model.requests[0]) == ["Ulysses" if by_position else "Emma"]
    assert (state["review"], len(state[STATE_KEY_MESSAGES])) == ("A classic.", 1)


@pytest.mark.parametrize(
    ("mapper", "expected"),
    [
        (StateMapper.pick("title", "shelf"), ["Emma", "E4", None]),
        (StateMapper.exclude("title", "shelf"), [None, None, "77"]),
        (StateMapper.rename({"title": "shelf"}), [None, "Emma", None]),
        (
            StateMapper.combine(StateMapper.identity(), StateMapper.rename({"title": "shelf"})),
            ["Emma", "Emma", "77"],
        ),
        (StateMapper.identity(), ["Emma", "E4", "77"]),
        (StateMapper.filter_keys(lambda key: key.startswith("user_")), [None, None, "77"]),
    ],
)
async def test_nested_graph_gets_what_the_mapper_gives(mapper, expected):
    async def look(state: Loan):
        return {
            "review": [state.get(key) for key in ("title", "shelf", "user_card")],
            "last_response": "Seen.",
        }

    def take(parent_state: Loan, result: SubgraphResult):
        assert (parent_state["title"], result.last_response, result.structured_output) == (
            "Emma",
            "Seen.",
            None,
        )
        return {"review": result.final_state["review"]}

    graph = graph_of(writes(title="Emma", shelf="E4", user_card="77"))
    graph.add_agent_node("child", Program(graph_of(look)).agent, input_mapper=mapper, output_mapper=take)
    graph.add_edge("n0", "child")
    assert (await Program(graph).turn())["review"] == expected


@either_way
async def test_llm_agent_with_tools_transfers_to_a_child_that_has_a_schema(by_position, mcp_url):
    threads, heard = [], []

    def renew(days: int) -> str:
        threads.append(threading.current_thread())
        return "Renewed."

    rater = ScriptedModel({"stars": 5})
    child = LlmAgent(name="rater", model=rater, output_schema=Rating, disallow_transfer_to_parent=True)
    model = ScriptedModel([tool_call("renew", days=7), tool_call("transfer_to_agent", agent_name="rater")])
    settings = {
        "name": "host",
        "description": "Greets",
        "model": model,
        "instruction": "The book is {title}.",
        "tools": [find_shelf, FunctionTool(renew), MCPToolset(SseConnectionParams(url=f"{mcp_url}/sse"))],
        "sub_agents": [child],
        "generate_content_config": GenerateContentConfig(temperature=0.5),
    }
    callbacks = NodeCallbacks()
    callbacks.register_agent_event(lambda ctx, state, event: heard.append(event))
    graph = graph_of(writes(title="Emma"))
    graph.add_agent_node(
        "work", invoke(LlmAgent, by_position, settings), event_scope="hall", callbacks=callbacks
    )
    graph.add_edge("n0", "work")
    state = await Program(graph).turn()
    first = model.requests[0]
    assert (first.instruction, first.config.temperature) == ("The book is Emma.", 0.5)
    assert {"find_shelf", "renew", "add", "transfer_to_agent"} <= {tool.name for tool in first.tools}
    assert not rater.requests[0].tools
    assert [thread is threading.main_thread() for thread in threads] == [False]
    assert state[STATE_KEY_NODE_RESPONSES]["work"] == state[STATE_KEY_NODE_STRUCTURED]["work"] == {"stars": 5}
    assert [(it.author, it.branch) for it in heard if it.get_text()][-1] == ("rater", "hall.host.rater")


async def test_own_agent_is_a_node_and_a_graph_agent_takes_no_sub_agents():
    class Stamp(BaseAgent):
        async def _run_async_impl(self, ctx: InvocationContext):
            content = Content(role="model", parts=[Part(text=f"Stamped {ctx.state[STATE_KEY_USER_INPUT]}")])
            yield Event(invocation_id=ctx.invocation_id, author=self.name, branch=ctx.branch, content=content)

    state = await run_node(
        "add_agent_node", False, {"node_id": "work", "agent": Stamp(name="stamp")}, "agent"
    )
    assert state[STATE_KEY_LAST_RESPONSE] == "Stamped Dune"
    with pytest.raises(ValueError, match="add_agent_node"):
        GraphAgent(name="desk", graph=graph_of(writes()).compile(), sub_agents=[Stamp(name="stamp")])


@either_way
@pytest.mark.parametrize("path_map", [{"path_map": {"lend": "lend", "keep": END}}, {}])
async def test_edges_reducers_and_state_last_over_turns(by_position, path_map):
    graph, use = StateGraph(Loan), partial(invoke, by_position=by_position)
    for name in ("greet", "lend", "thank"):
        graph.add_node(name, writes(log=[{"at": name}], copies={name: 1}))
    use(graph.set_entry_point, leading={"key": "greet"})
    use(graph.add_conditional_edges, leading={"source": "greet", "path": lambda state: "lend", **path_map})
    use(graph.add_edge, leading={"start": "lend", "end": "thank"})
    use(graph.set_finish_point, leading={"key": "thank"})
    program = Program(graph)
    await program.turn("first")
    state = await program.turn("second")
    assert [entry["at"] for entry in state["log"]] == ["greet", "lend", "thank"] * 2
    assert (state["copies"], state[STATE_KEY_USER_INPUT]) == ({"greet": 1, "lend": 1, "thank": 1}, "second")


def test_state_keys_have_their_values():
    keys = [STATE_KEY_USER_INPUT, STATE_KEY_MESSAGES, STATE_KEY_LAST_RESPONSE, STATE_KEY_LAST_RESPONSE_ID]
    assert keys == ["user_input", "messages", "last_response", "last_response_id"]
    keys = [STATE_KEY_LAST_TOOL_RESPONSE, STATE_KEY_NODE_RESPONSES, STATE_KEY_NODE_STRUCTURED]
    assert keys == ["last_tool_response", "node_responses", "node_structured"]


async def test_genai_content_is_a_message_and_is_kept_in_state(sqlite_url):
    def said(role, text):
        return genai.Content(role=role, parts=[genai.Part.from_text(text=text)])

    model = ScriptedModel(["One.", "Two."])
    graph = graph_of(writes(messages=[said("model", "Welcome.")], review=said("user", "Kept.")))
    graph.add_llm_node("chat", model, "Chat.")
    graph.add_edge("n0", "chat")
    for text in ("Hello", "Again"):
        async with SqlSessionService(db_url=sqlite_url) as service:
            state = await Program(graph, service).turn(said("user", text))
    assert texts(model.requests[1])[:2] == ["Hello", "Welcome."]
    assert (state["review"].role, state["review"].parts[0].text) == ("user", "Kept.")
    assert state[STATE_KEY_MESSAGES][-1].parts[0].text == "Two."


async def test_each_signature_of_a_node_gets_what_it_names():
    async def plain(state: State) -> dict:
        return {}

    async def with_writer(state: State, writer: EventWriter) -> dict:
        writer.write_text("a")
        writer.write_text(text="b", partial=False)
        return {}

    async def with_async_writer(state: State, async_writer: AsyncEventWriter) -> dict:
        await async_writer.write_text("c", partial=True)
        return {}

    async def with_ctx(state: State, ctx: InvocationContext) -> dict:
        said = [event.get_text() for event in ctx.session.events if event.author == "user"]
        return {"review": [ctx.user_id, ctx.session_id, ctx.invocation_id, ctx.state["user_input"], said]}

    async def writer_and_ctx(state: State, writer: EventWriter, ctx: InvocationContext) -> dict:
        writer.write_content(Content(parts=[Part(text="d")]))
        writer.write_event(Event(invocation_id=ctx.invocation_id, content=Content(parts=[Part(text="e")])))
        return {}

    async def async_writer_and_ctx(
        state: State, async_writer: AsyncEventWriter, ctx: InvocationContext
    ) -> dict:
        await async_writer.write_content(genai.Content(parts=[genai.Part(text="f")]))
        await async_writer.write_event(Event(author=ctx.user_id, content=Content(parts=[Part(text="g")])))
        return {}

    async def both(
        state: State, writer: EventWriter, async_writer: AsyncEventWriter, ctx: InvocationContext
    ) -> dict:
        writer.write_text("h")
        await async_writer.write_text(ctx.user_id)
        return {}

    async def with_callbacks(state: State, callback_ctx, callbacks) -> dict:
        assert isinstance(callbacks, NodeCallbacks)
        return {"shelf": callback_ctx.node_id}

    nodes = [plain, with_writer, with_async_writer, with_ctx, writer_and_ctx, async_writer_and_ctx, both]
    program = Program(graph_of(*nodes, with_callbacks))
    state = await program.turn()
    written = [(event.get_text(), event.partial) for event in program.events if event.get_text()]
    assert written == [(text, text in ("a", "c", "h", "reader")) for text in (*"abcdefgh", "reader")]
    assert state["review"] == ["reader", "visit", program.events[0].invocation_id, "Dune", ["Dune"]]
    assert state["shelf"] == "n7"
    with pytest.raises(ValueError, match="async def"):
        graph_of(lambda state: {})


@pytest.mark.parametrize("assigned", [False, True], ids=["registered", "assigned"])
async def test_callbacks_run_in_order_around_a_node_that_works_and_one_that_fails(assigned):
    calls, contexts = [], []

    def callbacks_of(level):
        async def record(kind, ctx: NodeCallbackContext, state, *rest):
            calls.append(f"{level} {kind}")
            contexts.append(ctx)

        callbacks = NodeCallbacks()
        for kind in ("before_node", "after_node", "on_error", "agent_event"):
            if assigned:
                setattr(callbacks, kind, [partial(record, kind)])
            else:
                getattr(callbacks, f"register_{kind}")(partial(record, kind))
        return callbacks

    async def lend(state: Loan):
        return {"title": {"Dune": "lent"}[state[STATE_KEY_USER_INPUT]]}

    graph = StateGraph(Loan, callbacks=callbacks_of("graph"))
    graph.add_node(name="lend", action=lend, callbacks=callbacks_of("node"))
    graph.add_edge(START, "lend")
    graph.add_edge("lend", END)
    program, start = Program(graph), datetime.now()
    await program.turn()
    before, after = ["graph before_node", "node before_node"], ["node after_node", "graph after_node"]
    assert calls == before + after
    ctx = contexts[0]
    assert (ctx.step_number, ctx.session_id, ctx.invocation_context.user_id) == (1, "visit", "reader")
    assert ctx.invocation_id == program.events[0].invocation_id
    assert start <= ctx.execution_start_time <= datetime.now()
    with pytest.raises(RunFailed):
        await program.turn("Emma")
    assert calls[4:] == [*before, "graph on_error", "node on_error", *after]
    failed = program.metadata(NodeExecutionMetadata)[-1]
    assert (failed.phase, "Emma" in failed.error) == (ExecutionPhase.ERROR, True)


async def test_events_and_their_metadata_describe_the_run():
    asks = [call("find_shelf", title="Dune"), call("find_shelf")]
    with ModelServer(asks, Reply("On D4.", thought="Easy."), Http(400, "No such model")) as server:
        graph = StateGraph(Loan)
        model = OpenAIModel(model_name="m", api_key="key", base_url=server.url)
        graph.add_llm_node("find", model, "Find it.", {"find_shelf": FunctionTool(find_shelf)})
        program = Program(link(graph, "find"))
        await program.turn()
        events, tools = program.events, program.metadata(ToolExecutionMetadata)
        models = program.metadata(ModelExecutionMetadata)
        with pytest.raises(RunFailed):
            await program.turn()
    assert len({event.id for event in events}) == len(events)
    assert events[0].timestamp <= events[-1].timestamp
    assert [event.is_final_response() for event in events] == [False] * (len(events) - 1) + [True]
    assert (events[-1].get_text(), events[-1].usage_metadata.total_token_count) == ("On D4.", 36)
    assert {event.content for event in events if EventUtils.is_graph_event(event)} == {None}
    assert "Easy." in [
        part.text for event in events if event.content for part in event.content.parts if part.thought
    ]
    assert "On D4." in [event.actions.state_delta.get(STATE_KEY_LAST_RESPONSE) for event in events]
    calls = [it.id for event in events for it in event.get_function_calls()]
    assert (
        calls == [it.id for event in events for it in event.get_function_responses()] == ["call_1", "call_2"]
    )
    assert [(it.phase, it.model_name, it.node_id) for it in models] == [
        (ExecutionPhase.START, "m", "find"),
        (ExecutionPhase.COMPLETE, "m", "find"),
    ] * 2
    done, refused = tools[1], tools[3]
    assert (done.tool_name, done.tool_id, done.error) == ("find_shelf", "call_1", None)
    assert (done.input_args, done.output_result) == ('{"title": "Dune"}', '{"shelf": "D4"}')
    assert (refused.phase, "title" in refused.error) == (ExecutionPhase.ERROR, True)
    failure = program.events[-1]
    assert (failure.is_error(), failure.error_code, events[-1].is_error()) == (True, "ModelError", False)
    assert "No such model" in failure.error_message


@pytest.mark.parametrize("persist_writes", [False, True])
@pytest.mark.parametrize("auto_persist", [False, True])
@pytest.mark.parametrize(
    "types", [(Content, Part, FunctionResponse), (genai.Content, genai.Part, genai.FunctionResponse)]
)
async def test_interrupt_is_answered_from_inside_the_event_loop(auto_persist, persist_writes, types):
    async def ask(state: Loan):
        return {"review": interrupt({"title": "Lend it?", "options": ["yes", "no"]})}

    graph, (content, part, response) = graph_of(writes(log=[{"at": "n0"}]), ask), types
    option = MemorySaverOption(auto_persist=auto_persist, persist_writes=persist_writes)
    compiled = graph.compile(memory_saver_option=option)
    assert isinstance(compiled, CompiledStateGraph)
    assert compiled.source is graph
    service = InMemorySessionService()
    runner = Runner("library", GraphAgent("desk", "Lends", compiled), service)
    async for event in runner.run_async(**IDS, new_message=content(parts=[part(text="Dune")])):
        if isinstance(event, LongRunningEvent):
            asked = event.function_response
            assert (
                event.function_call.args == asked.response == {"title": "Lend it?", "options": ["yes", "no"]}
            )
            given = part(function_response=response(id=asked.id, name=asked.name, response={"status": "yes"}))
            async for _ in runner.run_async(**IDS, new_message=content(role="user", parts=[given])):
                pass
    await runner.close()
    state = (await service.get_session(**KEY)).state
    assert (state["review"], state["log"]) == ({"status": "yes"}, [{"at": "n0"}])


@pytest.mark.parametrize("backend", ["memory", "sqlite", "redis"])
async def test_session_service_creates_lists_and_deletes(backend, request):
    if backend == "memory":
        service = InMemorySessionService()
    else:
        kind = SqlSessionService if backend == "sqlite" else RedisSessionService
        service = kind(db_url=request.getfixturevalue(f"{backend}_url"))

    async def copy_title(state: Loan):
        return {"shelf": state["title"]}

    assert (await service.create_session(**KEY, state={"title": "Emma"})).id == "visit"
    assert (await Program(graph_of(copy_title), service).turn())["shelf"] == "Emma"
    listed = await service.list_sessions(app_name="library", user_id="reader")
    assert [session.id for session in listed.sessions] == ["visit"]
    await service.delete_session(**KEY)
    assert await service.get_session(**KEY) is None
    await service.close()


async def test_memory_store_binds_an_agent(tmp_path):
    store = MemoryStore(tmp_path / "memory.db", embedder=None)

    async def found(**options):
        return {hit["namespace"] for hit in await store.search("Dune", **options)}

    await store.start_agent_session("archivist", namespace="night-shift")
    await store.add("Dune is lent.")
    await store.add("Dune is popular.", namespace="shared")
    assert await found() == await found(include_shared=True) == {"agent-runtime:archivist", "shared"}
    assert await found(include_shared=False) == {"agent-runtime:archivist"}
    await store.end_session()
    await store.start_session(agent_id="archivist", namespace="default")
    assert (
        await found(namespace="shared") == await found(namespace="shared", include_shared=False) == {"shared"}
    )
    with pytest.raises(ValueError, match="start_agent_session"):
        await found(include_shared=True)
    await store.close()


async def test_sub_agent_transfers_to_a_peer_only_if_it_is_allowed_to():
    def agent(name, *replies, **options):
        model: LLMModel = ScriptedModel(list(replies))
        return LlmAgent(name=name, model=model, **options)

    def offered(agent):
        return agent.model.requests[0].tools[0].parameters["properties"]["agent_name"]["enum"]

    loans = agent(
        "loans", tool_call("transfer_to_agent", agent_name="fines"), disallow_transfer_to_peers=False
    )
    fines = agent("fines", "You owe 2.")
    desk = agent("desk", tool_call("transfer_to_agent", agent_name="loans"), sub_agents=[loans, fines])
    assert (await App(desk).run()).text == "You owe 2."
    assert (offered(loans), offered(fines)) == (["fines", "desk"], ["desk"])


async def test_toolset_chooses_by_the_context_and_a_prefixed_key_warns():
    class Shelves(BaseToolSet):
        def initialize(self):
            super().initialize()
            self.tools = {"staff": [AgentTool(agent=LlmAgent(name="archive", model=ScriptedModel([])))]}

        async def get_tools(self, invocation_context: agents.InvocationContext | None = None):
            return self.tools[invocation_context.session.state["user:role"]]

    (shelves := Shelves()).initialize()
    app = App(desk := LlmAgent(name="desk", model=ScriptedModel(["Hello."]), tools=[shelves]))
    with pytest.warns(UserWarning, match="'user:role' is not shared between sessions"):
        await app.service.create_session(
            app_name="app", user_id="u", session_id="s", state={"user:role": "staff"}
        )
    await app.run()
    assert [tool.name for tool in desk.model.requests[0].tools] == ["archive"]


async def test_writing_a_prefixed_key_in_a_run_warns():
    def count_visit(tool_context):
        tool_context.state["app:visits"] = 1

    model = ScriptedModel([tool_call("count_visit"), "Counted."])
    with pytest.warns(UserWarning, match="'app:visits' is not shared between sessions"):
        await App(LlmAgent(name="desk", model=model, tools=[count_visit])).run()
