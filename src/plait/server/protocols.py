"""The protocols that are off until an application turns them on."""

from typing import NamedTuple

from fastapi import APIRouter

from plait.errors import needs_extra


class Routers(NamedTuple):
    """`gated` go under /v1, behind the token and `identify`. Anybody may call the `public` ones."""

    gated: list[APIRouter]
    public: list[APIRouter]


def protocol_routers(*, a2a: bool, mcp: bool) -> Routers:
    """The routes of the protocols that are turned on. A protocol's SDK is imported only then."""
    found = Routers([], [])
    if a2a:
        with needs_extra("a2a", "A2A"):
            from plait.server.a2a import routes as a2a_routes
        found.gated.append(a2a_routes.router)
        found.public.append(a2a_routes.discovery)
    if mcp:
        from plait.server.mcp import routes as mcp_routes

        found.gated.append(mcp_routes.router)
    return found
