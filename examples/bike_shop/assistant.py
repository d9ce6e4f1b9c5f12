"""The conversation: an assistant that knows the customer's orders, and a specialist that knows the help pages."""

from dataclasses import dataclass
from typing import Any

from plait.agents import Learning, LlmAgent, Window
from plait.context import InvocationContext
from plait.errors import ToolError
from plait.memory import MemoryStore
from plait.middleware import Redact
from plait.models import Model, default_model
from plait.runners import Runner, RunnerOptions

from .orders import Order, Orders

IBAN = r"(?i)\b[A-Z]{2}\d\d(?: ?[A-Z\d]{4}){2}(?: ?\d){3,22}\b"
CARD_NUMBER = r"\b(?:\d[ -]?){12,18}\d\b"

ASSISTANT = """You help the customers of a bicycle shop. Be brief, and follow their preferences.
Look their orders up, and never guess. Ask the specialist about returns, the warranty and repairs, and name its source.
Request a refund only if the customer asks for one. Our finance team decides, so don't promise it."""

SPECIALIST = """Answer from the shop's help pages alone, and name the document and page that you used.
If the pages don't say, say that."""


@dataclass
class AssistantDeps:
    orders: Orders
    help_pages: MemoryStore
    refunds: Runner


# No tool has a parameter for the customer. That comes from the sign-in, so no prompt can change it.
async def list_orders(ctx: InvocationContext[AssistantDeps]) -> list[Order]:
    """List the customer's latest orders, each with the status of its delivery or its refund."""
    return await ctx.deps.orders.of_customer(ctx.user_id)


async def request_refund(number: str, reason: str, ctx: InvocationContext[AssistantDeps]) -> str:
    """Ask the finance team to refund a delivered order in full.

    Args:
        number: The order's number, such as 1042.
        reason: Why the customer wants a refund, in a sentence.
    """
    order = await ctx.deps.orders.find(number)
    if order is None or order["customer"] != ctx.user_id:
        raise ToolError(f"This customer has no order {number}.")
    if order["status"] != "delivered":
        raise ToolError(f"Order {number} can't be refunded, because its status is: {order['status']}.")
    # A refund takes days, so it gets a session of its own, and this conversation stays free. The key names
    # the order: a second request would otherwise start a new turn over a refund that failed halfway.
    await ctx.deps.refunds.enqueue(
        reason, user_id=ctx.user_id, session_id=number, idempotency_key=f"refund-{number}"
    )
    return "The finance team has been asked. The order's status will show their decision."


async def search_help(query: str, ctx: InvocationContext[AssistantDeps]) -> list[dict[str, Any]]:
    """Search the shop's help pages."""
    hits = await ctx.deps.help_pages.search(query, top_k=3, namespace="help")
    return [{"source": hit["title"], "text": hit["content"]} for hit in hits]


def build_assistant(model: Model) -> LlmAgent:
    specialist = LlmAgent(
        "specialist",
        "Answers a question about returns, the warranty or the care of a bicycle.",
        model,
        SPECIALIST,
        tools=[search_help],
    )
    return LlmAgent(
        "assistant",
        "Helps a bicycle shop's customers.",
        model,
        ASSISTANT,
        tools=[list_orders, request_refund, specialist],
        memory=Learning(),
        window=Window(16_000, summarizer=model),
    )


# `plait replay` and `plait eval` read these two names. The budget is for one turn, with the specialist's share.
runner_options = RunnerOptions(middleware=[Redact(IBAN, CARD_NUMBER)], max_model_calls=10, max_tokens=100_000)


def root_agent() -> LlmAgent:
    return build_assistant(default_model())
