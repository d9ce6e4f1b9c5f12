"""Who may see what. Every read of entries takes its condition from `View.condition`.

Entries lie in buckets, one for each user and namespace. A namespace covers those beneath it:
`acme` covers `acme/sales`, but not `acme-corp`.
"""

import warnings
from dataclasses import dataclass, field

from plait.errors import InvalidArgument
from plait.memory import checks
from plait.memory.results import Origin

PRIVATE = "agent-runtime:"
SHARED = "shared"
DEFAULT = "default"
# Stands for "no user" and "no agent" in the database. No real id is empty.
NOBODY = ""


@dataclass(frozen=True, slots=True)
class View:
    """The buckets that a read covers: the user's and the common ones, under the namespaces in `roots`.

    With no roots, it covers every namespace that is not private. An `exact` view covers only the user's
    own bucket of its one root.
    """

    user: str
    roots: tuple[str, ...] = ()
    exact: bool = False

    def condition(self) -> tuple[str, list[object]]:
        """SQL that picks the visible rows of `memory_buckets b`, and its parameters."""
        if self.exact:
            return "b.user_id = ? AND b.namespace = ?", [self.user, *self.roots]
        parameters: list[object] = [self.user, NOBODY]
        for root in self.roots:
            # "0" is the character after "/".
            parameters += [root, f"{root}0", root, f"{root}/"]
        beneath = "b.namespace >= ? AND b.namespace < ? AND (b.namespace = ? OR b.namespace >= ?)"
        public = f"substr(b.namespace, 1, {len(PRIVATE)}) <> '{PRIVATE}'"
        namespaces = " OR ".join([beneath] * len(self.roots)) or public
        return f"b.user_id IN (?, ?) AND ({namespaces})", parameters


@dataclass(frozen=True, slots=True)
class Caller:
    """The user and agent on whose behalf a call is made, their open memory session, and their run."""

    user: str = NOBODY
    agent: str = NOBODY
    session: str | None = None
    origin: Origin | None = field(default=None, compare=False)

    def view(self, namespace: str | None = None, include_shared: bool | None = None) -> View:
        """The view that a search with these arguments covers."""
        if not self.agent:
            if include_shared:
                raise InvalidArgument(
                    "include_shared=True needs an agent, and none is bound. "
                    "Call start_agent_session() first, or use for_agent()."
                )
            named = [] if namespace is None else checks.names(namespace, "namespace")
            if namespace is not None and not named:
                raise InvalidArgument("The list of namespaces is empty. Name one, or pass None for all.")
            return View(self.user, tuple(map(checks.namespace, named)))
        own = PRIVATE + self.agent
        roots = (own, SHARED) if include_shared or include_shared is None else (own,)
        if namespace is not None:
            warnings.warn(
                f"namespace={namespace!r} is ignored: agent {self.agent!r} reads {' and '.join(roots)}.",
                stacklevel=3,
            )
        return View(self.user, roots)

    def view_of(self, namespace: str) -> View | None:
        """The view of one namespace, or `None` if this caller may not read it."""
        if self.agent and namespace.partition("/")[0] not in self.view().roots:
            return None
        return View(self.user, (namespace,))

    def destination(self, namespace: str | None) -> str:
        """The namespace that a new entry goes to."""
        if namespace is None:
            return PRIVATE + self.agent if self.agent else DEFAULT
        if (agent := agent_of(checks.namespace(namespace))) is not None:
            checks.agent_id(agent)
        return namespace


def agent_of(namespace: str) -> str | None:
    """The agent to which a namespace is private, if any."""
    return namespace.partition("/")[0].removeprefix(PRIVATE) if namespace.startswith(PRIVATE) else None
