"""Why a dispatcher can't take a run now."""

from plait.errors import PlaitError


class Overloaded(PlaitError):
    """Too much is going on at once. Nothing was changed, and the same request may work later."""


class Unavailable(PlaitError):
    """Runs can't be taken now: the server is stopping, or what runs them is unreachable."""


class NoWorker(Unavailable):
    """Workers are up, and none of them can run the session."""
