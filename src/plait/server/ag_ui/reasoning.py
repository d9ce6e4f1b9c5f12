"""A model's thoughts as AG-UI's reasoning messages."""

from collections.abc import Iterator

from ag_ui import core

from plait.events import Event, new_id
from plait.jsonable import jsonable

Speaker = tuple[str, str | None]


class Reasoning:
    """Each stretch of a speaker's thoughts is one span with one message, which ends when the speaker replies."""

    def __init__(self, messages: list[core.Message]) -> None:
        self._messages = messages
        self._open: dict[Speaker, core.ReasoningMessage] = {}
        # What was sent of the thoughts of each speaker's current reply.
        self._sent: dict[Speaker, list[str]] = {}

    def translate(self, event: Event) -> Iterator[core.BaseEvent]:
        assert event.content is not None
        speaker = event.author, event.branch
        text = jsonable("".join(part.text for part in event.content.parts if part.thought and part.text))
        if event.partial:
            self._sent.setdefault(speaker, []).append(text)
        else:
            sent = "".join(self._sent.pop(speaker, ()))
            text = text[len(sent) :] if text.startswith(sent) else ""
        if text:
            if (message := self._open.get(speaker)) is None:
                message = self._open[speaker] = core.ReasoningMessage(id=new_id(), content="")
                self._messages.append(message)
                yield core.ReasoningStartEvent(message_id=message.id)
                yield core.ReasoningMessageStartEvent(message_id=message.id, role="reasoning")
            message.content += text
            yield core.ReasoningMessageContentEvent(message_id=message.id, delta=text)
        if speaker in self._open and (event.get_text() or not event.partial):
            yield from self._end(speaker)

    def close(self) -> Iterator[core.BaseEvent]:
        for speaker in list(self._open):
            yield from self._end(speaker)

    def _end(self, speaker: Speaker) -> Iterator[core.BaseEvent]:
        id = self._open.pop(speaker).id
        yield core.ReasoningMessageEndEvent(message_id=id)
        yield core.ReasoningEndEvent(message_id=id)
