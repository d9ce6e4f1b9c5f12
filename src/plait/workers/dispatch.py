"""The contract between the HTTP API and whatever runs its turns.

A dispatcher only has to get a submission run. Its events and its result are read from the session:

    async with dispatcher.feed.follow(user_id, session_id) as follower:
        ticket = await dispatcher.submit(submission)
        async for event in follower.run(await ticket.began()):
            ...
        result = follower.result
"""

from dataclasses import dataclass
from typing import Protocol

from plait.runners import Runner
from plait.runtime.following import Feed
from plait.runtime.request import Submission
from plait.storage.base import SessionKey


class Ticket(Protocol):
    """A submission that was accepted. It runs whether or not anybody waits for it."""

    async def began(self) -> int:
        """Wait until it has its session, and give the `seq` of the last event before its own."""


@dataclass(frozen=True, slots=True)
class Receipt:
    """The ticket of a submission that has begun."""

    after: int

    async def began(self) -> int:
        return self.after


class Dispatcher(Protocol):
    """Gets the turns of one runner's app run."""

    @property
    def runner(self) -> Runner:
        """The agent, sessions and memory."""

    @property
    def feed(self) -> Feed:
        """Where events and results are followed."""

    async def start(self) -> None:
        """Begin background work. `submit` works without it, since a mounted app is not told of a start."""

    async def submit(self, submission: Submission) -> Ticket:
        """Return once the submission can't be lost. If this raises, nothing was changed.

        Raises what `Runner.run_async` raises before its first event (`SessionBusy`, `ResumeError`,
        `InvalidArgument`, `StorageError`), `Overloaded` or `Unavailable`.
        """

    async def wake(self, key: SessionKey) -> None:
        """Have a session looked at soon, since a signal or a schedule was stored for it."""

    async def cancel(self, user_id: str, session_id: str) -> bool:
        """As `Runner.cancel_run_async`."""

    async def drain(self, timeout: float | None = None) -> None:
        """Refuse new submissions, let go of this process's runs within `timeout`, then close the feed."""
