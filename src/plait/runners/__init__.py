"""Running an agent on a session: start, stream, answer, resume, cancel."""

from plait.runners.options import RunnerOptions
from plait.runners.runner import Runner
from plait.runtime.deps import RunIds
from plait.runtime.request import Caller, answer
from plait.runtime.result import RunResult
from plait.runtime.schedules import Schedule

__all__ = ["Caller", "RunIds", "RunResult", "Runner", "RunnerOptions", "Schedule", "answer"]
