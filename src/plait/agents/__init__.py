"""Agents: one that a model drives, and the base for your own. `plait.graph.GraphAgent` is a third."""

from typing import TYPE_CHECKING

from plait.agents.base import BaseAgent
from plait.agents.learning.settings import Learning
from plait.agents.llm import LlmAgent
from plait.agents.window.settings import Window
from plait.context import InvocationContext
from plait.exports import lazy

# These are graphs, which are built on this package. They are offered here too, where tRPC-Agent has them.
if TYPE_CHECKING:
    from plait.graph import ChainAgent, CycleAgent, LangGraphAgent, ParallelAgent
else:
    __getattr__ = lazy(
        __name__,
        **dict.fromkeys(("ChainAgent", "CycleAgent", "LangGraphAgent", "ParallelAgent"), "plait.graph"),
    )

__all__ = [
    "BaseAgent",
    "ChainAgent",
    "CycleAgent",
    "InvocationContext",
    "LangGraphAgent",
    "Learning",
    "LlmAgent",
    "ParallelAgent",
    "Window",
]
