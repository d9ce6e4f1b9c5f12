"""One refund, from the request to the bank's confirmation. No model takes part: code and people decide about money.

The nodes run as check, approve, pay, close. If the bank fails or stays silent, follow_up comes before close.
The session's id is the order's number, so an order has one refund under way at a time.
"""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

from pydantic import BaseModel

from plait.context import InvocationContext
from plait.graph import END, Command, GraphAgent, NodeError, State, StateGraph, interrupt

from .bank import Bank, Settlement
from .orders import Order, Orders

FINANCE = ["role:finance"]
DAILY = timedelta(days=1)


@dataclass
class RefundDeps:
    orders: Orders
    bank: Bank


Context = InvocationContext[RefundDeps]


class Refund(State):
    order: Order
    problem: str
    outcome: str


class Decision(BaseModel):
    status: Literal["approved", "rejected"]


def describe(order: Order) -> str:
    return f"€{order['cents'] / 100:.2f} for order {order['number']} ({order['item']})"


# All that touches the database or the bank is inside `ctx.once`, so a resume or a replay doesn't repeat it.
async def check(state: Refund, ctx: Context) -> Command[Literal["approve", "__end__"]]:
    order = await ctx.once("find", lambda: ctx.deps.orders.find(ctx.session_id))
    if order is None or order["customer"] != ctx.user_id or order["status"] != "delivered":
        return Command(goto=END, update={"last_response": "There is nothing to refund."})
    await ctx.once("mark", lambda: ctx.deps.orders.set_status(order["number"], "refund requested"))
    return Command(goto="approve", update={"order": order})


async def approve(state: Refund) -> Command[Literal["pay", "close"]]:
    decision = interrupt(
        {
            "title": f"Refund {describe(state['order'])}?",
            "reason": state["user_input"],
            "options": ["approved", "rejected"],
        },
        response_schema=Decision,
        approvers=FINANCE,
        remind=DAILY,
    )
    if decision.status == "rejected":
        return Command(goto="close", update={"outcome": "refund rejected"})
    return Command(goto="pay")


async def pay(state: Refund, ctx: Context) -> Command[Literal["close"]]:
    number, cents = state["order"]["number"], state["order"]["cents"]
    await ctx.once("mark", lambda: ctx.deps.orders.set_status(number, "refund approved"))
    await ctx.once("send", lambda: ctx.deps.bank.refund(number, cents))
    settlement = await ctx.wait_for("settled", timeout=timedelta(days=5), schema=Settlement)
    return Command(goto="close", update={"outcome": f"refund {settlement.status}"})


async def bank_failed(state: Refund, failure: NodeError) -> Command[Literal["follow_up"]]:
    return Command(goto="follow_up", update={"problem": str(failure.error)})


async def follow_up(state: Refund) -> dict[str, Any]:
    """The bank refused, or has said nothing. The money may have moved even so, and a person must find out."""
    settlement = interrupt(
        {
            "title": f"Please ask the bank: was {describe(state['order'])} paid?",
            "problem": state["problem"],
            "options": ["paid", "failed"],
        },
        response_schema=Settlement,
        approvers=FINANCE,
        remind=DAILY,
    )
    return {"outcome": f"refund {settlement.status}"}


async def close(state: Refund, ctx: Context) -> dict[str, Any]:
    number, outcome = state["order"]["number"], state["outcome"]
    await ctx.once("mark", lambda: ctx.deps.orders.set_status(number, outcome))
    return {"last_response": f"Order {number}: {outcome}."}


graph = StateGraph(Refund)
graph.add_node("check", check, retry=3)
graph.add_node("approve", approve)
graph.add_node("pay", pay, retry=3, error_handler=bank_failed)
graph.add_node("follow_up", follow_up)
graph.add_node("close", close, retry=3)
graph.set_entry_point("check").add_edge("follow_up", "close")

root_agent = GraphAgent("refunds", "Refunds an order once finance has approved.", graph.compile())
