"""Makes a server's list of tools usable: one odd tool must not cost the others."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection
from typing import Any

_MAX_NAME = 64


def repair_definition(definition: Any) -> dict[str, Any] | None:
    """Return the fields of a tool that Plait uses, as the SDK demands them, or None if it can't be called.

    The SDK refuses a whole page if one field of one tool is not as the protocol says.
    """
    if not isinstance(definition, dict) or not isinstance(definition.get("name"), str):
        return None
    if (input_schema := _object_schema(definition.get("inputSchema") or {})) is None:
        return None
    repaired: dict[str, Any] = {"inputSchema": input_schema}
    for key in ("name", "title", "description"):
        if isinstance(definition.get(key), str):
            repaired[key] = definition[key]
    output_schema = definition.get("outputSchema")
    if output_schema and _object_schema(output_schema) == output_schema:
        repaired["outputSchema"] = output_schema
    return repaired


def _object_schema(schema: Any) -> dict[str, Any] | None:
    if not isinstance(schema, dict):
        return None
    types = schema.get("type") or "object"
    if "object" not in (types if isinstance(types, list) else [types]):
        return None
    # Go writes an empty list as null, and PHP an empty object as a list.
    expected = {"properties": dict, "required": list, "$schema": str}
    kept: dict[str, Any] = {
        key: value for key, value in schema.items() if isinstance(value, expected.get(key, object))
    }
    properties_fit = all(isinstance(each, dict | bool) for each in kept.get("properties", {}).values())
    required_fits = all(isinstance(name, str) for name in kept.get("required", ()))
    return kept | {"type": "object"} if properties_fit and required_fits else None


def model_names(names: Collection[str], prefix: str) -> dict[str, str]:
    """Map the server's names to distinct ones that model providers accept.

    MCP allows dots, other scripts and longer names. Names that would become equal end in a hash of the
    original, which doesn't depend on the order of the list. One that needs no change is never changed.
    """
    plain = {name: re.sub(r"[^A-Za-z0-9_-]", "_", prefix + name)[:_MAX_NAME] for name in names}
    uses = Counter(plain.values())
    return {
        name: short if short and (uses[short] == 1 or short == prefix + name) else _with_hash(short, name)
        for name, short in plain.items()
    }


def _with_hash(short: str, name: str) -> str:
    suffix = "_" + hashlib.sha256(name.encode()).hexdigest()[:8]
    return short[: _MAX_NAME - len(suffix)] + suffix
