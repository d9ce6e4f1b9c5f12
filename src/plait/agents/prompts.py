"""Instructions, and replies that must fit a schema."""

import json
import logging
import re
from collections.abc import Callable, Collection, Mapping
from difflib import get_close_matches
from typing import Any

from plait.agents.json_replies import find_answer
from plait.context.callables import resolve
from plait.jsonable import as_text
from plait.schemas import Mismatch, Schema

logger = logging.getLogger(__name__)

Instruction = str | Callable[[Any], Any]

_PLACEHOLDER = re.compile(r"\{([^\W\d]\w*)(\??)\}")


async def render(instruction: Instruction, state: Mapping[str, Any], declared: Collection[str]) -> str:
    """Fill `{key}` from the state, in one pass, so that braces in the values stay text.

    Braces around anything that is not a key stay as they are, but `{key?}` then becomes nothing.
    """
    if callable(instruction):
        return str(await resolve(instruction(state)))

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


def ask_for(schema: Schema) -> str:
    shown = json.dumps(schema.json, ensure_ascii=False)
    return f"Give your final answer as JSON alone, following this schema:\n{shown}"


def ask_to_repair(problem: Mismatch) -> str:
    return f"That answer doesn't follow the schema: {problem}\nReply with the corrected JSON alone."


def parse(text: str, schema: Schema, *, truncated: bool = False) -> Any:
    """Return the JSON in a reply as validated plain data. Raises `Mismatch`.

    `truncated` says that the token limit ended the reply.
    """
    return find_answer(text, schema, truncated)
