"""What a person types, as the answer to an interrupt."""

import json
from contextlib import suppress
from typing import Any

from plait.cli.output import note, read_line
from plait.errors import InvalidArgument
from plait.events import Interrupt
from plait.jsonable import as_text
from plait.runners import Caller
from plait.schemas import Mismatch, Schema

Answer = dict[str, Any]

_CHOICE = "status"
_TEXT = "value"
_HEADINGS = ("title", "question", "message", "prompt", "value")
_BLANKS = {"string": "...", "boolean": False, "array": [], "null": None}


def person(user_id: str | None, roles: list[str] | None, flag: str) -> Caller | None:
    """The person whom the option `flag` and `--role` name."""
    if user_id is None and roles:
        raise InvalidArgument(f"--role needs {flag}, with the id of the person who has that role.")
    return None if user_id is None else Caller(user_id, roles or ())


def choices(question: Interrupt) -> list[Any]:
    options = question.payload.get("options")
    return options if isinstance(options, list) else []


def label(choice: Any) -> str:
    """A choice on one line, so that a model's text can't pass for another choice or a line of Plait's."""
    text = as_text(choice)
    return text if text.isprintable() and text.strip() else json.dumps(choice, ensure_ascii=False)


def heading(question: Interrupt) -> tuple[str, list[str]]:
    """A question's text, and a line for each other part of its payload."""
    rest = {
        key: value for key, value in question.payload.items() if key != "options" or not choices(question)
    }
    key = next((key for key in _HEADINGS if isinstance(rest.get(key), str)), None)
    title = rest.pop(key) if key else f"{question.node_id} waits for an answer."
    # Indented throughout, so that a model's text can't pass for a line of Plait's.
    lines = [f"  {name}: {as_text(value)}" for name, value in rest.items()]
    if question.approvers:
        lines.append(f"  Only {', '.join(question.approvers)} may answer.")
    return title.replace("\n", "\n    "), [line.replace("\n", "\n    ") for line in lines]


def parse(question: Interrupt, text: str) -> Answer:
    """The answer that `text` stands for: one of the choices, a JSON object, or the one value that is asked for."""
    options = choices(question)
    for same in (str, str.casefold):
        chosen = [option for option in options if same(text) in (same(label(option)), same(as_text(option)))]
        if len(chosen) == 1:
            return {_CHOICE: chosen[0]}
    if text.lstrip().startswith("{"):
        return parse_object(text)
    if options:
        raise InvalidArgument(
            f"{text!r} is not a choice. Give one of {', '.join(map(label, options))}, or a JSON object."
        )
    if question.response_schema is None:
        return {_TEXT: text}
    fields = _fields(question.response_schema)
    if len(names := question.response_schema.get("required") or list(fields)) != 1:
        raise InvalidArgument(f"This question needs a JSON object, such as {json.dumps(example(question))}.")
    return {names[0]: _value(text, fields.get(names[0], {}))}


def parse_object(text: str) -> Answer:
    try:
        answer: Answer = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"That is not a valid JSON object: {error}.") from None
    return answer


def example(question: Interrupt) -> Answer:
    """The shape of an answer, with blanks to fill in."""
    schema = question.response_schema
    blank = _blank(schema, schema, depth=5) if schema else None
    return blank if isinstance(blank, dict) else {}


def suggestions(question: Interrupt) -> list[str]:
    """Texts that `parse` takes: one for each choice, or else an example."""
    blanks = example(question)
    if not choices(question):
        return [json.dumps(blanks) if question.response_schema else "YOUR ANSWER"]
    plain = not blanks.keys() - {_CHOICE}
    return [
        option if plain and label(option) == option else json.dumps(blanks | {_CHOICE: option})
        for option in choices(question)
    ]


def ask(question: Interrupt) -> Answer:
    """Ask at the terminal until the answer fits."""
    title, details = heading(question)
    note()
    note(f"? {title}", "bold yellow")
    for line in details:
        note(line, "")
    labels = [label(option) for option in choices(question)]
    # Where the choices are numbers themselves, a typed number must mean that choice.
    numbered = {} if any(map(str.isdigit, labels)) else {str(n): text for n, text in enumerate(labels, 1)}
    for line in [f"{number}) {text}" for number, text in numbered.items()] or labels:
        note(f"  {line}", "cyan")
    while True:
        try:
            answer = _read(question, numbered)
            if question.response_schema is not None:
                Schema(question.response_schema).validate(answer)
        except (InvalidArgument, Mismatch) as error:
            note(str(error), "red")
        else:
            return answer


def _read(question: Interrupt, numbered: dict[str, str]) -> Answer:
    schema = question.response_schema or {}
    fields, required = _fields(schema), schema.get("required", ())
    answer: Answer = {}
    if choices(question) or not fields:
        while not (text := read_line("Answer: ")):
            pass
        answer = parse(question, numbered.get(text, text))
        if text.startswith("{"):
            return answer
        fields = {name: field for name, field in fields.items() if name in required and name not in answer}
    for name, field in fields.items():
        kind = " or ".join(map(as_text, field.get("enum", ()))) or " or ".join(_types(field))
        hints = [field.get("description"), kind, "" if name in required else "optional"]
        hint = ", ".join(filter(None, hints))
        text = read_line(f"{name} ({hint}): " if hint else f"{name}: ")
        if text.startswith("{") and not answer:
            typed = parse_object(text)
            if "object" not in _types(field) or name in typed:
                return typed
        if text:
            answer[name] = _value(text, field)
    return answer


def _fields(schema: Answer) -> dict[str, Answer]:
    return {name: _resolved(field, schema) for name, field in schema.get("properties", {}).items()}


def _resolved(field: Any, root: Answer) -> Answer:
    if not isinstance(field, dict):
        return {}
    named = root.get("$defs", {}).get(field.get("$ref", "").removeprefix("#/$defs/"))
    return named | field if isinstance(named, dict) else field


def _types(field: Answer) -> list[str]:
    kinds = field.get("type") or [
        kind for option in field.get("anyOf", ()) if isinstance(option, dict) for kind in _types(option)
    ]
    return [kinds] if isinstance(kinds, str) else [kind for kind in kinds if kind != "null"]


def _value(text: str, field: Answer) -> Any:
    kinds = _types(field)
    if "boolean" in kinds and text.lower() in ("y", "yes", "true", "n", "no", "false"):
        return text.lower() in ("y", "yes", "true")
    if "string" not in kinds:
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return text


def _blank(field: Answer, root: Answer, depth: int) -> Any:
    field = _resolved(field, root)
    for given in ("const", "default"):
        if given in field:
            return field[given]
    if field.get("enum"):
        return field["enum"][0]
    kind = next(iter(_types(field)), "object" if "properties" in field else "string")
    if kind == "object":
        inner = field.get("properties", {})
        names = field.get("required", ()) if depth else ()
        return {name: _blank(inner.get(name, {}), root, depth - 1) for name in names}
    if kind in _BLANKS:
        return _BLANKS[kind]
    return field.get("minimum", field.get("exclusiveMinimum", -1) + 1)
