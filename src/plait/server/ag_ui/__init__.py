"""The AG-UI endpoint: a thread is a session, and a run is a run."""

from plait.server.ag_ui.routes import router

__all__ = ["router"]
