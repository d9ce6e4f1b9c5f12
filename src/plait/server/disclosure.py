"""What a client of A2A or MCP is told of a run. It is another agent, so private memory is kept from it."""

from plait.events import USER, Event, Interrupt
from plait.jsonable import as_text
from plait.runtime.text_answers import title_key

FOR_A_PERSON = (
    "A person must answer this, and the run then goes on. This server takes no answers from agents, "
    "unless it is started with --agents-may-answer."
)


def question(interrupt: Interrupt) -> str:
    """An interrupt's payload as text: the question, and the other keys beneath it."""
    rest = dict(interrupt.payload)
    lines = [rest.pop(key)] if (key := title_key(interrupt)) else []
    return "\n".join([*lines, as_text(rest)] if rest else lines) or "An answer is needed."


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
