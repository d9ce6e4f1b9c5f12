"""A value that a user's code returns as it got it is no update: a reducer would add it a second time."""

from collections.abc import Mapping
from typing import Any

from plait.graph.schema import StateSchema
from plait.runtime.state import additions, as_write
from plait.sessions.keys import STATE_KEY_LAST_RESPONSE, STATE_KEY_MESSAGES
from plait.sessions.snapshot import Snapshot


def only_changes(update: Mapping[str, Any], given: Snapshot, schema: StateSchema) -> Mapping[str, Any]:
    """`update`, with only what it changes of the values that were `given`."""
    if not (given.copies or update is given):
        return update
    whole = update is given or (STATE_KEY_MESSAGES in given.copies and given.keys() <= update.keys())
    changed = {}
    for key, value in update.items():
        before: Any = given.original.get(key)
        reducer = schema.reducers.get(key)
        if key in given.copies and value is given.copies[key]:
            if value == before and (whole or reducer):
                continue
            if key in schema.growing:
                value = as_write(schema, key, before, value)
        elif update is given and key not in given.assigned:
            continue
        elif whole and key in schema.growing:
            # A number that equals the total so far may well be meant as an addition, so only a list is cut.
            value = additions(before, value)
        elif (
            whole
            and not reducer
            and key in given.original
            and value is before
            and key != STATE_KEY_LAST_RESPONSE
        ):
            continue
        changed[key] = value
    return changed
