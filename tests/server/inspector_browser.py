"""A real `plait serve` process, and a person who visits it in Chromium."""

import json
import os
import re
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from unittest.mock import patch
from urllib.parse import urlencode
from urllib.request import Request, urlopen

import pytest_asyncio
from playwright.async_api import async_playwright, expect

from tests.server.harness import Servers
from tests.support.requirements import require
from tests.support.servers import HOST, Server

PATIENCE_MS = 60_000
expect.set_options(timeout=PATIENCE_MS)

_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


class PlaitServe(Server):
    """`PlaitServe(file, *options)`. Its databases are in its folder, and outlast `kill` and `start`."""

    program = "plait"
    is_third_party = False

    def __enter__(self):
        with patch.dict(os.environ, PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"):
            return super().__enter__()

    def _command(self):
        return [self.executable, "serve", "--port", self.port, "--db=s.db", "--memory=m.db"]

    def _ping(self):
        urlopen(f"{self.url}healthz").close()

    @property
    def url(self):
        return f"http://{HOST}:{self.port}/"

    def call(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        with urlopen(Request(f"{self.url}v1/{path}", data, {"Content-Type": "application/json"})) as response:
            return json.loads(response.read() or "null")


@asynccontextmanager
async def chromium():
    path = require("chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=_QUIET)
        yield browser
        await browser.close()


class Person:
    """Somebody with a browser tab. `faults` has each console error, and each request to another server."""

    def __init__(self, page, user):
        self.page, self.user, self.faults = page, user, []
        self.chat, self.details = page.locator("#chat"), page.locator("#details")
        self._url, self._expected = None, []
        page.set_default_timeout(PATIENCE_MS)
        self._listeners = {
            "console": self._on_console,
            "pageerror": lambda error: self.faults.append(error.stack),
            "request": lambda request: request.url.startswith(self._url) or self.faults.append(request.url),
        }

    async def __aenter__(self):
        await self.page.set_viewport_size({"width": 1280, "height": 720})
        await self.page.emulate_media(color_scheme="light", reduced_motion="reduce")
        for event, listener in self._listeners.items():
            self.page.on(event, listener)
        return self

    async def __aexit__(self, *_):
        for event, listener in self._listeners.items():
            self.page.remove_listener(event, listener)
        await self.leave()

    async def leave(self):
        await self.page.goto("about:blank")

    def _on_console(self, message):
        is_expected = any(
            re.match(f"Failed to load resource: .*({one})", message.text) for one in self._expected
        )
        if message.type in ("error", "warning") and not is_expected:
            self.faults.append(f"{message.text} at {message.location['url']}")

    def expects_failed_requests(self, pattern):
        """Chromium itself logs each request that is refused or finds no server."""
        self._expected.append(pattern)

    async def visit(self, url, **address):
        self._url = url
        await self.page.goto(f"{url}#{urlencode({'user': self.user, **address})}")

    async def open(self, client, session="s", user="u", **address):
        """Go to a session of a server in this process."""
        await self.visit(f"{client.base_url}/", user=user, session=session, **address)

    async def say(self, message):
        box = self.page.get_by_role("textbox", name="Message")
        await box.fill(message)
        await box.press("Enter")

    async def press(self, name, within=None):
        await (within or self.page).get_by_role("button", name=name, exact=True).click()

    async def open_tab(self, name):
        await self.page.get_by_role("tab", name=name).click()
        return self.page.get_by_role("tabpanel", name=name)

    def node(self, key):
        return self.page.locator(f'[data-node="{key}"]')

    async def sees(self, text, within=None):
        await expect((within or self.chat).get_by_text(text).first).to_be_visible()

    async def sees_nodes(self, status, *keys):
        for key in keys:
            await expect(self.node(key)).to_have_attribute("data-status", status)

    async def sees_status(self, status):
        await expect(self.chat.locator(".toolbar .pill")).to_have_text(status)

    async def tab_to(self, target, key="Tab"):
        await expect(target).to_be_visible()
        for _ in range(40):
            if await target.evaluate("element => element === document.activeElement"):
                return
            await self.page.keyboard.press(key)
        raise AssertionError(f"{key} never reaches {target}")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def tab():
    async with chromium() as browser:
        yield await browser.new_page()


@pytest_asyncio.fixture(loop_scope="module")
async def visitor(tab, request):
    async with Person(tab, user=request.node.name[5:30]) as person:
        yield person
    assert person.faults == []


@pytest_asyncio.fixture(loop_scope="module")
async def start(visitor):
    """As `serve`, for a server that the visitor leaves before it stops."""
    async with Servers() as servers:
        yield servers.start
        await visitor.leave()
