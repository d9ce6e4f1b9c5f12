"""Stand-ins for what the shop talks to: a sign-in provider, the bank, finance's chat channel, and some orders.

They are for trying the shop out and for its tests. Anybody who reaches them can sign in as anybody.
"""

import json
import os
import time
import uuid
from typing import Annotated, Any, Literal

import httpx2
import jwt
from cryptography.hazmat.primitives.asymmetric import ec
from fastapi import FastAPI, Header, HTTPException
from fastapi.responses import PlainTextResponse

from .bank import sign
from .orders import ORDERS, Orders

ROLES = {"finance-1": ["finance"], "finance-2": ["finance"], "operator-1": ["operator"]}
SAMPLE_ORDERS = [
    ("1042", "customer-1", "helmet", 5900, "delivered"),
    ("1043", "customer-1", "gravel bike", 129900, "on its way"),
    ("1044", "customer-2", "floor pump", 3450, "delivered"),
    ("1045", "finance-1", "saddle", 8000, "delivered"),
]


def add_sample_orders() -> None:
    engine = Orders(os.environ["SHOP_ORDERS_DB"]).engine
    with engine.begin() as connection:
        ORDERS.create(connection, checkfirst=True)
        if not connection.execute(ORDERS.select()).first():
            connection.execute(ORDERS.insert().values(SAMPLE_ORDERS))
    engine.dispose()


def create_sandbox() -> FastAPI:
    add_sample_orders()
    app, key, key_id = FastAPI(), ec.generate_private_key(ec.SECP256R1()), uuid.uuid4().hex
    payments: dict[str, dict[str, Any]] = {}
    notices: list[str] = []

    @app.get("/jwks.json")
    def keys() -> dict[str, Any]:
        return {"keys": [jwt.algorithms.ECAlgorithm.to_jwk(key.public_key(), as_dict=True) | {"kid": key_id}]}

    @app.get("/token/{user}", response_class=PlainTextResponse)
    def token(user: str, seconds: int = 3600, audience: str = os.environ["SHOP_AUDIENCE"]) -> str:
        claims = {"sub": user, "roles": ROLES.get(user, []), "exp": int(time.time()) + seconds}
        claims |= {"iss": os.environ["SHOP_ISSUER"], "aud": audience}
        return jwt.encode(claims, key, "ES256", headers={"kid": key_id})

    @app.post("/bank/refunds", status_code=202)
    def start_refund(
        payment: dict[str, Any],
        authorization: Annotated[str, Header()],
        idempotency_key: Annotated[str, Header()],
    ) -> None:
        if authorization != f"Bearer {os.environ['SHOP_BANK_KEY']}":
            raise HTTPException(401)
        payments.setdefault(idempotency_key, payment | {"requests": 0})["requests"] += 1

    @app.get("/bank/refunds")
    def list_refunds() -> list[dict[str, Any]]:
        return list(payments.values())

    @app.post("/bank/settle/{order}")
    def settle(order: str, status: Literal["paid", "failed"] = "paid") -> dict[str, int]:
        """Send the webhook that a real bank sends some days after the request."""
        if not any(payment["order"] == order for payment in payments.values()):
            raise HTTPException(404, "The bank was not asked to refund that order.")
        body = json.dumps({"id": f"event-{order}", "order": order, "status": status}).encode()
        now = str(int(time.time()))
        signature = sign(os.environ["SHOP_BANK_WEBHOOK_SECRET"], now, body)
        headers = {"Bank-Timestamp": now, "Bank-Signature": signature}
        reply = httpx2.post(os.environ["SHOP_SANDBOX_WEBHOOK_URL"], content=body, headers=headers, timeout=60)
        return {"shop_replied": reply.status_code}

    @app.post("/finance")
    def post_notice(notice: dict[str, str]) -> None:
        notices.append(notice["text"])

    @app.get("/finance")
    def list_notices() -> list[str]:
        return notices

    return app
