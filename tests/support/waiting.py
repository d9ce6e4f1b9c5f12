"""Tests wait for conditions, not for seconds."""

import asyncio
import inspect


async def until(condition, seconds=120):
    """Call a function, sync or async, until it gives something true, and return that."""
    async with asyncio.timeout(seconds):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(0.01)
