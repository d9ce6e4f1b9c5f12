"""Running an agent on a session: start, stream, answer, resume, cancel."""

from plait.runners.runner import Runner
from plait.runtime.deps import RunIds
from plait.runtime.request import answer
from plait.runtime.result import RunResult

__all__ = ["RunIds", "RunResult", "Runner", "answer"]
