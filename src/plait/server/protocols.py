"""The protocols that are off until an application turns them on."""

from fastapi import APIRouter

from plait.errors import InvalidArgument, needs_extra


def protocol_routers(*, a2a: bool, mcp: bool) -> list[APIRouter]:
    """The routes of the protocols that are turned on. A protocol's SDK is imported only then."""
    for name, value in ("a2a", a2a), ("mcp", mcp):
        if not isinstance(value, bool):
            raise InvalidArgument(f"{name} must be True or False, not {value!r:.60}.")
    found = []
    if a2a:
        with needs_extra("a2a", "A2A"):
            from plait.server.a2a import routes
        found.append(routes.router)
    if mcp:
        from plait.server.mcp import transports

        found.append(transports.router)
    return found
