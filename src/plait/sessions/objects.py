"""Taking users' objects apart into fields, and building them again from stored ones."""

import dataclasses
from collections.abc import Collection
from typing import Any

from pydantic import AliasChoices, AliasPath, BaseModel
from pydantic.fields import FieldInfo

from plait.errors import ResumeError, StateError
from plait.sessions.allowlist import is_named_tuple

# Stored beside a pydantic model's fields: its private attributes, and the names of its unset and extra fields.
_PRIVATE = "__pydantic_private__"
_UNSET = "__pydantic_unset__"
_EXTRA = "__pydantic_extra__"


class ClassChanged(StateError, ResumeError):
    """A stored object doesn't fit its class, as the class is declared now."""

    def __init__(self, kind: type, problem: str) -> None:
        super().__init__(
            f"The session holds an object of class {kind.__name__} that {problem}. The session is kept. "
            "Put the class back as it was, or fork the session with a new value."
        )


def fields_of(value: Any) -> dict[str, Any] | None:
    """Return the fields of a pydantic model, a named tuple or a dataclass, and `None` for anything else."""
    if isinstance(value, BaseModel):
        unset = [name for name in type(value).model_fields if name not in value.model_fields_set]
        notes = {_PRIVATE: value.__pydantic_private__, _UNSET: unset, _EXTRA: list(value.model_extra or ())}
        return dict(value) | {name: item for name, item in notes.items() if item}
    if is_named_tuple(type(value)):
        return dict(value._asdict())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def plain_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Return stored fields without the notes that only building a model needs."""
    return {name: item for name, item in fields.items() if name not in (_UNSET, _EXTRA)}


def build(kind: Any, fields: dict[str, Any]) -> Any:
    """Return an object with these stored fields, or raise `ClassChanged`.

    Validators don't run: they ran when the object was first made, and might change it again.
    """
    if issubclass(kind, BaseModel):
        return _build_model(kind, dict(fields))
    if is_named_tuple(kind):
        absent = {name: name not in kind._field_defaults for name in kind._fields if name not in fields}
        _check(kind, absent, fields.keys() - kind._fields)
        return kind(**{name: fields[name] for name in kind._fields if name in fields})
    record, absent, declared = object.__new__(kind), {}, dataclasses.fields(kind)
    for field in declared:
        if field.name in fields:
            value = fields[field.name]
        else:
            value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            absent[field.name] = value is dataclasses.MISSING
        object.__setattr__(record, field.name, value)
    _check(kind, absent, fields.keys() - {field.name for field in declared})
    return record


def _build_model(kind: type[BaseModel], fields: dict[str, Any]) -> BaseModel:
    private, unset, extra = fields.pop(_PRIVATE, None), fields.pop(_UNSET, ()), fields.pop(_EXTRA, ())
    declared = kind.model_fields
    absent, unknown = {}, fields.keys() - declared.keys() - set(extra)
    for name in declared.keys() - fields.keys() - set(unset):
        # A renamed field keeps its value if its old name is an alias.
        if aliases := _aliases(declared[name]) & fields.keys():
            unknown -= aliases
        else:
            absent[name] = declared[name].is_required()
    _check(kind, absent, unknown)
    model = kind.model_construct(set(fields.keys() - unset), **fields)
    # `model_construct` prefers aliases, and one field's alias may be another's name.
    model.__dict__.update({name: fields[name] for name in declared if name in fields})
    if private:
        object.__setattr__(model, _PRIVATE, private)
    return model


def _aliases(field: FieldInfo) -> set[object]:
    alias = field.validation_alias
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
    return {field.alias, *(each.path[0] if isinstance(each, AliasPath) else each for each in choices)}


def _check(kind: type, absent: dict[str, bool], unknown: Collection[str]) -> None:
    """`absent` has the declared fields that were not stored, and whether each is required."""
    if absent and unknown:
        raise ClassChanged(kind, f"has {_names(unknown)} but lacks {_names(absent)}, as after a rename")
    if required := [name for name, is_required in absent.items() if is_required]:
        raise ClassChanged(kind, f"lacks {_names(required)}, for which there is no default")


def _names(names: Collection[str]) -> str:
    return ", ".join(map(repr, sorted(names)))
