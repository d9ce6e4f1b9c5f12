"""A `Runner`'s optional arguments, as data."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, TypedDict

from plait.events import InterruptNotice
from plait.middleware import Middleware
from plait.runtime.deps import DepsFactory

if TYPE_CHECKING:
    from plait.memory import MemoryStore


class RunnerOptions(TypedDict, total=False):
    """Every optional argument of `Runner`. The command line reads an agent file's `runner_options`."""

    memory: "MemoryStore | None"
    lease_seconds: float
    max_steps: int
    max_model_calls: int | None
    max_tokens: int | None
    max_cost: float | None
    prices: Mapping[str, Mapping[str, float]] | None
    max_parallel: int | None
    max_parallel_model_calls: int | None
    middleware: Sequence[Middleware] | None
    deps: DepsFactory | None
    on_interrupt: Callable[[InterruptNotice], object] | None
    record: bool
