"""Sessions: a conversation's state, events and history, kept in memory or in a database."""

from plait.sessions.service import (
    InMemorySessionService,
    Pruned,
    RedisSessionService,
    SessionService,
    SqlSessionService,
    session_service,
)
from plait.sessions.session import (
    Change,
    ForkOrigin,
    Session,
    SessionPage,
    SessionStatus,
    Slice,
    Step,
    StepChanges,
)

__all__ = [
    "Change",
    "ForkOrigin",
    "InMemorySessionService",
    "Pruned",
    "RedisSessionService",
    "Session",
    "SessionPage",
    "SessionService",
    "SessionStatus",
    "Slice",
    "SqlSessionService",
    "Step",
    "StepChanges",
    "session_service",
]
