"""Encodes a position in a listing as a cursor, which a caller passes to get the next page."""

import re
import zlib
from typing import NamedTuple

from plait.errors import InvalidArgument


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
    raise InvalidArgument("This cursor is not one that a page gave. Pass it on unchanged, or leave it out.")
