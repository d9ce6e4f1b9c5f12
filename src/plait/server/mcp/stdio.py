"""MCP on standard input and output."""

import asyncio
import json
import logging
import os
import re
import sys
from collections.abc import AsyncIterator
from contextlib import redirect_stdout
from typing import BinaryIO

from fastapi import FastAPI
from mcp import types
from mcp.server.stdio import stdio_server
from mcp.shared.message import SessionMessage
from pydantic_core import from_json

from plait.runners import Caller
from plait.server.backend import Backend
from plait.server.mcp.tools import AgentTools

logger = logging.getLogger(__name__)

# A line that can't be parsed still shows its id, since clients write that before or after the parameters.
_ID = rb'"id"\s*:\s*(?P<id>0|-?[1-9][0-9]{0,17}|"[ !#-\[\]-~]*")\s*'
_TEXT_MEMBER = rb'"\w+"\s*:\s*"[^"\\]*"\s*'
_ID_AT_START = re.compile(rb"^\s*\{\s*(%s,\s*)*%s," % (_TEXT_MEMBER, _ID))
_ID_AT_END = re.compile(rb",\s*%s(,\s*%s)*\}\s*$" % (_ID, _TEXT_MEMBER))
_EDGE_BYTES = 300


async def serve_stdio(app: FastAPI, user_id: str) -> None:
    """Serve an app from `create_app` to the program that started this one, as `user_id`, until its input ends."""
    api: Backend = app.state.plait
    server = AgentTools(api, user_id, Caller(user_id)).server()
    limit: int = app.state.plait_rules.max_body_bytes
    wire = _take_standard_input()

    async def refuse(start: bytes, end: bytes, code: int, why: str) -> None:
        logger.warning("%s", why)
        found = _ID_AT_START.search(start[:_EDGE_BYTES]) or _ID_AT_END.search(end[-_EDGE_BYTES:])
        error = types.JSONRPCError(
            jsonrpc="2.0",
            id=json.loads(found["id"]) if found else None,
            error=types.ErrorData(code=code, message=why),
        )
        await outgoing.send(SessionMessage(error))

    async def lines() -> AsyncIterator[str]:
        """The lines that HTTP would take as bodies. The SDK would read any length, and take NaN as a number."""
        while line := await asyncio.to_thread(wire.readline, limit + 1):
            if len(line.removesuffix(b"\n")) > limit:
                end = await asyncio.to_thread(_end_of_line, wire, line, limit)
                why = f"The message is larger than this server's limit of {limit:,} bytes."
                await refuse(line, end, types.INVALID_REQUEST, why)
            elif line.strip():
                try:
                    from_json(line, allow_inf_nan=False)
                except ValueError as error:
                    await refuse(line, line, types.PARSE_ERROR, f"The message is not usable JSON: {error}.")
                else:
                    yield line.decode()

    await api.check_database()
    # The SDK only iterates over its input.
    async with stdio_server(lines()) as (incoming, outgoing):  # type: ignore[arg-type]
        # What a node prints would otherwise wait in a buffer, and reach the client as this process exits.
        with redirect_stdout(sys.stderr):
            async with app.router.lifespan_context(app):
                await server.run(incoming, outgoing, server.create_initialization_options())


def _take_standard_input() -> BinaryIO:
    """The client's input, out of the reach of nodes and the programs that they start."""
    wire = os.fdopen(os.dup(0), "rb")
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    return wire


def _end_of_line(wire: BinaryIO, read: bytes, size: int) -> bytes:
    """Skip the rest of the line that begins with `read`, and give its last bytes."""
    while not read.endswith(b"\n") and (more := wire.readline(size)):
        read = read[-_EDGE_BYTES:] + more
    return read
