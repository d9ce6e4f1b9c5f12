"""Recordings of sessions, replaying them offline against today's code, and evals."""

from typing import TYPE_CHECKING

from plait.evals.playback import Divergence
from plait.evals.recording import Recording
from plait.evals.replaying import ReplayReport, replay
from plait.exports import lazy

if TYPE_CHECKING:
    from plait.evals.evaluating import evaluate
else:
    __getattr__ = lazy(__name__, evaluate="plait.evals.evaluating")

__all__ = ["Divergence", "Recording", "ReplayReport", "evaluate", "replay"]
