"""The limits on the size of a page."""

import asyncio
import json
from typing import TypeVar

from plait.limits import MAX_PAGE_BYTES

T = TypeVar("T")

# The most items of one list or dict that a request may ask for.
MAX_ITEMS = 1000


class PageBudget:
    """Counts a page's JSON. A page ends with the item that spends its budget."""

    def __init__(self) -> None:
        self._size = 0

    @property
    def is_spent(self) -> bool:
        return self._size > MAX_PAGE_BYTES

    async def add(self, item: T) -> T:
        # Other requests get a turn between the items of a page.
        await asyncio.sleep(0)
        self._size += len(json.dumps(item))
        return item
