"""The agent's card, and the JSON-RPC endpoint."""

from typing import Any

from a2a import types
from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from a2a.utils import constants
from fastapi import APIRouter, Request, Response

from plait.server.a2a.handler import Handler
from plait.server.access import CallerAccess, PathId
from plait.server.backend import Api, Backend, Follow
from plait.server.json_rpc import end_refused_stream_with_error
from plait.server.streams import ALSO_STREAMS, while_connected

router, discovery = APIRouter(tags=["a2a"]), APIRouter(tags=["a2a"])

_CARD = constants.AGENT_CARD_WELL_KNOWN_PATH
_VERSIONS = constants.PROTOCOL_VERSION_1_0, constants.PROTOCOL_VERSION_0_3
# Whose sessions and memory a caller uses whom neither the address nor `identify` names.
_UNNAMED_USER = "a2a"
# Only an access log sees this status.
_CLIENT_LEFT = 499
# How long after the drain a stream may take to send its last frame.
_LAST_FRAME_SECONDS = 3


@discovery.get(_CARD)
async def get_agent_card(api: Api, request: Request) -> dict[str, Any]:
    """The A2A card of the agent. It needs no token, since it tells a client how to sign in."""
    return _card(api, request, "/v1/a2a")


@router.get(f"/users/{{user}}/a2a{_CARD}")
async def get_agent_card_for_user(user: PathId, api: Api, request: Request) -> dict[str, Any]:
    """The A2A card of the agent, with the address at which it runs for this user."""
    return _card(api, request, "")


def _card(api: Backend, request: Request, endpoint: str) -> dict[str, Any]:
    """`endpoint` is a path from where the card's well-known path begins."""
    agent = api.runner.agent
    description = agent.description or f"The agent {agent.name}."
    # The decoded path would garble a user's id that has a character such as ? or #.
    path = (request.scope.get("raw_path") or b"").decode("latin-1") or request.url.path
    url = f"{request.base_url.scheme}://{request.base_url.netloc}{path.removesuffix(_CARD)}{endpoint}"
    card = types.AgentCard(
        name=agent.name,
        description=description,
        version=str(api.plan.version),
        supported_interfaces=[
            types.AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version=version)
            for version in _VERSIONS
        ],
        capabilities=types.AgentCapabilities(streaming=True),
        default_input_modes=["text/plain", "application/json", "image/*", "audio/*", "application/pdf"],
        default_output_modes=["text/plain", "application/json"],
        skills=[types.AgentSkill(id=agent.name, name=agent.name, description=description, tags=[agent.name])],
    )
    if request.app.state.plait_rules.token:
        card.security_schemes["token"].http_auth_security_scheme.scheme = "Bearer"
        card.security_requirements.add().schemes["token"].SetInParent()
    return agent_card_to_dict(card)


@router.post("/a2a", responses=ALSO_STREAMS)
async def call_a2a(api: Api, caller: CallerAccess, follow: Follow, request: Request) -> Response:
    """A2A over JSON-RPC, with the caller's own sessions and memory."""
    return await call_a2a_for_user(caller.user_id or _UNNAMED_USER, api, caller, follow, request)


@router.post("/users/{user}/a2a", responses=ALSO_STREAMS)
async def call_a2a_for_user(
    user: PathId, api: Api, caller: CallerAccess, follow: Follow, request: Request
) -> Response:
    """A2A over JSON-RPC: send a message, and get, list, follow or cancel tasks."""
    end_refused_stream_with_error(request)
    dispatcher = JsonRpcDispatcher(
        Handler(api, user, caller.person(), follow),
        enable_v0_3_compat=True,
        shutdown_grace_period=api.options.drain_seconds + _LAST_FRAME_SECONDS,
    )
    # Read now, since whatever comes after the body is taken as news of the connection.
    await request.body()
    response = await while_connected(request.receive, dispatcher.handle_requests(request))
    return response or Response(status_code=_CLIENT_LEFT)
