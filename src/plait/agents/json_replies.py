"""Finds the JSON answer in a model's reply, which may have prose, code fences or reasoning around it."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from plait.schemas import Mismatch, Schema

_STRING = r'"(?:[^"\\]|\\.)*+"'
_REASONING = re.compile(r"\s*<(think|thinking|reasoning)>.*?(?:</\1>|\Z)", re.DOTALL)
# The start of something that is meant as JSON, valid or not. `{name}` and `[0, 10)` are prose.
_START = re.compile(
    r"""
      \{ \s*+ (?: ["'}] | \w++\s*+: | /[/*] | \Z )
    | \[ [\s\d,.eE+-]*+ (?: [\]\[{"'] | true | false | null | /[/*] | \Z )
    | (?: ^ | ```(?i:json)? ) [ \t]*+
      (?P<scalar> "(?:[^"\\\n]|\\.)*+" | -?\d[\d.eE+-]*+ | true | false | null ) [ \t\r]*+ (?= $ | ``` )
    """,
    re.VERBOSE | re.MULTILINE,
)
_BRACKET = re.compile(rf'{_STRING}|["{{}}\[\]]', re.DOTALL)
_FOOTNOTE_OR_EMPTY = re.compile(r"\[\s*\d*\s*\]|\{\s*\}")
# Enough of the text around a value to see a fence or a key.
_CONTEXT = 80


@dataclass(frozen=True)
class _Candidate:
    """Text that looks like JSON. With a `problem` it is not a whole and valid value."""

    value: Any = None
    fenced: bool = False
    problem: str = ""


def find_answer(text: str, schema: Schema, truncated: bool) -> Any:
    """Return the one value in `text` that fits the schema, as written. Raises `Mismatch` if there is any doubt."""
    whole = _decode(text.removeprefix("\ufeff"))
    # A number has no closing mark, so one that was cut off is still valid.
    if truncated and (whole.problem or type(whole.value) in (int, float)):
        raise Mismatch("it was cut off")
    if not whole.problem:
        schema.normalize(whole.value)
        return whole.value

    reasoning = _REASONING.match(text)
    candidates = _rivals(list(_scan(text[reasoning.end() if reasoning else 0 :])), schema)
    answers: list[Any] = []
    # What is wrong with the text after the last answer, which may be a correction of that answer.
    problem, kind = whole.problem, None
    for candidate in candidates:
        try:
            if candidate.problem:
                problem = candidate.problem
                continue
            answer = schema.normalize(candidate.value)
        except Mismatch as mismatch:
            if kind in (None, type(candidate.value)):
                problem = str(mismatch)
            continue
        if answers and answer != answers[0]:
            raise Mismatch("it holds several JSON values, and it is not clear which is the answer")
        answers, problem, kind = [answer, candidate.value], "", type(candidate.value)
    if problem:
        raise Mismatch(problem)
    return answers[1]


def _rivals(candidates: list[_Candidate], schema: Schema) -> list[_Candidate]:
    """Leave out an echo of the schema, and values of another type than those in a code fence."""
    candidates = [each for each in candidates if not (each.value and each.value == schema.json)]
    fenced = {type(each.value) for each in candidates if each.fenced}
    return [each for each in candidates if each.problem or not fenced or type(each.value) in fenced]


def _scan(text: str) -> Iterator[_Candidate]:
    """Yield the outermost values. What is inside a broken or unfinished one is never a candidate."""
    position = 0
    while match := _START.search(text, position):
        start, position = (
            match.span("scalar") if match["scalar"] else (match.start(), _end(text, match.start()))
        )
        if not position:
            yield _Candidate(problem="it is not valid JSON (a bracket or a quote is never closed)")
            return
        before, after = text[max(0, start - _CONTEXT) : start], text[position : position + _CONTEXT]
        fenced = bool(re.search(r"```\w*\s*\Z", before))
        stands_alone = re.search(r"(\A|[\n:])[ \t]*\Z", before) and re.match(r"[ \t\r.]*(\n|\Z)", after)
        if _FOOTNOTE_OR_EMPTY.fullmatch(text, start, position) and not (fenced or stands_alone):
            continue
        if re.search(r'"\s*:\s*\Z', before) or re.match(rf"\s*,\s*{_STRING}\s*:", after):
            yield _Candidate(problem="it is not valid JSON (its brackets don't match)")
        else:
            yield _decode(text[start:position], fenced)


def _end(text: str, start: int) -> int:
    """Return the position after the bracket that closes the one at `start`, or 0 if none does."""
    depth = 0
    for token in _BRACKET.finditer(text, start):
        if token[0] == '"':
            break
        depth += (token[0] in ("{", "[")) - (token[0] in ("}", "]"))
        if not depth:
            return token.end()
    return 0


def _decode(text: str, fenced: bool = False) -> _Candidate:
    try:
        # Not strict, since models write line breaks inside strings.
        return _Candidate(json.loads(text, strict=False), fenced)
    except (ValueError, RecursionError) as error:
        return _Candidate(problem=f"it is not valid JSON ({error})")
