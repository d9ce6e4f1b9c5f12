import operator
from typing import Annotated, NewType, NotRequired, Optional, TypeVar

import pytest
from langgraph.channels import Topic
from pydantic import Field
from typing_extensions import ReadOnly, TypeAliasType

from plait.errors import GraphError
from plait.graph import State, StateGraph, append_list, merge_dict
from tests.support.graphs import IDS, App, chain

T = TypeVar("T")


def state_with(hint):
    class Logged(State):
        log: hint

    return Logged


async def write(state):
    return {"log": [state["user_input"]]}


@pytest.mark.parametrize("reducer", [append_list, operator.add, lambda old, new: [*(old or ()), *new]])
@pytest.mark.parametrize(
    "annotate",
    [
        lambda reducer: Annotated[list[str], reducer, "What happened"],
        lambda reducer: Annotated[list[str], "What happened", reducer, Field(max_length=9), len],
        lambda reducer: Optional[Annotated[list[str], reducer]],  # noqa: UP045
        lambda reducer: Annotated[list[str] | None, reducer, "What happened"],
        lambda reducer: Annotated[Annotated[list[str], reducer] | None, "What happened"],
        lambda reducer: NotRequired[ReadOnly[Annotated[list[str], reducer]]],
        lambda reducer: TypeAliasType("Log", Annotated[list[str], reducer]),
        lambda reducer: TypeAliasType("Log", Annotated[list[T], reducer], type_params=(T,))[str] | None,
        lambda reducer: NewType("Log", Annotated[list[str], reducer]),
    ],
)
async def test_reducer_is_found_wherever_the_annotation_has_it(annotate, reducer):
    app = App(chain(write, schema=state_with(annotate(reducer))))
    await app.run("a")
    assert (await app.run("b")).state["log"] == ["a", "b"]


async def test_optional_key_that_holds_none_starts_anew():
    app = App(chain(write, schema=state_with(Annotated[list, operator.add] | None)))
    await app.service.create_session(app_name="app", **IDS, state={"log": None})
    assert (await app.run("a")).state["log"] == ["a"]


async def test_annotation_of_the_items_is_no_reducer_of_the_key():
    app = App(chain(write, schema=state_with(list[Annotated[str, operator.add]])))
    await app.run("a")
    assert (await app.run("b")).state["log"] == ["b"]


@pytest.mark.parametrize(
    ("hint", "reason"),
    [
        (Annotated[list, append_list] | Annotated[dict, merge_dict], "different reducers"),
        (Annotated[list, Topic(str), "What happened"], "A reducer is a function"),
        (Annotated[list, Topic, "What happened"] | None, "A reducer is a function"),
    ],
)
def test_annotation_that_would_be_ignored_is_refused(hint, reason):
    with pytest.raises(GraphError, match=reason):
        StateGraph(state_with(hint))
