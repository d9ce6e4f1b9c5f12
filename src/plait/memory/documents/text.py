"""Reads Markdown and plain text, and takes a note's names and tags from its front matter."""

import re
import tomllib
from typing import Any

import yaml

from plait.memory import checks
from plait.memory.documents.chunking import MAX_NAMES, tidy
from plait.memory.documents.document import Document, Part

_FRONT_MATTER = re.compile(
    r"\s*+(?:---\n(?P<yaml>(?:(?:#.*)?\n)*+[\w\"' -]+:(?: .*)?\n(?:.*\n){0,200}?|)(?:---|\.\.\.)"
    r"|\+\+\+\n(?P<toml>(?:.*\n){0,200}?)\+\+\+)(?:\n|\Z)"
)
_NAME_FIELDS = ("title", "aliases", "alias")


def read(text: str, is_markdown: bool) -> Document:
    text = tidy(text)
    document = Document(parts=[Part(text)], is_markdown=is_markdown, has_lines=True)
    if not (front := _FRONT_MATTER.match(text)):
        return document
    syntax = "yaml" if front["toml"] is None else "toml"
    block, body = front[syntax], text[front.end() :]
    fields = _fields(block, syntax)
    tags = fields.get("tags")
    document.tags = checks.tags(_texts(tags.split(",") if isinstance(tags, str) else tags))
    document.names = [name for key in _NAME_FIELDS for name in _texts(fields.get(key))]
    # Names that a title has no room for, or that have no text to be the title of, stay in the text.
    names_fit = body.strip() and len(", ".join(document.names)) <= MAX_NAMES // 2
    taken = [key for key in ("tags", *(_NAME_FIELDS if names_fit else ())) if _is_flat(fields.get(key))]
    if not fields or fields.keys() - taken:
        document.preface = "\n" * text.count("\n", 0, front.start(syntax)) + _without(block, taken)
    document.parts = [Part("\n" * front[0].count("\n") + body)]
    return document


def _fields(block: str, syntax: str) -> dict[str, Any]:
    """The block's fields. There are none if it is prose between two rules, such as a letterhead."""
    if len(block) > checks.MAX_CONTENT:
        return {}
    try:
        # This loader leaves every value as text: a tag may be `no` or `2024`.
        fields = yaml.load(block, yaml.BaseLoader) if syntax == "yaml" else tomllib.loads(block)
    except (yaml.YAMLError, ValueError, RecursionError):
        return {}
    return {key.lower(): value for key, value in fields.items()} if isinstance(fields, dict) else {}


def _texts(value: object) -> list[str]:
    listed = value if isinstance(value, list) else [value]
    return [item.strip() for item in listed if isinstance(item, str) and item.strip()]


def _is_flat(value: object) -> bool:
    return all(isinstance(item, str) for item in (value if isinstance(value, list) else [value]))


def _without(block: str, keys: list[str]) -> str:
    """The block with blank lines in place of these fields."""
    for key in keys:
        lines = rf"(?m)^{key} *[:=].*\n(?:[ \t\]-].*\n)*"
        block = re.sub(lines, lambda field: "\n" * field[0].count("\n"), block, count=1)
    return block
