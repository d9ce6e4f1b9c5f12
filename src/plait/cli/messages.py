"""The user's messages: from an argument, the terminal or a pipe, with their attachments."""

import io
import mimetypes
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

from plait.cli.output import note, read_line
from plait.decoding import decode
from plait.errors import InvalidArgument
from plait.limits import MAX_VALUE_BYTES
from plait.types import Content, Part


def compose(text: str, attachments: Sequence[Part]) -> Content:
    if text == "" and attachments:
        return Content(role="user", parts=list(attachments))
    if not text.strip():
        raise InvalidArgument("The message is empty. Leave it out to chat.")
    return Content(role="user", parts=[Part(text=text), *attachments])


def attachment(path: Path) -> Part:
    try:
        with path.open("rb") as file:
            data = _limited(file.read(MAX_VALUE_BYTES + 1), f"'{path}'")
    except OSError as error:
        raise InvalidArgument(f"'{path}' can't be attached: {error.strerror}.") from None
    kind, compression = mimetypes.guess_type(path)
    if kind and not compression and kind.startswith(("image/", "audio/", "video/", "application/pdf")):
        return Part.from_bytes(data, kind)
    try:
        text = decode(data)
    except InvalidArgument as error:
        raise InvalidArgument(
            f"'{path}' can't be attached: it is no text, image, audio, video or PDF file. {error}"
        ) from None
    return Part.from_bytes(text.encode(errors="replace"), "text/plain")


def standard_input() -> str:
    return _piped_text(sys.stdin.buffer.read(MAX_VALUE_BYTES + 1)).strip()


def typed_lines() -> Iterator[str]:
    """Until Ctrl-D."""
    while True:
        note()
        try:
            line = read_line("> ")
        except EOFError:
            return
        if line:
            yield line


def piped_lines() -> Iterator[str]:
    """Each line as soon as it comes, so that a program can hold a conversation."""
    stream = cast(io.BufferedReader, sys.stdin.buffer)
    if b"\0" in stream.peek():
        # In UTF-16, a line doesn't end at a byte.
        texts: Iterator[str] = iter([standard_input()])
    else:
        raw = iter(lambda: stream.readline(MAX_VALUE_BYTES + 1), b"")
        texts = map(_piped_text, raw)
    lines = (line.strip() for text in texts for line in text.split("\n") if line.strip())
    if (first := next(lines, None)) is None:
        raise InvalidArgument("There is no message. Give one after the file, or on standard input.")
    yield first
    yield from lines


def _piped_text(data: bytes) -> str:
    _limited(data, "The message")
    try:
        return decode(data)
    except InvalidArgument as error:
        raise InvalidArgument(f"Standard input is not text. {error} Send a file with --attach.") from None


def _limited(data: bytes, what: str) -> bytes:
    if len(data) > MAX_VALUE_BYTES:
        raise InvalidArgument(f"{what} is larger than the limit of {MAX_VALUE_BYTES >> 20} MiB.")
    return data
