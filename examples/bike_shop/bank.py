"""A made-up bank's API: a request that starts a refund, and a signed webhook that says how it ended."""

import hashlib
import hmac
import time
from dataclasses import dataclass, field
from typing import Literal

import httpx2
from pydantic import BaseModel, Field

TOLERANCE_SECONDS = 300


class Settlement(BaseModel):
    status: Literal["paid", "failed"]


class Webhook(Settlement):
    """`id` is the same each time that the bank delivers this event."""

    id: str = Field(min_length=1, max_length=128)
    order: str


def sign(secret: str, timestamp: str, body: bytes) -> str:
    return hmac.new(secret.encode(), timestamp.encode() + b"." + body, hashlib.sha256).hexdigest()


@dataclass
class Bank:
    http: httpx2.AsyncClient
    url: str
    api_key: str = field(repr=False)
    webhook_secret: str = field(repr=False)

    async def refund(self, order: str, cents: int) -> None:
        # The key names the order, so the bank pays once after a crash, a retry, and even a fork of the session.
        headers = {"Authorization": f"Bearer {self.api_key}", "Idempotency-Key": f"refund-{order}"}
        reply = await self.http.post(
            f"{self.url}/refunds", json={"order": order, "cents": cents}, headers=headers
        )
        reply.raise_for_status()

    def has_signed(self, body: bytes, timestamp: int, signature: str) -> bool:
        """Whether the bank sent this body, and did so lately: a copy of an old request is worth nothing."""
        expected = sign(self.webhook_secret, str(timestamp), body)
        is_genuine = hmac.compare_digest(expected.encode(), signature.encode())
        return is_genuine and abs(time.time() - timestamp) <= TOLERANCE_SECONDS
