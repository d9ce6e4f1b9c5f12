"""What a client of A2A or MCP is told of an event. It is another agent, so private memory is kept from it."""

from plait.events import USER, Event


def remark(event: Event) -> str:
    """What an agent says on the way to the run's answer, unless that may quote its memory."""
    return "" if event.outcome or event.author == USER or event.private_to else event.get_text()


def failure(event: Event) -> str | None:
    """Why the run failed, if this event says that it did."""
    if event.error_message and event.private_to:
        return (
            f"Agent {event.private_to!r} failed. The reason is withheld, as it may quote that agent's memory. "
            "The session's error has it."
        )
    return event.error_message
