"""An interrupt as a form that an MCP client shows to its user."""

from typing import Any

from mcp import types

from plait.events import Interrupt
from plait.jsonable import as_text, jsonable
from plait.runtime import text_answers
from plait.runtime.text_answers import Answer
from plait.server.disclosure import question

# The one field of a form whose answer is read as typed text.
_TEXT = "answer"
_FLAT_TYPES = ["string"], ["number"], ["integer"], ["boolean"]
_KEYWORDS = "title", "description", "minimum", "maximum", "minLength", "maxLength"


def form_of(interrupt: Interrupt) -> types.ElicitRequestFormParams:
    schema = interrupt.response_schema or {}
    if fields := _flat_fields(schema):
        required = schema.get("required", [])
    else:
        fields, required = {_TEXT: _text_field(interrupt)}, [_TEXT]
    return types.ElicitRequestFormParams(
        message=jsonable(question(interrupt)),
        requested_schema=jsonable({"type": "object", "properties": fields, "required": required}),
    )


def answer_in(filled: dict[str, Any], interrupt: Interrupt) -> Answer:
    """The answer that a filled form stands for."""
    if _flat_fields(interrupt.response_schema or {}):
        return filled
    return text_answers.parse(interrupt, as_text(filled.get(_TEXT, "")))


def _flat_fields(schema: dict[str, Any]) -> dict[str, Any]:
    """The fields that a form can hold, or none if it can't hold one that is required."""
    fields = {}
    for name, field in text_answers.fields_of(schema).items():
        shown = {key: field[key] for key in _KEYWORDS if key in field}
        if "enum" in field:
            if all(isinstance(choice, str) for choice in field["enum"]):
                fields[name] = shown | {"type": "string", "enum": field["enum"]}
        elif (kinds := text_answers.types_of(field)) in _FLAT_TYPES:
            fields[name] = shown | {"type": kinds[0]}
    return fields if fields.keys() >= set(schema.get("required", ())) else {}


def _text_field(interrupt: Interrupt) -> dict[str, Any]:
    field: dict[str, Any] = {"type": "string", "title": "Answer"}
    if choices := text_answers.choices(interrupt):
        return field | {"enum": list(map(text_answers.label, choices))}
    if interrupt.response_schema:
        return field | {"description": f"JSON, such as {as_text(text_answers.example(interrupt))}"}
    return field
