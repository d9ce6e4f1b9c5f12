"""For tests of graphs and agents: a model with fixed replies, a clock that can be moved, and one node alone."""

from typing import TYPE_CHECKING

from plait.exports import lazy
from plait.testing.clock import Clock
from plait.testing.model import ScriptedModel, tool_call

if TYPE_CHECKING:
    from plait.testing.node import NodeRun, run_node
else:
    __getattr__ = lazy(__name__, NodeRun="plait.testing.node", run_node="plait.testing.node")

__all__ = ["Clock", "NodeRun", "ScriptedModel", "run_node", "tool_call"]
