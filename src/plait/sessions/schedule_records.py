"""Where a user's schedules are kept: as the records of one hidden session, which erasing the user deletes too."""

from plait.sessions.blobs import digest
from plait.storage.base import SessionKey

# No user can name this session, since their ids hold no control characters.
SCHEDULES = "\x01schedules"
PREFIX = "schedule/"
# How long a change waits for the lease: several holders in a row may die with it.
PATIENCE_SECONDS = 30.0


def schedules_key(app_name: str, user_id: str) -> SessionKey:
    return SessionKey(app_name, user_id, SCHEDULES)


def session_prefix(session_id: str | None) -> str:
    """What the names of the schedules that send to one session, or each to a new one, begin with."""
    return f"{PREFIX}{digest(session_id or '')}/"
