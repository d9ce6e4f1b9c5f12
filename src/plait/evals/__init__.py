"""Recordings of sessions, and replaying them offline against today's code."""

from plait.evals.playback import Divergence
from plait.evals.recording import Recording
from plait.evals.replaying import ReplayReport, replay

__all__ = ["Divergence", "Recording", "ReplayReport", "replay"]
