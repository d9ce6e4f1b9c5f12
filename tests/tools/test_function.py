import functools
import threading
from datetime import date
from enum import Enum
from typing import Annotated

import pytest
from pydantic import BaseModel, Field
from typing_extensions import Doc

from plait.agents import LlmAgent
from plait.context import InvocationContext
from plait.errors import InvalidArgument
from plait.testing import ScriptedModel, tool_call
from plait.tools import FunctionTool
from tests.support.graphs import App, results


class Size(Enum):
    SMALL = "small"


class Address(BaseModel):
    city: str


async def called(tool, **args):
    tool = tool if isinstance(tool, FunctionTool) else FunctionTool(tool)
    model = ScriptedModel([tool_call(tool.name, **args), "ok"])
    await App(LlmAgent("a", model=model, tools=[tool])).send()
    return results(model.requests[1])[0]


def test_schema_comes_from_annotations_and_docstring():
    def search(title: str, run: InvocationContext, limit: Annotated[int, Field(ge=1)] = 5):
        """Search the catalogue.

        Args:
            title: Words of the title.
        """

    tool = FunctionTool(search)
    assert (tool.name, tool.description) == ("search", "Search the catalogue.")
    assert tool.parameters == {
        "type": "object",
        "additionalProperties": False,
        "properties": {
            "title": {"type": "string", "description": "Words of the title."},
            "limit": {"type": "integer", "minimum": 1, "default": 5},
        },
        "required": ["title"],
    }


async def test_arguments_arrive_as_their_annotated_types():
    got = []

    async def ship(to: Address, /, size: Size, day: date, count: int = Field(2, description="How many")):
        got.extend([to, size, day, count])

    await called(ship, to={"city": "Oslo"}, size="small", day="2026-01-02")
    assert got == [Address(city="Oslo"), Size.SMALL, date(2026, 1, 2), 2]


async def test_parameters_may_have_names_that_pydantic_reserves():
    def odd(json: int, _id: int, model_config: int, **rest):
        return [json, _id, model_config, rest]

    assert await called(odd, json=1, _id=2, model_config=3, more=4) == {"result": [1, 2, 3, {"more": 4}]}


async def test_sync_tool_runs_off_the_event_loop_and_gets_its_context():
    def where(ctx):
        return {"main": threading.current_thread() is threading.main_thread(), "user": ctx.user_id}

    assert await called(where) == {"main": False, "user": "u"}


async def test_model_cannot_override_what_a_partial_bound_or_the_context():
    def read(path: str, root: str, ctx, **rest):
        return f"{root}/{path}"

    tool = FunctionTool(functools.partial(read, root="/safe"))
    assert list(tool.parameters["properties"]) == ["path"]
    assert await called(tool, path="a") == {"result": "/safe/a"}
    assert "root: Extra inputs" in (await called(tool, path="a", root="/"))["error"]


def test_function_that_cannot_be_a_tool_is_refused():
    def needs_lock(lock: threading.Thread): ...

    def streams():
        yield 1

    for function, message in ((lambda: 1, "name="), (needs_lock, "'needs_lock'"), (streams, "generator")):
        with pytest.raises(InvalidArgument, match=message):
            FunctionTool(function)


DOCSTRINGS = {
    "google": """Book a flight.

        Args:
            seats (int): How many,
                with infants.
            tenant: Whose account.

        Never call this twice.

        Returns:
            seats: Those that were booked.
        """,
    "numpy": """Book a flight.

        Parameters
        ----------
        seats : int
            How many,
            with infants.
        tenant : str
            Whose account.

        Notes
        -----
        Never call this twice.
        seats: Those that were booked.
        """,
    "sphinx": """Book a flight.

        :param seats: How many,
            with infants.
        :type seats: int
        :param str tenant: Whose account.
        :raises Full: Never call this twice.
        :return: seats: Those that were booked.
        """,
}


@pytest.mark.parametrize("style", DOCSTRINGS)
def test_model_is_told_the_whole_docstring_once_and_nothing_of_what_is_bound(style):
    def book(tenant: str, seats: int): ...

    book.__doc__ = DOCSTRINGS[style]
    tool = FunctionTool(functools.partial(book, "acme"))
    assert tool.parameters["properties"] == {
        "seats": {"type": "integer", "description": "How many,\nwith infants."}
    }
    for words in ("Book a flight.", "Never call this twice.", "seats: Those that were booked."):
        assert words in tool.description
    for words in ("infants", "tenant", "Whose", "Args", "Parameters", ":type"):
        assert words not in tool.description


def test_every_description_of_a_parameter_is_kept():
    def book(
        airport: Annotated[str, "An IATA code."] | None,
        seats: Annotated[int, Doc("At most nine."), Field(description="With infants.")],
        **rest,
    ):
        """Book a flight.

        Args:
            seats: How many.
            **rest: Wishes, such as a meal.
        """

    tool = FunctionTool(book)
    assert [each["description"] for each in tool.parameters["properties"].values()] == [
        "An IATA code.",
        "With infants.\nAt most nine.\nHow many.",
    ]
    assert tool.description == "Book a flight.\n\nArgs:\n    **rest: Wishes, such as a meal."


def test_callable_object_is_described_by_its_class():
    class Lookup:
        """Look an order up."""

        keywords = ("number",)

        def __call__(self, number: int): ...

    tool = FunctionTool(Lookup())
    assert (tool.description, list(tool.parameters["properties"])) == ("Look an order up.", ["number"])


async def test_what_a_partial_bound_stays_hidden_under_any_wrapping():
    def orders(tenant: str, status: str):
        return f"{tenant} {status}"

    def logged(function):
        return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))

    by_position = functools.update_wrapper(functools.partial(orders, "acme"), orders)
    by_name = functools.update_wrapper(functools.partial(orders, tenant="acme"), orders)
    for function in (by_position, functools.partial(by_name), logged(by_name), logged(by_position)):
        tool = FunctionTool(function)
        assert list(tool.parameters["properties"]) == ["status"]
        assert await called(tool, status="open") == {"result": "acme open"}
        assert "tenant: Extra inputs" in (await called(tool, status="open", tenant="other"))["error"]
