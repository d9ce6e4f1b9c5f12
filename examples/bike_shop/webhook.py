"""The route at which the bank says how a refund ended. It turns that into a signal for the waiting run."""

from typing import Annotated

from fastapi import APIRouter, Header, HTTPException, Request
from pydantic import ValidationError

from plait.errors import SessionNotFound
from plait.runners import Runner

from .bank import Bank, Webhook
from .orders import Orders

MAX_BYTES = 65_536


async def read_body(request: Request) -> bytes:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > MAX_BYTES:
            raise HTTPException(413, "That is too large for a webhook.")
    return body


def bank_webhook(bank: Bank, orders: Orders, refunds: Runner) -> APIRouter:
    router = APIRouter()

    @router.post("/webhooks/bank", status_code=204)
    async def receive(
        request: Request,
        bank_timestamp: Annotated[int, Header()] = 0,
        bank_signature: Annotated[str, Header()] = "",
    ) -> None:
        body = await read_body(request)
        if not bank.has_signed(body, bank_timestamp, bank_signature):
            raise HTTPException(401, "The signature is wrong or too old.")
        try:
            event = Webhook.model_validate_json(body)
        except ValidationError:
            raise HTTPException(
                422, "The body needs an id, an order, and the status paid or failed."
            ) from None
        if (order := await orders.find(event.order)) is None:
            raise HTTPException(404, "There is no such order.")
        try:
            # The signal is stored before the bank gets its reply, and a second delivery is ignored.
            await refunds.signal(
                "settled",
                {"status": event.status},
                user_id=order["customer"],
                session_id=order["number"],
                idempotency_key=event.id,
            )
        except SessionNotFound:
            raise HTTPException(404, "That order has no refund.") from None

    return router
