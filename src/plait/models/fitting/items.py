"""The items of a history, each with a key under which a server's refusal of it is remembered."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from plait.decoding import decode
from plait.errors import InvalidArgument
from plait.events import USER
from plait.models.messages import as_json, is_file, result_text
from plait.types import Blob, Content, Part

_TEXT_TYPES = ("text/", "application/json", "application/xml", "application/yaml")
_TYPE_ALIASES = {"image/jpg": "image/jpeg"}


@dataclass(slots=True)
class Item:
    """One part of the message at `index`.

    `new` is true for the input that this call answers first, which is never cut or left out.
    `earlier` is true before the current turn. `answered` is true if the next message is the model's, and
    `abandoned` if this message is the user's and the user sent another in place of a reply.
    """

    part: Part
    index: int
    new: bool
    earlier: bool
    answered: bool
    abandoned: bool


def items(contents: Sequence[Content]) -> Iterator[Item]:
    """Every part that says something, with text files as text."""
    inputs = [i for i, it in enumerate(contents) if it.role != "model" and not it.get_function_responses()]
    start = max([i for i in inputs if contents[i].author == USER] or inputs, default=0)
    waiting = all(content.role != "model" for content in contents[start:])
    for index, content in enumerate(contents):
        following = contents[index + 1] if index + 1 < len(contents) else None
        answered = following is not None and following.role == "model"
        abandoned = following is not None and content.author == following.author == USER
        for part in content.parts:
            if _says_something(part):
                new = waiting and index >= start and not part.function_response
                yield Item(readable(part), index, new, index < start, answered, abandoned)


def keyed_items(contents: Sequence[Content]) -> Iterator[tuple[int, Item]]:
    """Each item with a key of it and of all before it, so a repair in one conversation reaches no other."""
    prefix = 0
    for item in items(contents):
        key = hash((prefix, _identity(item.part)))
        # Thoughts are gone from the history once their turn has ended.
        prefix = prefix if item.part.thought else key
        yield key, item


def files_key(key: int) -> int:
    """The key of the files in the tool result that has `key`."""
    return hash((key, "files"))


def _identity(part: Part) -> object:
    if call := part.function_call:
        return call.id, call.name, as_json(call.args)
    if result := part.function_response:
        return result.id, result_text(result), *map(_identity, result.parts or ())
    if part.inline_data:
        return part.inline_data.data
    if part.file_data:
        return part.file_data.file_uri
    return part.text, part.thought_signature if part.thought else None


def _says_something(part: Part) -> bool:
    if part.text and not part.text.isspace():
        return True
    return bool(part.function_call or part.function_response or part.thought_signature or is_file(part))


def readable(part: Part) -> Part:
    """A text file as text, and any other file with its type spelled as providers expect it."""
    if not (blob := part.inline_data):
        return part
    kind = blob.mime_type.partition(";")[0].strip().lower()
    if not kind.startswith(_TEXT_TYPES):
        kind = _TYPE_ALIASES.get(kind, kind)
        return part if kind == blob.mime_type else Part(inline_data=Blob(data=blob.data, mime_type=kind))
    try:
        text = decode(blob.data)
    except InvalidArgument:
        # The file stays in the history, where an error would fail every later call.
        text = blob.data.decode(errors="replace")
    return Part(text=text.strip() or "(empty file)")
