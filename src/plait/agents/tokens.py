"""How many tokens a request takes, estimated without the model's tokenizer.

The estimate is meant to be too high for any common tokenizer, also one with a small vocabulary that spends
a token on each digit and on nearly each byte of Chinese. It is a pure function, so that a replay gets the same.
"""

import re
import string
from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

from plait.models import LlmRequest
from plait.models.fitting.items import readable
from plait.models.messages import as_json, result_text
from plait.types import Content, Part

# The marks of a chat template around a message, and around a tool's call, result or declaration.
_MESSAGE_TOKENS = 6
_TOOL_TOKENS = 12
# Providers scale an image down to about this. A file that is given by its address counts the same.
_IMAGE_TOKENS = 1600
# A page of a PDF is sent as its text and as an image.
_PAGE_TOKENS = 3000
_PDF_PAGE = re.compile(rb"/Type\s*/Page\b")
_FILE_BYTES_PER_TOKEN = 16
_RECORDING_BYTES_PER_TOKEN = 100
# No character counts for less than one token in this many.
_MAX_CHARACTERS_PER_TOKEN = 8


def _byte_classes() -> bytes:
    """Maps a byte to: a vowel, b consonant, k rare consonant, A capital, 0 digit, space, . other ASCII, ~ not ASCII."""
    table = bytearray(b"." * 128 + b"~" * 128)
    for members, name in (
        (string.ascii_lowercase, "b"),
        ("aeiouy", "a"),
        ("jkqxz", "k"),
        (string.ascii_uppercase, "A"),
        (string.digits, "0"),
        (" ", " "),
    ):
        for member in members:
            table[ord(member)] = ord(name)
    return bytes(table)


_CLASSES = _byte_classes()


class Size(NamedTuple):
    """`tokens` is the estimate. A model that reports fewer than `least` has not counted everything."""

    tokens: int
    least: int = 0


def total(sizes: Iterable[Size]) -> Size:
    return Size(*map(sum, zip(Size(0), *sizes, strict=True)))


def text_size(text: str) -> Size:
    classes = text.encode(errors="replace").translate(_CLASSES)
    count = classes.count
    other_bytes = count(b"~")
    # In hundredths of a token. Rare letters and runs of consonants mark what is no English word.
    plain = (
        30 * count(b"a")
        + 27 * count(b"b")
        + 190 * count(b"k")
        + 80 * count(b"bbb")
        + 95 * count(b"A")
        + 100 * (count(b"0") + count(b"."))
        + 25 * count(b" ")
        + 80 * (count(b" 0") + count(b" ~"))
        + 75 * (count(b"0a") + count(b"0b") + count(b".a") + count(b".b"))
    )
    return Size(-(-plain // 100) + other_bytes, plain // 250 + other_bytes // 10)


def part_size(part: Part) -> Size:
    if call := part.function_call:
        return _tool_size(f"{call.name} {as_json(call.args)}")
    if result := part.function_response:
        return total(
            [_tool_size(f"{result.name} {result_text(result)}"), *map(part_size, result.parts or ())]
        )
    if part.inline_data or part.file_data:
        part = readable(part)
        return text_size(part.text) if part.text else Size(tokens := _file_tokens(part), tokens // 25)
    # A thought that the provider has encrypted comes as its signature alone.
    return text_size(part.text) if part.text else Size(len(part.thought_signature or b"") // 4)


def message_size(message: Content) -> Size:
    tokens, least = _MESSAGE_TOKENS, _MESSAGE_TOKENS // 3
    for size in map(part_size, message.parts):
        tokens, least = tokens + size.tokens, least + size.least
    return Size(tokens, least)


def preamble_size(request: LlmRequest) -> Size:
    """The size of all but the messages: the instruction, the tools and the output schema."""
    tools = (
        _tool_size(f"{tool.name} {tool.description} {as_json(tool.parameters)}") for tool in request.tools
    )
    # Some providers put the schema in the prompt, and others only enforce it.
    schema = text_size(as_json(request.output_schema)).tokens if request.output_schema else 0
    return total([Size(2 * _MESSAGE_TOKENS + schema), text_size(request.instruction), *tools])


def request_tokens(request: LlmRequest) -> int:
    return total([preamble_size(request), *map(message_size, request.contents)]).tokens


def start_of(text: str, tokens: int, *, quoted: bool = False) -> str:
    """The longest start of `text` within `tokens`. With `quoted`, it is measured as a string in JSON."""

    def size(end: int) -> int:
        return text_size(as_json(text[:end]) if quoted else text[:end]).tokens

    longest = min(len(text), tokens * _MAX_CHARACTERS_PER_TOKEN)
    return text[: bisect_right(range(1, longest + 1), tokens, key=size)]


def _tool_size(text: str) -> Size:
    size = text_size(text)
    return Size(size.tokens + _TOOL_TOKENS, size.least)


def _file_tokens(part: Part) -> int:
    blob = part.inline_data
    if blob is None or blob.mime_type.startswith("image/"):
        return _IMAGE_TOKENS
    if blob.mime_type.startswith(("audio/", "video/")):
        return len(blob.data) // _RECORDING_BYTES_PER_TOKEN
    # A PDF may hide its pages in compressed streams. Its size is then all that is known.
    pages = len(_PDF_PAGE.findall(blob.data))
    return pages * _PAGE_TOKENS or max(_PAGE_TOKENS, len(blob.data) // _FILE_BYTES_PER_TOKEN)
