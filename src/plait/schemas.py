"""One way to check a value against a schema, whether that is a Python type or a JSON Schema."""

import dataclasses
import json
import sys
import types
import typing
from functools import cached_property
from typing import Any, Generic, NotRequired, Required, Self, get_args, get_origin, get_type_hints

import typing_extensions
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from plait.coercion import coerce, validator_for
from plait.errors import InvalidArgument
from plait.types import explain

__all__: list[str] = []


class Mismatch(ValueError):
    """A value doesn't fit its schema. The message says where and why."""


class Schema:
    """A pydantic model or other annotation, or a JSON Schema as a dict."""

    def __init__(self, source: Any) -> None:
        self._adapter: TypeAdapter[Any] | None = None
        self.json: dict[str, Any]
        if isinstance(source, dict):
            self.json = source
            return
        support_typed_dicts(source)
        try:
            self._adapter = TypeAdapter(source)
            self.json = self._adapter.json_schema()
        except (PydanticUserError, NameError, SyntaxError) as error:
            raise InvalidArgument(
                f"{source!r} is not a schema. Give a pydantic model, a type, or a JSON Schema as a dict."
            ) from error

    def checked(self) -> Self:
        """This schema, now known to be a valid one."""
        if self._adapter is None:
            _ = self._validator
        return self

    @cached_property
    def _validator(self) -> Any:
        from jsonschema import SchemaError

        validator = validator_for(self.json)
        try:
            validator.check_schema(self.json)
        except SchemaError as error:
            raise InvalidArgument(f"This is not a valid JSON Schema: {error.message}") from None
        return validator

    def validate(self, value: Any) -> Any:
        """The JSON `value` as the schema's type, or as it is for a JSON Schema. Raises `Mismatch`."""
        if self._adapter is not None:
            try:
                return self._adapter.validate_json(json.dumps(value))
            except ValidationError as error:
                raise Mismatch(explain(error)) from None
        problems = [
            f"{'.'.join(map(str, error.path))}: {error.message}" if error.path else error.message
            for error in self._validator.iter_errors(value)
        ]
        if problems:
            raise Mismatch("; ".join(problem[:300] for problem in problems[:10]))
        return value

    def instance(self, value: Any) -> Any:
        """Validate a model's output, and return it as the schema's type."""
        try:
            return self.validate(value)
        except Mismatch:
            # In a provider's strict mode every property is required, and null stands for one left out.
            return self.validate(coerce(value, self.json, nulls_only=True))

    def normalize(self, value: Any) -> Any:
        """Validate a model's output, and return it as plain JSON data with a Python type's defaults."""
        valid = self.instance(value)
        return self._adapter.dump_python(valid, mode="json", by_alias=True) if self._adapter else valid


def support_typed_dicts(annotation: Any) -> None:
    """Let pydantic read each `typing.TypedDict` within an annotation, which it refuses before Python 3.12.

    Such a class gets pydantic's hook for custom types. Rewriting the annotation instead would not reach
    the fields of a dataclass.
    """
    if sys.version_info >= (3, 12):
        return
    pending, seen = [annotation], set()
    while pending:
        item = pending.pop()
        pending += get_args(item)
        kind = get_origin(item) or item
        if not isinstance(kind, type) or kind in seen:
            continue
        seen.add(kind)
        if typing_extensions.is_typeddict(kind) or dataclasses.is_dataclass(kind) or issubclass(kind, tuple):
            try:
                hints = get_type_hints(kind, localns={kind.__name__: kind}, include_extras=True)
            except (NameError, TypeError):
                continue  # Pydantic resolves more names, and reports those that it can't.
            pending += hints.values()
            if typing.is_typeddict(kind) and not hasattr(kind, "__get_pydantic_core_schema__"):
                _add_pydantic_hook(kind, hints)


def _add_pydantic_hook(kind: Any, hints: dict[str, Any]) -> None:
    fields = {}
    for name, hint in hints.items():
        # `__required_keys__` misses a marker that was written in a string.
        marked = get_origin(hint) in (Required, NotRequired)
        marker: Any = Required if name in kind.__required_keys__ else NotRequired
        fields[name] = hint if marked else marker[hint]
    body = {
        key: vars(kind)[key] for key in ("__doc__", "__module__", "__pydantic_config__") if key in vars(kind)
    }
    generic: Any = Generic
    parameters = getattr(kind, "__parameters__", ())
    bases = (typing_extensions.TypedDict, *([generic[parameters]] if parameters else ()))
    twin: Any = types.new_class(kind.__name__, bases, {}, lambda ns: ns.update(body, __annotations__=fields))

    def core_schema(source: Any, handler: Any) -> Any:
        return handler.generate_schema(twin[get_args(source)] if get_args(source) else twin)

    kind.__get_pydantic_core_schema__ = staticmethod(core_schema)
