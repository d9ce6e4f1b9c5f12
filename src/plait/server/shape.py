"""The route that describes the app: its agents, graphs and edges."""

from typing import Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel

from plait.agents import BaseAgent, LlmAgent
from plait.agents.loop import ToolLoop
from plait.graph import GraphAgent
from plait.graph.drawing import drawn_edges
from plait.graph.nodes.agent import AgentNode
from plait.graph.nodes.llm import LlmNode
from plait.graph.plan import NodeSpec, Plan
from plait.server.access import CallerAccess
from plait.server.backend import Api

router = APIRouter(tags=["app"])


class EdgeShape(BaseModel):
    """An end is a node's id, `__start__` or `__end__`. A route with no `target` may lead to any node."""

    source: str
    target: str | None
    conditional: bool
    label: str | None


class ModelShape(BaseModel):
    """`tools` leaves out those of toolsets, which are known only at run time."""

    name: str
    tools: list[str]


class AgentShape(BaseModel):
    name: str
    description: str
    kind: Literal["graph", "llm", "custom"]
    model: ModelShape | None
    graph: "GraphShape | None"
    sub_agents: list["AgentShape"]


class NodeShape(BaseModel):
    id: str
    type: str
    label: str
    description: str | None
    model: ModelShape | None
    agent: AgentShape | None


class GraphShape(BaseModel):
    nodes: list[NodeShape]
    edges: list[EdgeShape]


class AppShape(BaseModel):
    """`user_id` is the caller's, and null for an operator. An agent that is no graph is a graph's only node.

    `roles` are the caller's. `user_signals`, `user_schedules` and `max_body_bytes` are the server's options.
    """

    name: str
    agent: str
    description: str
    has_memory: bool
    user_id: str | None
    roles: list[str]
    user_signals: list[str]
    user_schedules: bool
    max_body_bytes: int
    graph: GraphShape


@router.get("/app")
async def get_app(api: Api, caller: CallerAccess, request: Request) -> AppShape:
    """The app's name, and the shape of its graph with those nested in it."""
    runner = api.runner
    return AppShape(
        name=runner.app_name,
        agent=runner.agent.name,
        description=runner.agent.description or "",
        has_memory=runner.memory is not None,
        user_id=caller.user_id,
        roles=sorted(caller.roles),
        user_signals=sorted(api.options.user_signals),
        user_schedules=api.options.user_schedules,
        max_body_bytes=request.app.state.plait_rules.max_body_bytes,
        graph=_graph(api.plan),
    )


def _graph(plan: Plan) -> GraphShape:
    return GraphShape(
        nodes=list(map(_node, plan.nodes.values())),
        edges=[EdgeShape(**edge._asdict()) for edge in drawn_edges(plan)],
    )


def _node(spec: NodeSpec) -> NodeShape:
    node = spec.node
    return NodeShape(
        id=spec.name,
        type=node.node_type,
        label=spec.config.name or spec.name,
        description=spec.config.description,
        model=_model(node.loop) if isinstance(node, LlmNode) else None,
        agent=_agent(node.agent) if isinstance(node, AgentNode) else None,
    )


def _agent(agent: BaseAgent) -> AgentShape:
    graph = _graph(agent.graph._plan) if isinstance(agent, GraphAgent) else None
    model = _model(agent._loop) if isinstance(agent, LlmAgent) else None
    return AgentShape(
        name=agent.name,
        description=agent.description or "",
        kind="graph" if graph else "llm" if model else "custom",
        model=model,
        graph=graph,
        sub_agents=list(map(_agent, agent.sub_agents)),
    )


def _model(loop: ToolLoop) -> ModelShape:
    return ModelShape(name=loop.model.model_name, tools=list(loop.tools))
