"""One way to check a value against a schema, whether that is a Python type or a JSON Schema."""

import json
from functools import cached_property
from typing import Any, Self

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

    def normalize(self, value: Any) -> Any:
        """Validate a model's output, and return it as plain JSON data with a Python type's defaults."""
        try:
            valid = self.validate(value)
        except Mismatch:
            # In a provider's strict mode every property is required, and null stands for one left out.
            valid = self.validate(coerce(value, self.json, nulls_only=True))
        return self._adapter.dump_python(valid, mode="json", by_alias=True) if self._adapter else valid
