"""Tool results that are too long to send: their start and a handle, and the tool that reads the rest."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from plait.agents.tokens import part_size, start_of
from plait.context import InvocationContext
from plait.errors import ToolError
from plait.events import USER
from plait.models.messages import result_text
from plait.sessions.blobs import digest
from plait.tools import BaseTool
from plait.types import Content, FunctionResponse, Part

_NAME = "read_tool_result"
# A handle and the note beside it take about half of this.
_SMALLEST_LIMIT = 160
_HANDLE_LENGTH = 8
# How much of what comes before a found text is read with it.
_LEAD_IN_CHARACTERS = 40


class LongResults(BaseTool):
    """Shortens results, and is the tool that reads them. A handle is a digest of the result's text.

    It finds the results that it has shortened, and those in `messages` that `speaker` may see.
    `taken` has the names of the other tools, which keep them.
    """

    description = "Read more of a tool result that was cut short, from an offset or from a text to find."
    reads_session = False
    _runs_in_replay = True

    def __init__(self, limit: int, messages: Sequence[Content], speaker: str, taken: Collection[str]) -> None:
        names = (_NAME + "_" * count for count in itertools.count())
        self.name = next(name for name in names if name not in taken)
        self.parameters = {
            "type": "object",
            "properties": {
                "handle": {"type": "string"},
                "offset": {"type": "integer", "minimum": 0},
                "find": {"type": "string"},
            },
            "required": ["handle"],
        }
        self._limit, self._messages, self._speaker = max(limit, _SMALLEST_LIMIT), messages, speaker
        self._texts: dict[str, str] = {}

    @property
    def has_shortened(self) -> bool:
        return bool(self._texts)

    def shortened(self, results: Content, room: int) -> Content:
        """A round's results, each within the limit, and all within `room` if their handles fit that."""
        parts = list(results.parts)
        sizes = [part_size(part).tokens for part in parts]
        if sum(sizes) <= min(room, self._limit):
            return results
        # The smallest first, so that what they leave of their shares goes to the larger.
        for done, index in enumerate(sorted(range(len(parts)), key=sizes.__getitem__)):
            if result := parts[index].function_response:
                parts[index] = self._within(result, room // (len(parts) - done))
            room -= part_size(parts[index]).tokens
        return results.model_copy(update={"parts": parts})

    def _within(self, result: FunctionResponse, share: int) -> Part:
        files, file_tokens = [], 0
        for file in result.parts or ():
            if file_tokens + (tokens := part_size(file).tokens) + _SMALLEST_LIMIT <= share:
                files.append(file)
                file_tokens += tokens
        lost = len(result.parts or ()) - len(files)
        about: dict[str, Any] = {"attachments_left_out_as_too_large": lost} if lost else {}
        limit = min(self._limit, share - file_tokens)
        response = result.response | about
        if (whole := _tokens(result.name, response)) > limit:
            text = _text(result)
            handle = _handle(text)
            about |= {"handle": handle, "characters": len(text), "note": f"Cut short. {self.name} has more."}
            start = _page(text, 0, limit, result.name, about)
            if _tokens(result.name, start) < whole:
                response, self._texts[handle] = start, text
        return Part(
            function_response=result.model_copy(update={"response": response, "parts": files or None})
        )

    async def run(self, args: dict[str, Any], ctx: InvocationContext) -> Any:
        handle, offset = args["handle"], int(args.get("offset", 0))
        text = self._texts.get(handle) or next((t for t in self._stored() if _handle(t) == handle), None)
        if text is None:
            raise ToolError(f"No tool result has the handle {handle!r:.40}.")
        if offset >= len(text):
            raise ToolError(f"The offset is past the end of the result, which has {len(text)} characters.")
        if wanted := args.get("find"):
            if (found := text.find(wanted, offset)) < 0:
                raise ToolError(f"The result doesn't have that text at or after offset {offset}.")
            offset = max(offset, found - _LEAD_IN_CHARACTERS)
        return _page(text, offset, self._limit, self.name, {})

    def _stored(self) -> Iterator[str]:
        for message in reversed(self._messages):
            if message.author in (self._speaker, USER, None):
                yield from map(_text, message.get_function_responses())


def _page(text: str, offset: int, limit: int, tool: str | None, about: dict[str, Any]) -> dict[str, Any]:
    """A result of at most `limit` tokens that has `text` from `offset` on, and says where the rest begins."""
    room = limit - _tokens(tool, {"text": "", "next_offset": len(text), **about})
    piece = start_of(text[offset:], room, quoted=True)
    end = offset + len(piece)
    return {"text": piece, **({"next_offset": end} if end < len(text) else {}), **about}


def _tokens(tool: str | None, response: dict[str, Any]) -> int:
    return part_size(Part(function_response=FunctionResponse(name=tool, response=response))).tokens


def _text(result: FunctionResponse) -> str:
    """A tool that returned text is read as that text, and not as JSON within JSON."""
    text = result.response.get("result")
    return text if isinstance(text, str) and len(result.response) == 1 else result_text(result)


def _handle(text: str) -> str:
    return digest(text)[:_HANDLE_LENGTH]
