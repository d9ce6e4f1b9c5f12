"""The schemas of tools and output, in the strictest form that a model takes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from plait.models.base import LlmRequest, ToolDeclaration
from plait.models.messages import as_json
from plait.models.profiles import ModelProfile

Schema = dict[str, Any]

_COMBINATIONS = ("anyOf", "oneOf", "allOf")
_NOT_AT_TOP = (*_COMBINATIONS, "enum", "const", "not")
_STRICT_KEYWORDS = {
    *("type", "description", "title", "enum", "const", "pattern", "format", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minItems", "maxItems"),
}
_TYPES = {"object", "array", "string", "number", "integer", "boolean", "null", None}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
# Strict mode can't enforce these, so the model reads them in the description.
_DESCRIBED = {"default", "examples", "uniqueItems", "minProperties", "maxProperties", "deprecated"}
_IGNORED = {"$schema", "$comment", "discriminator", "readOnly", "writeOnly"}
_MAX_DEPTH = 10
# Anthropic's limits on all the strict schemas of one request.
_MAX_STRICT_TOOLS, _MAX_OPTIONAL, _MAX_UNIONS = 20, 24, 16


@dataclass(frozen=True, slots=True)
class FittedTool:
    """`key` names the tool in `Knowledge.fallbacks`, and `form` is 0 (strict), 1 (as written) or 2 (described)."""

    name: str
    description: str
    parameters: Schema
    key: int
    form: int

    @property
    def strict(self) -> bool:
        return self.form == 0


@dataclass(frozen=True, slots=True)
class OutputFormat:
    """As `FittedTool`, but `form` 2 is JSON mode, which has no `schema`."""

    schema: Schema | None
    key: int
    form: int

    @property
    def strict(self) -> bool:
        return self.form == 0


class _NotStrict(Exception):
    """A schema would mean something else in strict mode."""


def fit_tools(
    tools: Sequence[ToolDeclaration], profile: ModelProfile, fallbacks: Mapping[int, int], changes: list[str]
) -> list[FittedTool]:
    fitted: list[FittedTool] = []
    strict_so_far: list[Schema] = []
    for tool in tools:
        key = hash((tool.name, as_json(tool.parameters)))
        refused = fallbacks.get(key, 0)
        if refused > 1:
            changes.append(f"it refused the schema of the tool {tool.name}, so it is told of it in words")
            description = (
                f"{tool.description}\n\nIts arguments fit this JSON Schema: {as_json(tool.parameters)}"
            )
            anything = {"type": "object", "properties": {}, "additionalProperties": True}
            fitted.append(FittedTool(tool.name, description.strip(), anything, key, 2))
            continue
        if refused:
            changes.append(f"it refused the tool {tool.name} in strict mode, so its schema is not enforced")
        strict = None if refused else strict_schema(tool.parameters, profile)
        if strict and profile.strict_schemas == "optional" and not _within_limits([*strict_so_far, strict]):
            strict = None
        strict_so_far += [strict] if strict else []
        parameters = strict or _plain_object(tool.parameters)
        fitted.append(FittedTool(tool.name, tool.description, parameters, key, 0 if strict else 1))
    return fitted


def fit_output(
    request: LlmRequest, profile: ModelProfile, fallbacks: Mapping[int, int], changes: list[str]
) -> OutputFormat | None:
    schema = request.output_schema
    if schema is None and (request.tools or request.config.response_mime_type != "application/json"):
        return None
    key = hash(as_json(schema))
    refused = fallbacks.get(key, 0)
    if refused:
        changes.append("it refused the format of the output, so it is not held to it")
    if schema is not None and not refused and (strict := strict_schema(schema, profile)):
        return OutputFormat(strict, key, 0)
    if schema is not None and refused < 2:
        return OutputFormat(schema, key, 1)
    is_object = schema is None or schema.get("type") == "object"
    return OutputFormat(None, key, 2) if is_object and refused < 3 else None


def _plain_object(schema: Schema) -> Schema:
    """`schema` as an object with properties: providers refuse a tool with alternatives at the top."""
    schema = _resolved(schema, schema)
    plain = {keyword: value for keyword, value in schema.items() if keyword not in _NOT_AT_TOP}
    plain |= {"type": "object", "properties": _properties(schema)}
    rules = {keyword: schema[keyword] for keyword in _NOT_AT_TOP if keyword in schema}
    if not rules:
        return plain
    variants: dict[str, list[Any]] = {}
    for keyword in _COMBINATIONS:
        for branch in rules[keyword] if isinstance(rules.get(keyword), list) else ():
            if isinstance(branch, dict):
                for name, value in _properties(_resolved(branch, schema)).items():
                    if value not in variants.setdefault(name, []):
                        variants[name].append(value)
    merged = {name: values[0] if len(values) == 1 else {"anyOf": values} for name, values in variants.items()}
    described = f"{schema.get('description', '')}\n\nThe arguments also fit: {as_json(rules)}".strip()
    return plain | {"properties": merged | plain["properties"], "description": described}


def _properties(node: Schema) -> Schema:
    return node["properties"] if isinstance(node.get("properties"), dict) else {}


def _resolved(node: Schema, root: Schema) -> Schema:
    """`node` with the definition that it refers to in place of its `$ref`."""
    match = re.fullmatch(r"#/(\$defs|definitions)/([^/]+)", str(node.get("$ref")))
    target = match and isinstance(root.get(match[1]), dict) and root[match[1]].get(match[2])
    return target | {k: v for k, v in node.items() if k != "$ref"} if isinstance(target, dict) else node


def strict_schema(schema: Schema, profile: ModelProfile) -> Schema | None:
    """`schema` for strict mode, or `None` if strict mode would forbid a value that it is meant to allow."""
    mode = profile.strict_schemas
    root = _resolved(schema, schema)
    is_object = root.get("type") == "object" and not root.keys() & _NOT_AT_TOP
    if mode == "off" or not (is_object or mode == "optional"):
        return None
    try:
        return _strict(root, schema, mode, 0)
    except (_NotStrict, AttributeError, TypeError):
        # The last two come from an MCP server's schema that is no valid JSON Schema.
        return None


def _strict(node: Any, root: Schema, mode: str, depth: int) -> Schema:
    if not isinstance(node, dict) or depth > _MAX_DEPTH:
        raise _NotStrict
    kind = node.get("type")
    kinds = kind if isinstance(kind, list) else [kind]
    if not node.keys() & {"type", "$ref", "anyOf", "oneOf", "enum", "const"}:
        raise _NotStrict
    if ("array" in kinds and "items" not in node) or not {*kinds} <= _TYPES:
        raise _NotStrict
    strict = _closed(node, root, mode, depth) if "object" in kinds else {}
    notes: Schema = {}
    for keyword, value in node.items():
        if _is_only_described(keyword, value):
            notes[keyword] = value
        elif keyword in _STRICT_KEYWORDS:
            strict[keyword] = value
        elif keyword == "items":
            strict[keyword] = _strict(value, root, mode, depth + 1)
        elif keyword in ("anyOf", "oneOf") and kind is None and "anyOf" not in strict:
            strict["anyOf"] = [_strict(branch, root, mode, depth + 1) for branch in value]
        elif keyword == "$defs" and not depth:
            strict[keyword] = {name: _strict(it, root, mode, 1) for name, it in value.items()}
        elif keyword == "$ref" and value in ("#", *(f"#/$defs/{name}" for name in root.get("$defs", ()))):
            strict[keyword] = value
        elif keyword not in strict and keyword not in _IGNORED:
            raise _NotStrict
    if notes.get("default", "") is None:
        del notes["default"]
    if notes:
        strict["description"] = f"{strict.get('description', '')} {as_json(notes)}".strip()
    if strict.get("enum") == [] or not all(map(_is_scalar, [*strict.get("enum", ()), strict.get("const")])):
        raise _NotStrict
    if "$ref" in strict and len(strict) > 1:
        # A `$ref` may have nothing beside it.
        strict["anyOf"] = [{"$ref": strict.pop("$ref")}]
    return strict


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, dict | list)


def _is_only_described(keyword: str, value: Any) -> bool:
    if keyword == "pattern":
        return re.search(r"\(\?<?[=!]", str(value)) is not None
    return str(value) not in _FORMATS if keyword == "format" else keyword in _DESCRIBED


def _closed(node: Schema, root: Schema, mode: str, depth: int) -> Schema:
    """The keywords that close an object. Unless `mode` is "optional", every property becomes required."""
    properties, others = node.get("properties"), node.get("additionalProperties")
    # An object that lists no properties takes any, unless it is a tool that has no arguments.
    is_free = not properties and others is None and (depth > 0 or properties is None)
    required = node.get("required") or []
    if is_free or others not in (None, False) or not isinstance(required, list):
        raise _NotStrict
    closed = {name: _strict(value, root, mode, depth + 1) for name, value in (properties or {}).items()}
    if not closed.keys() >= set(required):
        raise _NotStrict
    if mode != "optional":
        for name in closed.keys() - set(required):
            value = node["properties"][name]
            takes_null = _takes_null(_resolved(value, root))
            # `null` will stand for "left out", so it must not have a meaning of its own.
            if mode != "nullable" or (takes_null and value.get("default", "") is not None):
                raise _NotStrict
            closed[name] = closed[name] if takes_null else _or_null(closed[name])
        required = list(closed)
    return {"properties": closed, "required": required, "additionalProperties": False}


def _takes_null(node: Schema) -> bool:
    branches = [*node.get("anyOf", ()), *node.get("oneOf", ())]
    return (
        "null" in (node.get("type") or ()) or None in node.get("enum", ()) or any(map(_takes_null, branches))
    )


def _or_null(node: Schema) -> Schema:
    about: Schema = {keyword: node.pop(keyword) for keyword in ("title", "description") if keyword in node}
    branches = node["anyOf"] if node.keys() == {"anyOf"} else [node]
    return {**about, "anyOf": [*branches, {"type": "null"}]}


def _nodes(node: Schema) -> Iterator[Schema]:
    """A strict schema, and each schema inside it."""
    yield node
    children = [*node.get("properties", {}).values(), *node.get("$defs", {}).values(), *node.get("anyOf", ())]
    for child in [*children, node["items"]] if "items" in node else children:
        yield from _nodes(child)


def _within_limits(schemas: list[Schema]) -> bool:
    nodes = [node for schema in schemas for node in _nodes(schema)]
    optional = sum(len(node.get("properties", ())) - len(node.get("required", ())) for node in nodes)
    unions = sum("anyOf" in node or isinstance(node.get("type"), list) for node in nodes)
    return len(schemas) <= _MAX_STRICT_TOOLS and optional <= _MAX_OPTIONAL and unions <= _MAX_UNIONS
