"""Reading text, as a person types it, as the answer to an interrupt."""

import json
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from plait.errors import InvalidArgument
from plait.events import Interrupt
from plait.jsonable import as_text

Answer = dict[str, Any]

CHOICE = "status"
_TEXT = "value"
_TITLES = ("title", "question", "message", "prompt", "value")
_BLANKS = {"string": "...", "boolean": False, "array": [], "null": None}


def title_key(question: Interrupt) -> str | None:
    """The key of the payload that holds the question's text, if one does."""
    return next((key for key in _TITLES if isinstance(question.payload.get(key), str)), None)


def choices(question: Interrupt) -> list[Any]:
    options = question.payload.get("options")
    return options if isinstance(options, list) else []


def label(choice: Any) -> str:
    """A choice on one line, so that a model's text can't pass for another choice or a line of Plait's."""
    text = as_text(choice)
    return text if text.isprintable() and text.strip() else json.dumps(choice, ensure_ascii=False)


def parse(question: Interrupt, text: str) -> Answer:
    """The answer that `text` stands for: one of the choices, a JSON object, or the one value that is asked for."""
    options = choices(question)
    for same in (str, str.casefold):
        chosen = [option for option in options if same(text) in (same(label(option)), same(as_text(option)))]
        if len(chosen) == 1:
            return {CHOICE: chosen[0]}
    if text.lstrip().startswith("{"):
        return parse_object(text)
    if options:
        raise InvalidArgument(
            f"{text!r} is not a choice. Give one of {', '.join(map(label, options))}, or a JSON object."
        )
    if question.response_schema is None:
        return {_TEXT: text}
    fields = fields_of(question.response_schema)
    if len(names := question.response_schema.get("required") or list(fields)) != 1:
        raise InvalidArgument(f"This question needs a JSON object, such as {json.dumps(example(question))}.")
    return {names[0]: value_of(text, fields.get(names[0], {}))}


def parse_object(text: str) -> Answer:
    try:
        answer: Answer = _json(text)
    except ValueError as error:
        raise InvalidArgument(f"That is not a valid JSON object: {error}.") from None
    return answer


def _json(text: str) -> Any:
    # The `json` module would take NaN, which passes every minimum and maximum of a schema.
    return from_json(text.encode(), allow_inf_nan=False)


def example(question: Interrupt) -> Answer:
    """The shape of an answer, with blanks to fill in."""
    schema = question.response_schema
    blank = _blank(schema, schema, depth=5) if schema else None
    return blank if isinstance(blank, dict) else {}


def fields_of(schema: Answer) -> dict[str, Answer]:
    return {name: _resolved(field, schema) for name, field in schema.get("properties", {}).items()}


def _resolved(field: Any, root: Answer) -> Answer:
    if not isinstance(field, dict):
        return {}
    named = root.get("$defs", {}).get(field.get("$ref", "").removeprefix("#/$defs/"))
    return named | field if isinstance(named, dict) else field


def types_of(field: Answer) -> list[str]:
    kinds = field.get("type") or [
        kind for option in field.get("anyOf", ()) if isinstance(option, dict) for kind in types_of(option)
    ]
    return [kinds] if isinstance(kinds, str) else [kind for kind in kinds if kind != "null"]


def value_of(text: str, field: Answer) -> Any:
    kinds = types_of(field)
    if "boolean" in kinds and text.lower() in ("y", "yes", "true", "n", "no", "false"):
        return text.lower() in ("y", "yes", "true")
    if "string" not in kinds:
        with suppress(ValueError):
            return _json(text)
    return text


def _blank(field: Answer, root: Answer, depth: int) -> Any:
    field = _resolved(field, root)
    for given in ("const", "default"):
        if given in field:
            return field[given]
    if field.get("enum"):
        return field["enum"][0]
    kind = next(iter(types_of(field)), "object" if "properties" in field else "string")
    if kind == "object":
        inner = field.get("properties", {})
        names = field.get("required", ()) if depth else ()
        return {name: _blank(inner.get(name, {}), root, depth - 1) for name in names}
    if kind in _BLANKS:
        return _BLANKS[kind]
    return field.get("minimum", field.get("exclusiveMinimum", -1) + 1)
