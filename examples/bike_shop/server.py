"""The shop as one web service: the chat at /chat, finance's approvals at /refunds, and the bank's webhook."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
from fastapi import FastAPI

from plait.events import InterruptNotice
from plait.memory import MemoryStore
from plait.models import Model, default_model
from plait.runners import Runner, RunnerOptions
from plait.server import create_app
from plait.sessions import session_service

from . import assistant, refunds
from .bank import Bank
from .orders import Orders
from .sign_in import SignIn
from .webhook import bank_webhook

HELP = Path(__file__).with_name("help")


def setting(name: str) -> str:
    if not (value := os.environ.get(name)):
        raise SystemExit(f"Set {name}. The bike shop's README lists its settings.")
    return value


def create_server(model: Model | None = None) -> FastAPI:
    if model is None:
        # Required, so that a forgotten setting never puts the tiny local model in front of customers.
        setting("PLAIT_MODEL")
        model = default_model()
    sessions, memory = session_service(setting("PLAIT_DB")), MemoryStore(setting("PLAIT_MEMORY"))
    orders, http = Orders(setting("SHOP_ORDERS_DB")), httpx2.AsyncClient(timeout=20)
    bank = Bank(http, setting("SHOP_BANK_URL"), setting("SHOP_BANK_KEY"), setting("SHOP_BANK_WEBHOOK_SECRET"))
    sign_in = SignIn(setting("SHOP_JWKS_URL"), setting("SHOP_ISSUER"), setting("SHOP_AUDIENCE"))
    finance_channel = setting("SHOP_FINANCE_URL")

    async def tell_finance(notice: InterruptNotice) -> None:
        text = ("Reminder: " if notice.reminder else "") + notice.payload["title"]
        (await http.post(finance_channel, json={"text": text})).raise_for_status()

    refund_runner = Runner(
        "refunds",
        refunds.root_agent,
        sessions,
        deps=lambda ids: refunds.RefundDeps(orders, bank),
        on_interrupt=tell_finance,
    )
    chat_options = assistant.runner_options | RunnerOptions(
        memory=memory, deps=lambda ids: assistant.AssistantDeps(orders, memory, refund_runner)
    )
    chat_runner = Runner("assistant", assistant.build_assistant(model), sessions, **chat_options)
    chat_api = create_app(chat_runner, identify=sign_in.anybody)
    refunds_api = create_app(refund_runner, identify=sign_in.staff)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with sessions, memory, http:
            if skipped := (await memory.index(HELP, namespace="help"))["skipped"]:
                raise RuntimeError(f"Some help pages can't be read: {skipped}")
            # These wake the runs that are due, take up those of a crash, and drain at shutdown.
            async with (
                refunds_api.router.lifespan_context(refunds_api),
                chat_api.router.lifespan_context(chat_api),
            ):
                yield
        orders.engine.dispose()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.mount("/chat", chat_api)
    app.mount("/refunds", refunds_api)
    app.include_router(bank_webhook(bank, orders, refund_runner))
    return app
