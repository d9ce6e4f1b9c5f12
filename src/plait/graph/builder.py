"""Declaring a graph, and compiling it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, Self, TypedDict, TypeVar, Unpack, overload

from langgraph.constants import END, START

from plait.agents.base import BaseAgent, check_name
from plait.agents.learning.settings import Learning
from plait.agents.loop import DEFAULT_TOOL_ITERATIONS, ToolLoop
from plait.agents.prompts import Instruction
from plait.agents.toolbox import Tools
from plait.agents.window.settings import Window
from plait.errors import GraphError, InvalidArgument, suggest
from plait.graph import policies
from plait.graph.callbacks import NodeCallbacks
from plait.graph.drawing import mermaid
from plait.graph.engine.pregel import Engine
from plait.graph.execution import NodeExecution
from plait.graph.mapper import InputMapper, OutputMapper
from plait.graph.nodes.agent import AgentNode
from plait.graph.nodes.base import Node
from plait.graph.nodes.function import FunctionNode, Injected
from plait.graph.nodes.llm import LlmNode
from plait.graph.plan import Migrate, NodeConfig, NodeSpec, Plan
from plait.graph.routing import PathMap, Router
from plait.graph.schema import StateSchema
from plait.graph.signatures import NodeFunction, S, StateFunction
from plait.graph.state import State
from plait.middleware import Middleware
from plait.models import Model
from plait.sessions.allowlist import Allowlist
from plait.sessions.writer import Durability
from plait.types import GenerateContentConfig

if TYPE_CHECKING:
    from plait.code_executors import BaseCodeExecutor
    from plait.knowledge import LangchainKnowledgeSearchTool
    from plait.tools import MCPToolset

Sent = TypeVar("Sent")


class NodeOptions(TypedDict, total=False):
    """The keyword arguments that every `add_*_node` method takes."""

    config: NodeConfig | None
    callbacks: NodeCallbacks | None
    # A number of attempts, or LangGraph's policies. Finished tool calls and answers are not repeated.
    retry: policies.Retry
    # Seconds for each attempt, or a `TimeoutPolicy`.
    timeout: policies.Timeout
    # Called as `handler(state, error)` with a `NodeError` when the last attempt fails. The node follows
    # its edges with the update that this returns; with a `Command`, it goes only where that says.
    error_handler: Callable[..., Any] | None
    # Wait until no other node is left to run, so as to join branches of any length.
    defer: bool
    # The nodes that this one may go to with a `Command`.
    destinations: Sequence[str] | None
    # Whose memory the node uses.
    agent_id: str | None
    # The node's earlier name, or a list of them, oldest first. Runs that stopped in it go on under its new one.
    formerly: str | Sequence[str] | None


@dataclass(frozen=True, slots=True)
class MemorySaverOption:
    """When a run's state is stored. Without this option, each step is durable before the next begins.

    `persist_writes` asks for the same. With `auto_persist` alone, a step is stored while the next one
    runs. With neither, state is stored when the run pauses or ends, so a crash repeats more.
    """

    auto_persist: bool = False
    persist_writes: bool = False


class CompiledStateGraph:
    """What `StateGraph.compile` gives. Pass it to `GraphAgent`. `source` is the graph that it came from."""

    def __init__(self, source: "StateGraph", plan: Plan, option: MemorySaverOption | None) -> None:
        self.source = source
        self._plan = plan
        self._durability: Durability = "sync"
        if option and not option.persist_writes:
            self._durability = "async" if option.auto_persist else "exit"
        # A function node's own annotation names what a `Send` may bring it.
        functions = [spec.node for spec in plan.nodes.values() if isinstance(spec.node, FunctionNode)]
        named = [*plan.schema.hints.values(), *(node.action.state_annotation() for node in functions)]
        loops = [loop for spec in plan.nodes.values() for _, loop in spec.node.loops(spec.name)]
        named += [loop.output_type for loop in loops]
        self._allowed = Allowlist(None if plan.schema.open else named)
        self._engine = Engine(plan, lambda *task: NodeExecution(*task).run())

    def get_node_config(self, name: str) -> NodeConfig | None:
        """The configuration of a node, or `None` if there is no such node."""
        spec = self._plan.nodes.get(name)
        return spec.config if spec else None

    def to_mermaid(self) -> str:
        """The graph as a Mermaid flowchart."""
        return mermaid(self._plan)


class StateGraph(Generic[S]):
    """A graph under construction. `callbacks` apply to all its nodes. Each method returns the graph."""

    def __init__(self, state_schema: type[S] = State, callbacks: NodeCallbacks | None = None) -> None:  # type: ignore[assignment]
        self._plan = Plan(StateSchema(state_schema), callbacks)

    @overload
    def add_node(self, name: str, action: "NodeFunction[S]", **options: Unpack[NodeOptions]) -> Self: ...
    @overload
    def add_node(
        self, name: str, action: "NodeFunction[Sent]", *, receives: type[Sent], **options: Unpack[NodeOptions]
    ) -> Self: ...
    def add_node(
        self,
        name: str,
        action: Callable[..., Any],
        *,
        receives: type | None = None,
        **options: Unpack[NodeOptions],
    ) -> Self:
        """Add an async function that returns an update to the state, a `Command`, or `None`.

        It gets the state, and by naming them, `writer`, `async_writer`, `ctx`, `callback_ctx`,
        `callbacks` and `memory`. `receives` tells a type checker what `Send`s bring it in place of the state.
        """
        return self._add(name, lambda: FunctionNode(action), options)

    def add_llm_node(
        self,
        name: str,
        model: Model,
        instruction: Instruction = "",
        tools: Tools = None,
        *,
        tool_parallel: bool = False,
        max_tool_iterations: int = DEFAULT_TOOL_ITERATIONS,
        generation_config: GenerateContentConfig | None = None,
        output_schema: Any = None,
        history_limit: int | None = None,
        memory: bool | Learning = False,
        tool_choice: str = "auto",
        output_key: str | None = None,
        middleware: Sequence[Middleware] | None = None,
        window: Window | None = None,
        **options: Unpack[NodeOptions],
    ) -> Self:
        """Add a model that answers `user_input`, after up to `max_tool_iterations` rounds of tool calls.

        Its reply must fit `output_schema`, a pydantic model or a JSON Schema, if there is one.
        `history_limit` drops the oldest turns, whole, until at most that many messages are sent; the
        current turn is never cut. `memory` recalls before the call, and adds tools to remember, recall,
        revise and forget; a `Learning` also learns from the user's message after the reply.
        `tool_choice` is `"auto"`, `"none"`, or for the first reply alone `"required"` or a
        tool's name. `output_key` names a state key that gets the answer: its text, or with an
        `output_schema` its validated object. `middleware` goes inside the runner's. `window` keeps each
        request within a number of tokens.
        """

        def node() -> Node:
            loop = ToolLoop(
                model=model,
                instruction=instruction,
                tools=tools,
                tool_parallel=tool_parallel,
                max_tool_iterations=max_tool_iterations,
                config=generation_config,
                output_schema=output_schema,
                history_limit=history_limit,
                memory=memory,
                tool_choice=tool_choice,
                output_key=output_key,
                middleware=middleware,
                window=window,
            )
            return LlmNode(loop)

        return self._add(name, node, options)

    def add_agent_node(
        self,
        node_id: str,
        agent: BaseAgent,
        *,
        isolated_messages: bool = False,
        input_from_last_response: bool = False,
        event_scope: str | None = None,
        input_mapper: InputMapper | None = None,
        output_mapper: OutputMapper | None = None,
        **options: Unpack[NodeOptions],
    ) -> Self:
        """Add an agent: an `LlmAgent`, a `GraphAgent`, or one of your own.

        The child's state is what `input_mapper(state)` returns, and the node's update what
        `output_mapper(state, result)` returns. Unless `isolated_messages`, the child sees earlier turns
        and its reply joins them. `event_scope` prefixes the `branch` of its events.
        """

        def node() -> Node:
            return AgentNode(
                agent,
                self._plan.schema,
                isolated_messages,
                input_from_last_response,
                event_scope,
                input_mapper,
                output_mapper,
            )

        return self._add(node_id, node, options)

    def add_code_node(
        self,
        name: str,
        code_executor: "BaseCodeExecutor",
        code: str,
        language: str = "python",
        *,
        inputs: Sequence[str] | Callable[[Any], Any] | None = None,
        **options: Unpack[NodeOptions],
    ) -> Self:
        """Add a `python`, `bash` or `sh` script, whose output is the node's answer.

        `inputs`, state keys or a function of the state, reach the script as data.
        """
        from plait.graph.nodes.code import CodeNode

        return self._add(name, lambda: CodeNode(code_executor, code, language, inputs), options)

    def add_knowledge_node(
        self,
        name: str,
        query: str | Callable[[Any], Any],
        tool: "LangchainKnowledgeSearchTool",
        **options: Unpack[NodeOptions],
    ) -> Self:
        """Add a search for `query`: literal text, or a function from the state to text."""
        from plait.graph.nodes.knowledge import KnowledgeNode

        return self._add(name, lambda: KnowledgeNode(query, tool), options)

    def add_mcp_node(
        self,
        name: str,
        mcp_toolset: "MCPToolset",
        selected_tool_name: str,
        req_src_node: str,
        **options: Unpack[NodeOptions],
    ) -> Self:
        """Add a call to one MCP tool, with the arguments in `node_responses[req_src_node]`: a dict, or JSON."""
        from plait.graph.nodes.mcp import McpNode

        return self._add(name, lambda: McpNode(mcp_toolset, selected_tool_name, req_src_node), options)

    def add_edge(self, start: str | Sequence[str], end: str) -> Self:
        """Run `end` after `start`. With a list of nodes, run it once, when all of them have finished."""
        sources = (start,) if isinstance(start, str) else tuple(dict.fromkeys(start))
        if not sources or not all(isinstance(name, str) for name in (*sources, end)):
            raise GraphError(
                f"An edge goes from a node's name, or a list of them, to one name: not {start!r} to {end!r}."
            )
        if START in sources and len(sources) > 1:
            raise GraphError(f"The join at {end!r} can't wait for START. Leave it out.")
        self._plan.edges.append((sources, end))
        return self

    def add_conditional_edges(self, source: str, path: StateFunction[S], path_map: PathMap = None) -> Self:
        """After `source`, go where `path(state)` says: to a node, `END`, a `Send`, or a list of those.

        `path_map` turns its results into nodes, or as a list, declares the nodes that it may name.
        """
        self._plan.routers.append(Router(source, path, path_map))
        return self

    def set_entry_point(self, key: str) -> Self:
        """Begin each turn at this node."""
        return self.add_edge(START, key)

    def set_finish_point(self, key: str) -> Self:
        """End a branch at this node."""
        return self.add_edge(key, END)

    def compile(
        self,
        memory_saver_option: MemorySaverOption | None = None,
        *,
        version: int = 1,
        migrate: Migrate | None = None,
    ) -> CompiledStateGraph:
        """Check the graph and fix it as it is now, for a `GraphAgent` to run.

        A session that a lower `version` stored gets the state that `migrate(state, from_version)` returns,
        which takes and gives plain data. A session that a higher version stored is refused, and kept.
        """
        plan = replace(self._plan, version=version, migrate=migrate)
        plan.check()
        snapshot = replace(plan, nodes=dict(plan.nodes), edges=list(plan.edges), routers=list(plan.routers))
        return CompiledStateGraph(self, snapshot, memory_saver_option)

    def to_mermaid(self) -> str:
        """The graph as a Mermaid flowchart."""
        return self.compile().to_mermaid()

    def _add(self, name: str, make: Callable[[], Node], options: NodeOptions) -> Self:
        check_name(name, "a node")
        if name in self._plan.nodes:
            raise GraphError(f"The graph has a node {name!r} already. Give this one another name.")
        try:
            self._plan.nodes[name] = _spec(name, make(), options)
        except InvalidArgument as error:
            raise GraphError(f"Node {name!r}: {error}") from None
        return self


def _spec(name: str, node: Node, options: NodeOptions) -> NodeSpec:
    for option in options:
        if option not in NodeOptions.__annotations__:
            raise GraphError(f"there is no option {option!r}. {suggest(option, NodeOptions.__annotations__)}")
    config, handler = options.get("config") or NodeConfig(), options.get("error_handler")
    if not isinstance(config, NodeConfig) or not isinstance(options.get("callbacks"), NodeCallbacks | None):
        raise GraphError("config must be a NodeConfig, and callbacks a NodeCallbacks.")
    if not (handler is None or callable(handler)):
        raise GraphError("error_handler must be a function of the state and the error.")
    formerly = options.get("formerly")
    earlier = () if formerly is None else formerly if isinstance(formerly, list | tuple) else (formerly,)
    return NodeSpec(
        name=name,
        node=node,
        config=config if config.name else replace(config, name=name),
        callbacks=options.get("callbacks"),
        retry=policies.retry_policies(options.get("retry")),
        timeout=policies.timeout_policy(options.get("timeout")),
        error_handler=Injected(handler, ("state", "error")) if handler else None,
        defer=options.get("defer", False),
        destinations=options.get("destinations"),
        agent_id=options.get("agent_id"),
        formerly=tuple(check_name(old, "a node") for old in earlier),
    )


def around(agent: BaseAgent) -> CompiledStateGraph:
    """The graph of one node in which an agent that is no graph is run."""
    graph = StateGraph()
    graph._plan.schema.open = True
    config = NodeConfig(description=agent.description or None)
    return (
        graph.add_agent_node(agent.name, agent, config=config, destinations=())
        .set_entry_point(agent.name)
        .compile()
    )
