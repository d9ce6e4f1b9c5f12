"""A runner's agent as an HTTP API, with an inspector."""

from plait.errors import needs_extra

with needs_extra("server", "The HTTP server"):
    from plait.server.access import OPERATOR
    from plait.server.app import create_app
    from plait.server.front_end import FrontEnd
    from plait.server.serving import serve

__all__ = ["OPERATOR", "FrontEnd", "create_app", "serve"]
