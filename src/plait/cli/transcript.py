"""A run's events as text for a person: one speaker at a time, and nothing twice."""

import sys
from collections import defaultdict, deque
from dataclasses import dataclass

from plait.cli.output import brief, note, printable
from plait.events import (
    Event,
    ExecutionPhase,
    ModelExecutionMetadata,
    NodeExecutionMetadata,
    ToolExecutionMetadata,
)

# An event's author and branch. That is all that tells one stream of text from another.
Speaker = tuple[str, str | None]

_WIDTH = 70


@dataclass(slots=True)
class Remark:
    text: str
    style: str = "dim"
    # Who plainly speaks next, so that their text needs no heading.
    introduces: str | None = None


@dataclass(slots=True, eq=False)
class Passage:
    speaker: Speaker
    text: str = ""
    shown: int = 0
    done: bool = False
    # Pieces from several runs of one node at once, which can't be told apart.
    mixed: str = ""


class Transcript:
    """Shows one turn. While a passage streams, what comes from elsewhere waits in line behind it."""

    def __init__(self) -> None:
        self._queue: deque[Remark | Passage] = deque()
        self._open: dict[Speaker, Passage] = {}
        # The paths of the nodes, and of the model calls, that are under way.
        self._nodes: defaultdict[Speaker, set[str]] = defaultdict(set)
        self._models: defaultdict[Speaker, set[str]] = defaultdict(set)
        self._crowded: set[Speaker] = set()
        self._said: list[Passage] = []
        # What nodes said before they paused. They run again from their start, and say it again.
        self._before_pause: list[Passage] = []
        self._truncated: set[str] = set()
        self._introduced: str | None = None
        self._mid_line = False

    def add(self, event: Event) -> None:
        speaker = (event.author, event.branch)
        match event.execution:
            case NodeExecutionMetadata() as node:
                self._node(speaker, node)
            case ModelExecutionMetadata() as model:
                self._track(self._models, speaker, model)
                if model.finish_reason == "max_tokens":
                    self._say_truncated(event.author)
            case ToolExecutionMetadata() as tool:
                self._tool(event.author, tool)
            case _ if event.is_final_response():
                self._answer(event)
            case _ if event.outcome == "blocked":
                self.end()
                self._remark("A middleware blocked the turn.", "yellow")
                self._queue.append(Passage(speaker, event.get_text(), done=True))
            case _ if event.partial:
                self._piece(speaker, event.get_text())
            case _ if event.content and event.content.role != "user":
                self._whole(speaker, event)
        if name := event.actions.transfer_to_agent:
            self._remark(f"  → {name} takes over")
        self._flush()

    def end(self) -> None:
        """The run has stopped. It may go on, after an answer."""
        for speaker in list(self._open):
            self._close(speaker)
        self._flush()
        self._before_pause = [passage for passage in self._said if self._nodes[passage.speaker]]
        self._nodes.clear()
        self._models.clear()
        self._crowded.clear()

    def _node(self, speaker: Speaker, node: NodeExecutionMetadata) -> None:
        if node.phase is ExecutionPhase.START and not self._nodes[speaker]:
            again = f" (attempt {node.attempt})" if node.attempt > 1 else ""
            self._progress(f"· {node.node_id}{again}", node.node_id, node.path)
        self._track(self._nodes, speaker, node)
        if not self._nodes[speaker]:
            self._close(speaker)
        if node.phase is ExecutionPhase.ERROR:
            self._remark(f"  ✗ {node.node_id}: {brief(node.error, _WIDTH)}")

    def _tool(self, author: str, tool: ToolExecutionMetadata) -> None:
        mark, detail = {
            ExecutionPhase.START: ("→", tool.input_args),
            ExecutionPhase.COMPLETE: ("←", tool.output_result),
            ExecutionPhase.ERROR: ("✗", tool.error),
        }[tool.phase]
        self._progress(f"  {mark} {tool.tool_name} {brief(detail, _WIDTH)}", author, tool.path)

    def _progress(self, text: str, author: str, path: str) -> None:
        alone = all(f"{path}/".startswith(f"{other}/") for paths in self._nodes.values() for other in paths)
        self._queue.append(Remark(text, introduces=author if alone else None))

    def _track(
        self,
        running: defaultdict[Speaker, set[str]],
        speaker: Speaker,
        execution: NodeExecutionMetadata | ModelExecutionMetadata,
    ) -> None:
        paths = running[speaker]
        (paths.add if execution.phase is ExecutionPhase.START else paths.discard)(execution.path)
        if len(paths) > 1:
            self._crowded.add(speaker)
        elif speaker in self._crowded and not (self._nodes[speaker] or self._models[speaker]):
            self._crowded.discard(speaker)
            self._close(speaker)

    def _piece(self, speaker: Speaker, text: str) -> None:
        if not text:
            return
        if speaker not in self._open:
            self._open[speaker] = Passage(speaker)
            if speaker not in self._crowded:
                self._queue.append(self._open[speaker])
        if speaker in self._crowded:
            self._open[speaker].mixed += text
        else:
            self._open[speaker].text += text

    def _whole(self, speaker: Speaker, event: Event) -> None:
        text, passage = event.get_text(), self._open.get(speaker)
        if passage:
            passage.mixed = ""
        if passage and passage.text.strip() and text.lstrip().startswith(passage.text.strip()):
            passage.text += text.lstrip()[len(passage.text.lstrip()) :]
            self._close(speaker)
        else:
            if passage and speaker not in self._crowded:
                if self._models[speaker]:
                    self._withdraw(passage)
                self._close(speaker)
            self._queue.append(Passage(speaker, text, done=True))

    def _withdraw(self, passage: Passage) -> None:
        """A model's call was retried, and its whole reply is not what had been streamed."""
        passage.text = passage.text[: passage.shown]
        if passage.shown:
            self._remark("  That reply broke off. The model gave this one in its place:", "yellow")

    def _answer(self, event: Event) -> None:
        self.end()
        text = event.get_text().strip()
        said = [passage for passage in self._said if passage.text.strip() == text]
        if not text:
            self._remark("The run completed, and wrote no answer.")
        elif not said:
            self._queue.append(Passage((event.author, event.branch), text, done=True))
        elif said[-1] is not self._said[-1]:
            self._remark(f"The answer is what {said[-1].speaker[0]} said above.")
        if event.interrupted and event.author not in self._truncated:
            self._say_truncated(event.author)

    def _say_truncated(self, author: str) -> None:
        self._truncated.add(author)
        self._remark(f"The token limit truncated the reply of {author}. Raise max_output_tokens.", "yellow")

    def _close(self, speaker: Speaker) -> None:
        if passage := self._open.pop(speaker, None):
            if not passage.text and passage.mixed:
                self._queue.append(passage)
            passage.text += passage.mixed
            passage.done = True

    def _remark(self, text: str, style: str = "dim") -> None:
        self._queue.append(Remark(text, style))

    def _flush(self) -> None:
        while self._queue:
            item = self._queue[0]
            if isinstance(item, Remark):
                note(item.text, item.style)
                self._introduced = item.introduces
            else:
                self._write(item)
                if not item.done:
                    return
                if self._mid_line:
                    print(flush=True)
                    self._mid_line = False
                if item.text.strip():
                    self._said.append(item)
            self._queue.popleft()

    def _write(self, passage: Passage) -> None:
        # The next piece may bring the rest of a line break.
        text = passage.text.removesuffix("\r")
        start = passage.shown or self._repeated(passage)
        if not text[start:] or not (passage.shown or text[start:].strip()):
            return
        if not passage.shown and self._introduced != passage.speaker[0]:
            self._introduced = passage.speaker[0]
            note(f"{self._introduced}:", "cyan")
        sys.stdout.write(printable(text[start:]))
        sys.stdout.flush()
        passage.shown, self._mid_line = len(text), not text.endswith("\n")

    def _repeated(self, passage: Passage) -> int:
        """How much of a passage is, or may yet turn out to be, what its node said before it paused."""
        earlier = [old.text for old in self._before_pause if old.speaker == passage.speaker]
        if self._models[passage.speaker]:
            return 0
        if not passage.done and any(old.startswith(passage.text) for old in earlier):
            return len(passage.text)
        return max((len(old) for old in earlier if passage.text.startswith(old)), default=0)
