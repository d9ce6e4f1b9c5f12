import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field

from plait.coercion import coerce
from plait.models import ModelProfile, ToolDeclaration
from plait.models.fitting.schemas import fit_tools
from tests.support.model_calls import WEATHER, ask
from tests.support.strict_providers import PROVIDERS


class Stop(BaseModel):
    city: str
    nights: int = Field(2, ge=1)


class Tour(BaseModel):
    first: Stop = Field(description="Where it starts.")
    others: list[Stop] = []
    note: str | None = None


async def sent_tools(name, *schemas):
    model, server = PROVIDERS[name].connect()
    await ask(model, tools=[ToolDeclaration(f"t{n}", "", it) for n, it in enumerate(schemas)])
    assert not server.refusals
    return [tool.get("function", tool) for tool in server.requests[0]["tools"]]


async def test_optional_argument_is_nullable_and_null_comes_back_as_its_default():
    (tool,) = await sent_tools("gpt-5.4-mini", Tour.model_json_schema())
    strict = Draft202012Validator(tool["parameters"])
    written = {"first": {"city": "Oslo", "nights": None}, "others": None, "note": None}
    assert (tool["strict"], strict.is_valid(written)) == (True, True)
    assert not strict.is_valid(written | {"first": {"city": "Oslo", "nights": 0}})
    assert Tour(**coerce(written, Tour.model_json_schema())) == Tour(first=Stop(city="Oslo"))
    assert '"default": 2' in tool["parameters"]["$defs"]["Stop"]["properties"]["nights"]["description"]


@pytest.mark.parametrize(
    "value",
    [
        {"type": "object"},
        {"type": "object", "additionalProperties": {"type": "integer"}},
        {},
        {"type": "array", "items": {}},
        {"$ref": "#/$defs/missing"},
        {"type": ["string", "null"]},
    ],
    ids=["any object", "mapping", "anything", "list of anything", "dangling", "null has a meaning"],
)
async def test_schema_that_strict_mode_would_change_is_sent_as_written(value):
    schema = {"type": "object", "properties": {"value": value}}
    (tool,) = await sent_tools("gpt-5.4-mini", schema)
    assert (tool.get("strict"), tool["parameters"]) == (None, schema)


async def test_anthropic_gets_no_more_strict_tools_than_it_takes():
    tools = await sent_tools("claude-sonnet-5", *[WEATHER.parameters] * 22)
    assert [it.get("strict") for it in tools] == [True] * 20 + [None] * 2


@pytest.mark.parametrize("name", ["gpt-6-luna", "claude-sonnet-5"])
async def test_alternatives_at_the_top_become_properties_and_a_description(name):
    branches = [{"properties": {key: {"type": "string"}}, "required": [key]} for key in ("url", "text")]
    (tool,) = await sent_tools(name, {"type": "object", "oneOf": branches})
    schema = tool.get("parameters") or tool["input_schema"]
    assert (list(schema["properties"]), json.dumps(branches) in schema["description"]) == (
        ["url", "text"],
        True,
    )


keywords = st.sampled_from(["type", "properties", "required", "items", "anyOf", "$ref", "$defs", "enum", "a"])
junk = st.recursive(
    st.sampled_from([None, True, 1, "object", "array", "string", "a", "#", "#/$defs/a", {"type": "string"}]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keywords, inner, max_size=4),
    max_leaves=8,
)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.dictionaries(keywords, junk), st.sampled_from(["all_required", "nullable", "optional"]))
def test_schema_that_is_not_valid_is_still_offered_and_left_unchanged(fields, mode):
    schema = {**fields, "type": "object"}
    before = copy.deepcopy(schema)
    (tool,) = fit_tools([ToolDeclaration("t", "", schema)], ModelProfile(strict_schemas=mode), {}, [])
    assert (tool.parameters["type"], type(tool.parameters["properties"]), schema) == ("object", dict, before)
    assert "anyOf" not in tool.parameters
