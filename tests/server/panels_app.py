"""The graphs that the tests of the inspector's inbox and forms serve."""

from datetime import date, datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field

from plait.agents import LlmAgent
from plait.graph import interrupt
from plait.testing import ScriptedModel, tool_call
from plait.tools import FunctionTool
from tests.support.graphs import chain

VERDICTS = ["approved", "rejected"]


def _weekday(day):
    if day.weekday() > 4:
        raise ValueError("We are closed at weekends")
    return day


Weekday = Annotated[date, AfterValidator(_weekday)]


class Address(BaseModel):
    city: str
    floor: int = 0


class Order(BaseModel):
    day: Weekday
    at: datetime | None = None
    to: Address
    extras: list[Literal["gift", "eu-west-1", "iPhone"]] = []
    stops: list[Address] = []
    coupon: str | None = Field("WELCOME", description="Printed on the receipt")


class Grant(BaseModel):
    status: Literal["approved", "rejected"]
    euros: int = Field(ge=1)
    until: date
    to: Address
    reason: str = Field(min_length=3)


def desk(heard):
    """A message's first word picks the question. Each answer goes to `heard`, with the rest of the message."""

    async def ask(state):
        word, _, rest = state["user_input"].partition(" ")
        payload = {"title": f"Pay {rest}?", "euros": 40, "options": VERDICTS}
        if word == "pay":
            answer = interrupt(payload, approvers=["role:finance"])
        elif word == "hurry":
            answer = interrupt(payload, deadline=3600, default={"status": "rejected"})
        elif word == "grant":
            answer = interrupt(payload, response_schema=Grant)
        elif word == "order":
            answer = interrupt("What shall we send?", response_schema=Order)
        else:
            answer = interrupt({"title": "Which one?", "options": ["iPhone", "eu-west-1"]})
        heard.append((rest, answer))

    return chain(ask)


def hotel(booked):
    async def book(day: Weekday, room: str, nights: int | None = 2):
        booked.append((day, room, nights))

    call = tool_call("book", day="2030-01-07", room="12", nights=5)
    tool = FunctionTool(book, approvers=["role:finance"])
    return LlmAgent("clerk", model=ScriptedModel([call, "Booked."]), tools=[tool])
