"""What a model can call: one tool, or a set of them that is listed at run time."""

import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from datetime import timedelta
from functools import cached_property
from typing import Any

from plait.coercion import coerce
from plait.context import InvocationContext
from plait.context.callables import resolve
from plait.errors import InvalidArgument, ToolError
from plait.runtime.interrupts import Terms, checked_terms
from plait.schemas import Mismatch, Schema
from plait.sessions.snapshot import detached

Approval = bool | Callable[[dict[str, Any]], bool | Awaitable[bool]]


class BaseTool(ABC):
    """A tool. `parameters` is the JSON Schema of its arguments.

    With `require_approval`, the run pauses before each call for a person to approve, reject or edit it.
    It may be a function from a call's arguments, as a dict, to whether that call needs approval. `approvers`,
    `remind`, `deadline` and `default` are those of `interrupt`; naming approvers asks for approval too.
    The calls and results of a `private` tool are seen only by the model that made them, in that turn.
    A `read_only` tool has no effects, so a replay with live models may run it.
    """

    name: str
    description: str
    parameters: dict[str, Any]
    require_approval: Approval = False
    approvers: Sequence[str] | None = None
    remind: float | timedelta | None = None
    deadline: float | timedelta | None = None
    default: dict[str, Any] | None = None
    private: bool = False
    read_only: bool = False
    # False for a tool that never reads `ctx.session`, which saves loading the session's events.
    reads_session: bool = True
    # True for Plait's own tools that only run the graph's code, such as an agent.
    _runs_in_replay = False
    # True for Plait's own tools that have no effects but those of the steps within them.
    _is_repeatable = False

    def check(self, args: dict[str, Any]) -> None:
        """Raise `ToolError` if `args` don't fit the tool. Runs before a person is asked to approve."""
        self._validate(args)

    def _coerce_arguments(self, args: dict[str, Any]) -> dict[str, Any]:
        coerced: dict[str, Any] = coerce(args, self.parameters)
        return coerced

    def _validate(self, args: dict[str, Any]) -> Any:
        try:
            return self._schema.validate(args)
        except Mismatch as error:
            raise ToolError(f"The arguments for tool {self.name!r} are wrong: {error}") from None

    @cached_property
    def _schema(self) -> Schema:
        return Schema(self.parameters)

    @abstractmethod
    async def run(self, args: dict[str, Any], ctx: InvocationContext) -> Any:
        """Run the tool with checked arguments. The result must be convertible to JSON."""


def checked_name(name: str, rename: str) -> str:
    """Return `name` if models accept it for a tool. `rename` is the call that the error suggests."""
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        raise InvalidArgument(
            f"{name!r} can't be a tool's name: models take up to 64 letters, digits, '_' and '-'. Pass {rename}."
        )
    return name


def checked_arguments(tool: BaseTool, args: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that the tool will run with: coerced, then checked. Raises `ToolError`."""
    coerced = tool._coerce_arguments(args)
    tool.check(coerced)
    return coerced


async def needs_approval(tool: BaseTool, args: dict[str, Any]) -> bool:
    if callable(tool.require_approval):
        return bool(await resolve(tool.require_approval(detached(args))))
    return bool(tool.require_approval or tool.approvers)


def approval_terms(tool: BaseTool) -> Terms:
    return Terms(approvers=tool.approvers, remind=tool.remind, deadline=tool.deadline, default=tool.default)


def check_approval_terms(require_approval: object, terms: Terms) -> None:
    """Raise `InvalidArgument` for terms that no call could be asked with, or that none would be."""
    if checked_terms(terms) and not (require_approval or terms.get("approvers")):
        raise InvalidArgument(
            "remind, deadline and default are about an approval. Pass require_approval too."
        )
    if (default := terms.get("default")) is not None and default.get("status") not in (
        "approved",
        "rejected",
    ):
        raise InvalidArgument(f"A tool's default needs a status, 'approved' or 'rejected': {default!r:.60}.")


def set_approval_terms(tool: BaseTool, terms: Terms) -> None:
    check_approval_terms(tool.require_approval, terms)
    vars(tool).update(terms)


class BaseToolset(ABC):
    """Tools that are known only at run time, such as those of an MCP server."""

    def initialize(self) -> None:  # noqa: B027
        """A place for a subclass to set itself up. It is for the program to call; Plait never does."""

    @abstractmethod
    async def get_tools(self) -> Sequence[BaseTool]:
        """The tools on offer now. An override with a parameter `invocation_context` gets the run's context."""

    async def close(self) -> None:  # noqa: B027
        """Let go of processes and connections. The toolset connects again if it is used afterwards."""
