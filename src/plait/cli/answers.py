"""Showing an interrupt at the terminal, and asking for its answer."""

import json

from plait.cli.output import note, read_line
from plait.errors import InvalidArgument
from plait.events import Interrupt
from plait.jsonable import as_text
from plait.runners import Caller
from plait.runtime.text_answers import (
    CHOICE,
    Answer,
    choices,
    example,
    fields_of,
    label,
    parse,
    parse_object,
    title_key,
    types_of,
    value_of,
)
from plait.schemas import Mismatch, Schema


def person(user_id: str | None, roles: list[str] | None, flag: str) -> Caller | None:
    """The person whom the option `flag` and `--role` name."""
    if user_id is None and roles:
        raise InvalidArgument(f"--role needs {flag}, with the id of the person who has that role.")
    return None if user_id is None else Caller(user_id, roles or ())


def heading(question: Interrupt) -> tuple[str, list[str]]:
    """A question's text, and a line for each other part of its payload."""
    rest = {
        key: value for key, value in question.payload.items() if key != "options" or not choices(question)
    }
    key = title_key(question)
    title = rest.pop(key) if key else f"{question.node_id} waits for an answer."
    # Indented throughout, so that a model's text can't pass for a line of Plait's.
    lines = [f"  {name}: {as_text(value)}" for name, value in rest.items()]
    if question.approvers:
        lines.append(f"  Only {', '.join(question.approvers)} may answer.")
    return title.replace("\n", "\n    "), [line.replace("\n", "\n    ") for line in lines]


def suggestions(question: Interrupt) -> list[str]:
    """Texts that `parse` takes: one for each choice, or else an example."""
    blanks = example(question)
    if not choices(question):
        return [json.dumps(blanks) if question.response_schema else "YOUR ANSWER"]
    plain = not blanks.keys() - {CHOICE}
    return [
        option if plain and label(option) == option else json.dumps(blanks | {CHOICE: option})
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
    fields, required = fields_of(schema), schema.get("required", ())
    answer: Answer = {}
    if choices(question) or not fields:
        while not (text := read_line("Answer: ")):
            pass
        answer = parse(question, numbered.get(text, text))
        if text.startswith("{"):
            return answer
        fields = {name: field for name, field in fields.items() if name in required and name not in answer}
    for name, field in fields.items():
        kind = " or ".join(map(as_text, field.get("enum", ()))) or " or ".join(types_of(field))
        hints = [field.get("description"), kind, "" if name in required else "optional"]
        hint = ", ".join(filter(None, hints))
        text = read_line(f"{name} ({hint}): " if hint else f"{name}: ")
        if text.startswith("{") and not answer:
            typed = parse_object(text)
            if "object" not in types_of(field) or name in typed:
                return typed
        if text:
            answer[name] = value_of(text, field)
    return answer
