"""What a type checker accepts as a node's function and as a router, in a graph whose state is `S`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, Protocol, TypeAlias

from typing_extensions import TypeVar

from plait.context import InvocationContext
from plait.graph.callbacks import NodeCallbackContext, NodeCallbacks
from plait.graph.writer import AsyncEventWriter, EventWriter

if TYPE_CHECKING:
    from plait.memory import AgentMemory

S = TypeVar("S", default=Any)
S_contra = TypeVar("S_contra", contravariant=True)


class _TakesStateByName(Protocol[S_contra]):
    def __call__(self, *, state: S_contra) -> Any: ...


# The state comes first, unless the function begins with another thing that Plait passes, or takes nothing.
NodeFunction: TypeAlias = """(
    Callable[Concatenate[S, ...], Any]
    | Callable[Concatenate[dict[str, Any], ...], Any]
    | _TakesStateByName[S]
    | Callable[Concatenate[InvocationContext[Any], ...], Any]
    | Callable[Concatenate[EventWriter, ...], Any]
    | Callable[Concatenate[AsyncEventWriter, ...], Any]
    | Callable[Concatenate[NodeCallbackContext, ...], Any]
    | Callable[Concatenate[NodeCallbacks, ...], Any]
    | Callable[Concatenate[AgentMemory, ...], Any]
    | Callable[[], Any]
)"""

StateFunction: TypeAlias = Callable[[S], Any] | Callable[[dict[str, Any]], Any]
