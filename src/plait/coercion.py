"""Converts values that a model plainly meant to the types that a JSON Schema asks for."""

import json
import math
import re
from contextlib import suppress
from functools import cached_property
from typing import Any

__all__: list[str] = []

_NOTHING = ("", "null", "None")
# Text with one of these may be several items, or JSON that was cut off.
_NOT_ONE_ITEM = re.compile(r"[,;\n\[\]{}]")


def coerce(value: Any, schema: dict[str, Any], *, nulls_only: bool = False) -> Any:
    """Return `value` with the mistakes corrected that leave no doubt. The rest is left for validation.

    Null for an optional property that doesn't allow null means that the property was left out. Unless
    `nulls_only`, these are converted too: JSON in a string, a whole number for a string, one item for an
    array, and an enum's member in another case.
    """
    try:
        return _Coercer(schema, nulls_only).coerce(value, schema)
    except RecursionError:
        return value


class _Coercer:
    def __init__(self, root: dict[str, Any], nulls_only: bool) -> None:
        self._root = root
        self._nulls_only = nulls_only
        # Each branch of a recursive union visits the same children. An entry holds its value, to keep the id.
        self._done: dict[tuple[int, int], tuple[Any, Any]] = {}

    def coerce(self, value: Any, schema: Any) -> Any:
        if not isinstance(schema, dict):
            return value
        key = id(value), id(schema)
        if key not in self._done:
            self._done[key] = value, self._coerce(value, schema)
        return self._done[key][1]

    def _coerce(self, value: Any, schema: dict[str, Any]) -> Any:
        for included in (self._resolve(schema), *_keyword(schema, "allOf", list)):
            value = self.coerce(value, included)
        if not self._nulls_only:
            value = self._convert(value, schema)
        if isinstance(value, dict):
            value = self._coerce_object(value, schema)
        elif isinstance(value, list):
            value = self._coerce_array(value, schema)
        for union in ("anyOf", "oneOf"):
            if branches := _keyword(schema, union, list):
                value = self._coerce_union(value, branches)
        return value

    def _convert(self, value: Any, schema: dict[str, Any]) -> Any:
        members = _keyword(schema, "enum", list) or ([schema["const"]] if "const" in schema else [])
        if isinstance(value, str) and value not in members:
            alike = [each for each in members if isinstance(each, str) and each.lower() == value.lower()]
            if len(alike) == 1:
                return alike[0]
        declared = schema.get("type") or [_type_of(member) for member in members]
        types = declared if isinstance(declared, list) else [declared]
        if not types or _has_type(value, types):
            return value
        if isinstance(value, str):
            with suppress(ValueError):
                if _has_type(parsed := _parse(value), types):
                    return parsed
        if type(value) is int and "string" in types:
            return str(value)
        return [value] if "array" in types and _is_one_item(value) else value

    def _coerce_object(self, value: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
        properties, required = _keyword(schema, "properties", dict), _keyword(schema, "required", list)
        others = True if "patternProperties" in schema else schema.get("additionalProperties", True)
        coerced = {}
        for name, given in value.items():
            expected = properties.get(name, others)
            item = self.coerce(given, expected)
            is_nothing = item is None or (not self._nulls_only and item in _NOTHING)
            # A null in a mapping is a wrong value for that key, and not a property that was left out.
            is_optional = name not in required and (name in properties or others is False)
            if not (is_nothing and is_optional and not self._fits(item, expected)):
                coerced[name] = item
        return coerced

    def _coerce_array(self, value: list[Any], schema: dict[str, Any]) -> list[Any]:
        first = _keyword(schema, "prefixItems", list) or _keyword(schema, "items", list)
        return [
            self.coerce(item, first[index] if index < len(first) else schema.get("items"))
            for index, item in enumerate(value)
        ]

    def _coerce_union(self, value: Any, branches: list[Any]) -> Any:
        if isinstance(value, dict):
            value = self._without_unused_properties(value, branches)
        if any(self._fits(value, branch) for branch in branches):
            return value
        fitting = [item for branch in branches if self._fits(item := self.coerce(value, branch), branch)]
        # For `int | list[int]`, "5" is the number.
        return min(fitting, key=lambda item: isinstance(item, list), default=value)

    def _without_unused_properties(self, value: dict[str, Any], branches: list[Any]) -> dict[str, Any]:
        """A model that was offered all branches as one object sends null for those that it doesn't use."""
        resolved = [self._resolve(branch) or branch for branch in branches if isinstance(branch, dict)]
        declared = [_keyword(branch, "properties", dict) for branch in resolved]
        if not all(branch.get("properties") or branch.get("type") == "null" for branch in resolved):
            return value

        def is_unused(name: str) -> bool:
            schemas = [properties[name] for properties in declared if name in properties]
            return bool(schemas) and not any(self._fits(None, schema) for schema in schemas)

        return {name: item for name, item in value.items() if item is not None or not is_unused(name)}

    def _resolve(self, schema: dict[str, Any]) -> dict[str, Any] | None:
        """Return what the schema's `$ref` points to, if that is within the root schema."""
        if not _keyword(schema, "$ref", str).startswith("#"):
            return None
        from referencing import Registry
        from referencing.exceptions import Unresolvable
        from referencing.jsonschema import DRAFT202012

        with suppress(Unresolvable):
            resolver = Registry[Any]().resolver_with_root(DRAFT202012.create_resource(self._root))
            target = resolver.lookup(schema["$ref"]).contents
            return target if isinstance(target, dict) else None
        return None

    def _fits(self, value: Any, schema: Any) -> bool:
        try:
            return bool(self._validator.evolve(schema=schema).is_valid(value))
        except Exception:
            # A server's schema may be invalid in any way. Then nothing shows that the value is wrong.
            return True

    @cached_property
    def _validator(self) -> Any:
        return validator_for(self._root)


def validator_for(schema: dict[str, Any]) -> Any:
    """Return a validator for the schema's dialect. It never fetches a remote `$ref`."""
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    return validators.validator_for(schema, default=Draft202012Validator)(schema, registry=Registry())


def _keyword(schema: dict[str, Any], name: str, kind: type) -> Any:
    """Return a keyword's value, or an empty one if it is absent or of the wrong type."""
    value = schema.get(name)
    return value if isinstance(value, kind) else kind()


def _type_of(value: Any) -> str:
    names = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
    return "null" if value is None else names.get(type(value), "")


def _has_type(value: Any, types: list[Any]) -> bool:
    kind = _type_of(value)
    is_whole = kind == "integer" or (kind == "number" and value.is_integer())
    return kind in types or (is_whole and ("integer" in types or "number" in types))


def _is_one_item(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() not in _NOTHING and not _NOT_ONE_ITEM.search(value)
    return isinstance(value, int | float)


def _parse(text: str) -> Any:
    def finite(number: str) -> float:
        if not math.isfinite(value := float(number)):
            raise ValueError(f"{number} is not a JSON number")
        return value

    python_words = {"True": "true", "False": "false", "None": "null"}
    return json.loads(python_words.get(text.strip(), text), parse_float=finite, parse_constant=finite)
