"""Instructions, and replies that must fit a schema."""

import inspect
import json
import logging
import re
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any

from plait.agents.json_replies import find_answer
from plait.context.callables import resolve
from plait.context.invocation import context_for
from plait.jsonable import as_text
from plait.runtime.context import Scope
from plait.schemas import Mismatch, Schema

logger = logging.getLogger(__name__)

Instruction = str | Callable[..., Any]

_PLACEHOLDER = re.compile(r"\{([^\W\d]\w*)(\??)\}")


async def render(instruction: Instruction, scope: Scope) -> str:
    """Fill `{key}` from the state, in one pass, so that braces in the values stay text.

    Braces around anything that is not a key stay as they are, but `{key?}` then becomes nothing.
    """
    state, declared = scope.state.snapshot(), scope.state.schema.hints
    if callable(instruction):
        return str(await resolve(await _bound(instruction, state, scope)))

    def fill(match: re.Match[str]) -> str:
        key, optional = match.groups()
        if key not in state and not optional and (near := get_close_matches(key, declared, 1, 0.8)):
            advice = (
                f"Write {{{key}?}} if it may be unset." if key in declared else f"Did you mean {near[0]!r}?"
            )
            logger.warning(
                "The state has no %r, so the model was sent %s as it is. %s", key, match[0], advice
            )
        if key not in state or (optional and state[key] is None):
            return "" if optional else match[0]
        return as_text(state[key])

    return _PLACEHOLDER.sub(fill, instruction)


async def _bound(instruction: Callable[..., Any], state: Any, scope: Scope) -> Any:
    """Call an instruction function with the state, with the context as `ctx`, or with both."""
    try:
        parameters = inspect.signature(instruction).parameters
    except ValueError:
        # A builtin such as `str` has no signature.
        return instruction(state)
    if "ctx" not in parameters:
        return instruction(state)
    given = {"ctx": await context_for(scope)}
    if other := next((name for name in parameters if name != "ctx"), None):
        given[other] = state
    by_position = [given.pop(name) for name, it in parameters.items() if it.kind is it.POSITIONAL_ONLY]
    return instruction(*by_position, **given)


def ask_for(schema: Schema) -> str:
    shown = json.dumps(schema.json, ensure_ascii=False)
    return f"Give your final answer as JSON alone, following this schema:\n{shown}"


def ask_to_repair(problem: Mismatch) -> str:
    return f"That answer doesn't follow the schema: {problem}\nReply with the corrected JSON alone."


def parse(text: str, schema: Schema, *, truncated: bool = False) -> Any:
    """Return the JSON in a reply as validated plain data. Raises `Mismatch`.

    `truncated` says that the token limit ended the reply.
    """
    return schema.normalize(find_answer(text, schema, truncated))
