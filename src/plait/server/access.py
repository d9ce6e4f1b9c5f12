"""Who is calling, and whose data they may reach."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import Depends, HTTPException, Path, Request
from pydantic import AfterValidator

from plait.runners import Caller
from plait.server.permits import permit_of


class Role(Enum):
    OPERATOR = "operator"


OPERATOR = Role.OPERATOR
"""What `identify` returns for a caller who may act for every user."""

# An id in a path. The guards leave `%` and `/` escaped in it.
PathId = Annotated[str, Path(), AfterValidator(unquote)]


@dataclass(frozen=True, slots=True)
class Access:
    """`user_id` is `None` for an operator."""

    user_id: str | None
    roles: frozenset[str] = frozenset()

    def narrow(self, user_id: str | None) -> str | None:
        """The user that a request is about, where `None` asks for all that the caller may see."""
        if self.user_id is None:
            return user_id
        if user_id not in (None, self.user_id):
            raise HTTPException(403, f"You are user {self.user_id!r}, and can't act for another.")
        return self.user_id

    def person(self, stated: Caller | None = None) -> Caller | None:
        """Who answers interrupts. A user is who `identify` says, and an operator is whoever they state."""
        if self.user_id is None:
            return stated
        if stated:
            raise HTTPException(403, f"You are user {self.user_id!r}. Only an operator may name an approver.")
        return Caller(self.user_id, self.roles)

    def require_operator(self, action: str) -> None:
        if self.user_id is not None:
            raise HTTPException(403, f"Only an operator may {action}.")


async def everybody_is_an_operator() -> Role:
    return OPERATOR


def gate(identify: Callable[..., Any]) -> Callable[..., Awaitable[None]]:
    """The dependency of every API route."""

    async def check(request: Request, who: Annotated[object, Depends(identify)]) -> None:
        if who is None or who == "":
            raise HTTPException(401, "Sign in first.")
        if isinstance(who, Caller):
            access = Access(who.user_id, who.roles)
        elif isinstance(who, str) or who is OPERATOR:
            access = Access(who if isinstance(who, str) else None)
        else:
            raise TypeError(
                f"identify must return a user's id as text, a Caller, OPERATOR or None, not {type(who)}."
            )
        request.state.plait_access = access
        if "user" in request.path_params:
            access.narrow(unquote(request.path_params["user"]))
        if permit := permit_of(request):
            permit.grant(request, check)

    return check


async def _access(request: Request) -> Access:
    access: Access = request.state.plait_access
    return access


CallerAccess = Annotated[Access, Depends(_access)]
