"""Encodes a position in a listing as a cursor, which a caller passes to get the next page."""

import re
import struct
import sys
import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from plait.errors import InvalidArgument
from plait.storage.base import Mark, SessionKey

_NOT_A_CURSOR = "This cursor is not one that a page gave. Pass it on unchanged, or leave it out."


class Position(NamedTuple):
    """Listings run from the highest position down."""

    updated_at: int
    row_id: int


def to_cursor(position: Position) -> str:
    digits = f"{position.updated_at:x}-{position.row_id:x}"
    return f"{digits}-{zlib.crc32(digits.encode()):x}"


def from_cursor(cursor: str) -> Position:
    if match := re.fullmatch(r"([0-9a-f]{1,13})-([0-9a-f]{1,13})-[0-9a-f]+", cursor):
        position = Position(int(match[1], 16), int(match[2], 16))
        if to_cursor(position) == cursor:
            return position
    raise InvalidArgument(_NOT_A_CURSOR)


class MarkPosition(NamedTuple):
    """An index of marks runs from the lowest position up."""

    at: float
    row_id: int
    name: str

    def cursor(self) -> str:
        packed = struct.pack(">dq", self.at, self.row_id) + self.name.encode()
        return f"{packed.hex()}-{zlib.crc32(packed):x}"


def mark_range(cursor: str | None, until: float | None, limit: int) -> tuple[MarkPosition, float]:
    """Check the arguments of `Storage.marked`. Return the position before the page, and a finite `until`."""
    if limit < 1:
        raise InvalidArgument(f"A page's limit must be at least 1, not {limit}.")
    highest = sys.float_info.max
    until = highest if until is None else float(min(max(until, -highest), highest))
    if cursor is None:
        return MarkPosition(-highest, -1, ""), until
    with suppress(ValueError, struct.error):
        packed = bytes.fromhex(cursor.partition("-")[0])
        position = MarkPosition._make([*struct.unpack_from(">dq", packed), packed[16:].decode()])
        if position.cursor() == cursor:
            return position, until
    raise InvalidArgument(_NOT_A_CURSOR)


def mark_page(found: Sequence[tuple[MarkPosition, SessionKey]], limit: int) -> tuple[list[Mark], str | None]:
    """A page and its cursor, from up to `limit + 1` marks in order."""
    cursor = found[limit - 1][0].cursor() if len(found) > limit else None
    return [Mark(key, position.name, position.at) for position, key in found[:limit]], cursor
