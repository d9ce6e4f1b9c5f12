"""What an application lets its AG-UI front end do."""

from collections.abc import Collection
from dataclasses import dataclass

from plait.errors import InvalidArgument, suggest
from plait.graph.plan import Plan
from plait.graph.schema import BUILT_IN
from plait.sessions.head import is_state_key


@dataclass(frozen=True, slots=True, kw_only=True)
class FrontEnd:
    """What an AG-UI front end may do besides sending messages and answers. By default it may do none of it.

    With `tools`, the model may call the front end's own tools: all of them, or those that are named. With
    `context`, the model reads the front end's context. Both go to the LLM nodes and agents that `agents` names,
    or else to all. The front end is sent the state keys in `state`, and may also replace those in
    `writable_state`. With `reasoning`, it is sent the models' thoughts.
    """

    tools: bool | Collection[str] = False
    context: bool = False
    agents: Collection[str] | None = None
    state: Collection[str] = ()
    writable_state: Collection[str] = ()
    reasoning: bool = False

    def __post_init__(self) -> None:
        for name in "context", "reasoning":
            if not isinstance(value := getattr(self, name), bool):
                raise InvalidArgument(f"{name} must be True or False, not {value!r:.60}.")
        _check_names("tools", () if isinstance(self.tools, bool) else self.tools)
        _check_names("agents", () if self.agents is None else self.agents)
        _check_names("state", self.state)
        _check_names("writable_state", self.writable_state)
        if built_in := BUILT_IN.intersection(self.writable_state):
            raise InvalidArgument(
                f"A front end can't write {min(built_in)!r}, which Plait keeps. Give the state a key of your own."
            )


def check_front_end(front_end: object, plan: Plan) -> None:
    if not isinstance(front_end, FrontEnd):
        raise InvalidArgument(f"front_end must be a plait.server.FrontEnd, not {front_end!r:.60}.")
    schema = plan.schema
    authors = [author for spec in plan.nodes.values() for author, _ in spec.node.loops(spec.name)]
    for name in front_end.agents or ():
        if name not in authors:
            raise InvalidArgument(
                f"There is no LLM node or agent {name!r} to give a front end's tools to. {suggest(name, authors)}"
            )
    for key in (*front_end.state, *front_end.writable_state):
        if key not in schema.hints and not (schema.open and is_state_key(key)):
            raise InvalidArgument(
                f"The graph's state has no key {key!r} to share with a front end. {suggest(key, schema.hints)}"
            )


def _check_names(option: str, names: object) -> None:
    if not (isinstance(names, list | tuple | set | frozenset) and all(isinstance(it, str) for it in names)):
        raise InvalidArgument(f"{option} must be a list of names, not {names!r:.60}.")
