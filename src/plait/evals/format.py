"""The fields of a recording's file. Values are in the form of `plait.evals.values`."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from plait.events import Outcome
from plait.types import UsageMetadata

FORMAT = "plait recording"
VERSION = 1


def parent(path: str) -> str:
    """The place around `path`. That of a node is its graph's step, which it shares with the parallel nodes."""
    return path.rpartition("/")[0]


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Error(_Part):
    classes: list[str]
    text: Any
    args: list[Any]
    attributes: Any


class Request(_Part):
    """What differs from the last request of the same speaker."""

    speaker: str
    settings: dict[str, Any] = Field(default_factory=dict)
    messages: list[Any]


class RecordedStep(_Part):
    """A step as it last ran. One that was `called` has neither a result nor an error if it never ended."""

    path: str
    kind: str = ""
    called: bool = False
    input: Any = None
    request: Request | None = None
    result: Any = None
    error: Error | None = None
    # Whether the error ended the whole run.
    halts: bool = False
    # Whether its node failed afterwards, so that a replay, which takes only the last attempt, may not come to it.
    optional: bool = False


class Failure(_Part):
    """A node's last failure: `handled` by its error handler, `reported` by its graph, or neither."""

    error: Error
    handled: bool = False
    reported: bool = False


class Turn(_Part):
    """A turn with no `message` is one whose input was blocked. One that is `skipped` says why it has no steps."""

    invocation_id: str
    message: Any = None
    skipped: str | None = None
    status: Outcome = "stalled"
    text: Any = ""
    error: Any = None
    usage: UsageMetadata = Field(default_factory=UsageMetadata)
    nonce: str = ""
    has_memory: bool = False
    # How often it was resumed after it failed.
    resumes: int = 0
    # The versions of the graph that ran it: several if it went on after a deploy.
    versions: list[PositiveInt] = Field(default=[1], min_length=1)
    # Its starting state, unless the turn before began in the same version and completed. Lists are given as
    # changes to the last such state's.
    state: dict[str, Any] | None = None
    state_version: PositiveInt = 1
    state_lists: dict[str, list[Any]] = Field(default_factory=dict)
    # Each node that began, by its path, and whether it finished.
    nodes: dict[str, bool] = Field(default_factory=dict)
    failures: dict[str, Failure] = Field(default_factory=dict)
    steps: list[RecordedStep] = Field(default_factory=list)


class RecordingFile(_Part):
    app_name: str
    user_id: str
    session_id: str
    turns: list[Turn]
