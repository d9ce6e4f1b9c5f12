"""The Markdown of an export: a heading and a quote for each record, with its other fields in a comment.

<!-- plait-memory {"format": 2} -->
# shared

## Refund policy
<!-- plait-entry {"id": "…", …} -->
> Refunds take five days.

<!-- plait-end {} -->

A new field or kind of record needs a higher `FORMAT`, and every earlier format must stay readable.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from plait.errors import InvalidArgument

FORMAT = 2
_COMMENT = re.compile(r"<!-- plait-(\w+) (.*) -->")
_UNSEEN = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass
class Block:
    kind: str
    fields: dict[str, Any]
    text: str
    heading: str = field(default="", compare=False)
    line: int = field(default=0, compare=False)


def is_export(text: str) -> bool:
    return text.lstrip().startswith("<!-- plait-memory ")


def render(title: str, blocks: Iterable[Block]) -> Iterator[str]:
    yield f"{_comment('memory', {'format': FORMAT})}\n# {_one_line(title)}\n\n"
    for block in blocks:
        shown = _shown(block.text)
        # Editors don't keep control characters and trailing spaces, so such text is in the comment too.
        fields = block.fields if shown == block.text else {**block.fields, "exact": block.text}
        quote = "".join(f"> {line}".rstrip() + "\n" for line in shown.split("\n")) if shown else ""
        yield f"## {_one_line(block.heading)}\n{_comment(block.kind, fields)}\n{quote}\n"
    yield _comment("end", {}) + "\n"


def parse(text: str) -> list[Block]:
    found: list[tuple[Block, list[str]]] = []
    heading = 0
    for number, line in enumerate(map(str.rstrip, text.split("\n")), 1):
        if not line:
            continue
        comment = _COMMENT.fullmatch(line.lstrip())
        # Otherwise text that was typed in would be dropped, or would join the record before it.
        if heading and (not comment or comment[1] == "end"):
            raise InvalidArgument(
                f"the heading on line {heading} has no record's comment under it. "
                "Start a record's text with '> ', and store new text with add or index"
            )
        in_record, heading = len(found) > 1 and found[-1][0].kind != "end", 0
        if comment:
            found.append((Block(comment[1], _fields(comment[2], number), "", line=number), []))
            if found[0][0].fields.get("format") not in range(1, FORMAT + 1):
                raise InvalidArgument("it is from a newer release of Plait, or its first line was changed")
        elif line.startswith(">") and in_record:
            found[-1][1].append(line[1:].removeprefix(" "))
        elif line.startswith("#"):
            heading = number if in_record else 0
        else:
            raise InvalidArgument(f"line {number} is no heading, record or quote. Start text with '> '")
    if not found or found[-1][0].kind != "end":
        raise InvalidArgument("it is cut off: the closing comment is missing")
    for block, quote in found:
        block.text, exact = "\n".join(quote), block.fields.pop("exact", None)
        # A quote that was edited wins.
        if isinstance(exact, str) and _shown(exact) == block.text:
            block.text = exact
    return [block for block, _ in found[1:-1]]


def _fields(encoded: str, number: int) -> dict[str, Any]:
    try:
        fields = json.loads(encoded)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise InvalidArgument(f"the comment on line {number} holds no JSON object")
    return fields


def _comment(kind: str, fields: dict[str, Any]) -> str:
    encoded = json.dumps(fields, ensure_ascii=False).replace(">", "\\u003e")
    return f"<!-- plait-{kind} {encoded} -->"


def _shown(text: str) -> str:
    return "\n".join(_UNSEEN.sub("\ufffd", line.rstrip()) for line in text.split("\n"))


def _one_line(text: str) -> str:
    return re.sub(r"([\\<\[*_`])", r"\\\1", _shown(" ".join(text.split())))
