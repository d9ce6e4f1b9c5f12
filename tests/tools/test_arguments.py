"""Arguments that are plainly meant are coerced, for every kind of tool. Doubtful ones are refused."""

import copy
import typing
from dataclasses import dataclass
from typing import Annotated, Generic, Literal, NotRequired, TypeVar

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, BeforeValidator

from plait.errors import ToolError
from plait.tools import BaseTool, FunctionTool
from plait.tools.base import checked_arguments


class Filter(BaseModel):
    field: str
    exact: bool = False
    within: "list[Filter]" = []


def search(
    words: str = "",
    limit: int = 10,
    page: int | None = 1,
    tags: list[str] = (),
    filter: Filter | None = None,
    ids: int | list[int] = 0,
    order: Literal["new", "old"] = "new",
    weights: dict[str, float] = {},  # noqa: B006
): ...


class Declared(BaseTool):
    name, description = "declared", ""

    def __init__(self, parameters):
        self.parameters = parameters

    async def run(self, args, ctx): ...


TOOLS = [FunctionTool(search), Declared(FunctionTool(search).parameters)]
each_kind = pytest.mark.parametrize("tool", TOOLS, ids=["function", "schema"])


@each_kind
def test_what_is_plainly_meant_is_coerced(tool):
    for sent, meant in [
        ({"limit": None, "page": None, "tags": None, "ids": None, "order": None}, {"page": None}),
        ({"limit": "null", "page": "None", "words": "null"}, {"page": None, "words": "null"}),
        ({"limit": "", "unknown": None}, {}),
        ({"tags": '["a", "b"]', "limit": "5", "ids": "7"}, {"tags": ["a", "b"], "limit": 5, "ids": 7}),
        (
            {"tags": "urgent", "words": 1042, "order": "Old"},
            {"tags": ["urgent"], "words": "1042", "order": "old"},
        ),
        ({"filter": '{"field": "a", "exact": "True"}'}, {"filter": {"field": "a", "exact": True}}),
        (
            {"filter": {"field": "a", "exact": None, "within": [{"field": "b", "within": None}]}},
            {"filter": {"field": "a", "within": [{"field": "b"}]}},
        ),
    ]:
        assert checked_arguments(tool, sent) == meant


@each_kind
def test_what_is_in_doubt_is_refused(tool):
    for sent in [
        {"tags": "a, b"},
        {"tags": '["a", "b'},
        {"tags": ["a", None]},
        {"words": 1.10},
        {"words": True},
        {"limit": "2.5"},
        {"limit": "ten"},
        {"order": "newest"},
        {"filter": {"field": None}},
        {"weights": {"a": None}},
        {"unknown": 1},
    ]:
        with pytest.raises(ToolError, match="are wrong"):
            checked_arguments(tool, sent)


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(0, 3)
    | st.sampled_from(["", "1", "null", "[1]", "OLD", "{}", "["]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["field", "exact"]), inner),
    max_leaves=4,
)


@given(st.dictionaries(st.sampled_from(list(TOOLS[0].parameters["properties"])), JSON, max_size=2))
def test_coercion_changes_no_valid_arguments_and_is_done_after_one_pass(sent):
    def is_valid(tool):
        try:
            tool.check(sent)
        except ToolError:
            return False
        return True

    before = copy.deepcopy(sent)
    for tool in TOOLS:
        try:
            coerced = checked_arguments(tool, sent)
        except ToolError:
            assert not is_valid(tool)
        else:
            assert checked_arguments(tool, coerced) == coerced
            assert (coerced == sent) == is_valid(tool)
    assert sent == before


def test_null_for_the_unused_branch_of_a_union_is_left_out():
    branches = [{"properties": {name: {"type": "string"}}, "required": [name]} for name in ("content", "url")]
    tool = Declared({"type": "object", "anyOf": branches})
    assert checked_arguments(tool, {"content": None, "url": "u"}) == {"url": "u"}


def test_null_means_the_default_of_a_parameter_without_an_annotation():
    tool = FunctionTool(lambda given, limit=10: None, name="find")
    assert checked_arguments(tool, {"given": None, "limit": None}) == {"given": None}


async def test_own_validator_sees_the_argument_as_it_was_sent():
    async def paint(colour: Annotated[int, BeforeValidator(lambda text: int(text, 16))]):
        return colour

    tool = FunctionTool(paint)
    assert await tool.run(checked_arguments(tool, {"colour": "10"}), None) == 16


T = TypeVar("T")


class Part(typing.TypedDict):
    """A piece of a machine."""

    name: str
    parts: "NotRequired[list[Part]]"


class Box(typing.TypedDict, Generic[T], total=False):
    item: T


@dataclass
class Order:
    box: Box[int] | None


async def test_typed_dicts_of_the_standard_library_work_at_any_depth():
    async def build(parts: list[Part], order: Order):
        return parts, order

    tool = FunctionTool(build)
    parts = [{"name": "a", "parts": [{"name": "b"}]}]
    assert await tool.run({"parts": parts, "order": {"box": {"item": "1"}}}, None) == (
        parts,
        Order({"item": 1}),
    )
    described = tool.parameters["$defs"]["Part"]
    assert (described["description"], described["required"]) == ("A piece of a machine.", ["name"])
    with pytest.raises(ToolError, match=r"parts\.0\.parts\.0\.name: Field required"):
        tool.check({"parts": [{"name": "a", "parts": [{}]}], "order": {"box": {}}})
