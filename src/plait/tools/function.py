"""A Python function as a tool."""

import inspect
from collections.abc import Callable, Collection
from functools import partial
from typing import Annotated, Any, Unpack

from pydantic import ConfigDict, Field, PydanticUserError, create_model

from plait.context import InvocationContext
from plait.context.callables import annotations_of, is_async, names_class, resolve, underlying
from plait.context.invocation import scope_of
from plait.errors import InvalidArgument
from plait.runtime.interrupts import Terms
from plait.schemas import Mismatch, Schema, support_typed_dicts
from plait.tools.base import Approval, BaseTool, checked_name, set_approval_terms
from plait.tools.descriptions import annotation_texts, read_docstring
from plait.tools.threads import in_thread

_CONTEXT_NAMES = ("ctx", "tool_context")


class FunctionTool(BaseTool):
    """A function that a model may call. A sync one runs in a thread.

    The model is told of its parameters from their annotations and the docstring, and its arguments are
    validated and converted. A parameter named `ctx` or `tool_context`, or annotated `InvocationContext`,
    gets the run's context instead. `require_approval` and the options after it are those of `BaseTool`.
    """

    def __init__(
        self,
        func: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        require_approval: Approval = False,
        read_only: bool = False,
        **terms: Unpack[Terms],
    ) -> None:
        if not callable(func):
            raise InvalidArgument(
                f"A tool is a function, a BaseTool or a toolset, not {type(func).__name__}."
            )
        source = underlying(func)
        self.func = func
        self.name = name or (type(func).__name__ if source.__name__ == "__call__" else source.__name__)
        checked_name(self.name, "FunctionTool(function, name=...)")
        if inspect.isgeneratorfunction(source) or inspect.isasyncgenfunction(source):
            raise InvalidArgument(f"Tool {self.name!r} is a generator. Make it return its result.")
        self.require_approval, self.read_only = require_approval, read_only
        set_approval_terms(self, terms)
        self._context_names: list[str] = []
        self._names: dict[str, str] = {}
        self._positional: list[str] = []
        # Those with a default and no annotation. Nothing says that they take None, so null means the default.
        self._untyped: set[str] = set()
        unbound, args, keywords = _split_partials(func)
        signature = inspect.signature(partial(unbound, *args, **keywords))
        hints = annotations_of(unbound)
        self._schema = self._read_signature(signature, hints, keywords)
        bound = {*keywords, *(inspect.signature(unbound).parameters.keys() - signature.parameters.keys())}
        summary, documented = read_docstring(func, self._names.values(), {*bound, *self._context_names})
        self.description = description or summary
        self.parameters = _describe(self._schema.json, hints, documented)
        self.reads_session = bool(self._context_names)

    def _read_signature(
        self, signature: inspect.Signature, hints: dict[str, Any], bound: Collection[str]
    ) -> Schema:
        # What a partial has bound is the program's choice, not the model's.
        fields: dict[str, Any] = {}
        config = ConfigDict(extra="forbid")
        for name, parameter in signature.parameters.items():
            annotation = hints.get(name, Any)
            if parameter.kind is parameter.POSITIONAL_ONLY:
                self._positional.append(name)
            if parameter.kind is parameter.VAR_KEYWORD and not bound:
                config["extra"] = "allow"
            if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL) or name in bound:
                continue
            if names_class(annotation, InvocationContext) or (name in _CONTEXT_NAMES and annotation is Any):
                self._context_names.append(name)
                continue
            # A parameter may have a name that a pydantic field can't, such as `json` or `_id`.
            field = f"field_{len(fields)}"
            self._names[field] = name
            if name not in hints and parameter.default is not parameter.empty:
                self._untyped.add(name)
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[field] = (Annotated[annotation, Field(alias=name)], default)
            support_typed_dicts(annotation)
        try:
            return Schema(create_model(self.name, __config__=config, **fields))
        except (PydanticUserError, InvalidArgument) as error:
            reason = str(error.__cause__ or error).splitlines()[0]
            raise InvalidArgument(
                f"A model can't be told of the parameters of tool {self.name!r}. "
                f"Annotate them with plain types or pydantic models that its module defines. ({reason})"
            ) from None

    def _coerce_arguments(self, args: dict[str, Any]) -> dict[str, Any]:
        args = {name: item for name, item in args.items() if item is not None or name not in self._untyped}
        try:
            # A parameter's own validator may take more than its JSON Schema says.
            self._schema.validate(args)
        except Mismatch:
            return super()._coerce_arguments(args)
        return args

    async def run(self, args: dict[str, Any], ctx: InvocationContext) -> Any:
        valid = self._validate(args)
        keywords = {name: getattr(valid, field) for field, name in self._names.items()}
        keywords = (valid.model_extra or {}) | keywords | dict.fromkeys(self._context_names, ctx)
        positional = [keywords.pop(name) for name in self._positional]
        if is_async(self.func):
            return await self.func(*positional, **keywords)
        return await resolve(await in_thread(partial(self.func, *positional, **keywords), scope_of(ctx)))


def _split_partials(func: Callable[..., Any]) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """Return the function inside any partials, and all that they bind.

    `inspect.signature` alone would follow `__wrapped__` past a partial, and show what it has bound.
    """
    outer = inspect.unwrap(func, stop=lambda each: isinstance(each, partial))
    if not isinstance(outer, partial):
        return func, (), {}
    unbound, args, keywords = _split_partials(outer.func)
    return unbound, args + outer.args, keywords | outer.keywords


def _describe(schema: dict[str, Any], hints: dict[str, Any], documented: dict[str, str]) -> dict[str, Any]:
    """Give each parameter all its descriptions. Leave out pydantic's titles, which only repeat the names."""
    properties = {}
    for name, about in schema["properties"].items():
        properties[name] = {key: value for key, value in about.items() if key != "title"}
        texts = [about.get("description"), *annotation_texts(hints.get(name)), documented.get(name)]
        if description := "\n".join(dict.fromkeys(filter(None, texts))):
            properties[name]["description"] = description
    return {key: value for key, value in schema.items() if key != "title"} | {"properties": properties}
