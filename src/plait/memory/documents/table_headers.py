"""Finds the tables in a text, so that rows that are cut off from their header can be given it again."""

import re
from bisect import bisect_right
from typing import NamedTuple

# A line of column names, a rule, and rows. Markdown and grid tables have bars; simple tables have only gaps.
_TABLE = re.compile(
    r"""^(?: (?P<bars>  (?=.*\|).*\n  (?=.*[|+])(?=.*[-=])[-=|+:>\ \t]++\n )
             (?: (?=.*[|+]).*(?:\n|\Z) )++
           | (?P<gaps>  (?=.*\w).*\n  \ *+[-=]{2,}+(?:\ ++[-=]{2,}+)++\n )
             (?: .+(?:\n|\Z) )++
    )""",
    re.MULTILINE | re.VERBOSE,
)


class _Table(NamedTuple):
    start: int
    first_row: int
    end: int
    header: str


class Tables:
    """The tables of one text. Positions count its characters."""

    def __init__(self, text: str) -> None:
        self._tables = [
            _Table(found.start(), found.end("bars" if found["bars"] else "gaps"), found.end(), _header(found))
            for found in _TABLE.finditer(text)
        ]

    def header_for(self, position: int) -> str:
        """The header of the table among whose rows the position is, or nothing."""
        table = self._at(position)
        return table.header if table and position >= table.first_row else ""

    def cut_outside_header(self, start: int, cut: int) -> int:
        """Move a cut that would part a header from its first row to before the table, if that is past `start`."""
        table = self._at(cut)
        return table.start if table and start < table.start and cut <= table.first_row else cut

    def _at(self, position: int) -> _Table | None:
        index = bisect_right(self._tables, position, key=lambda table: table.start) - 1
        return self._tables[index] if index >= 0 and position < self._tables[index].end else None


def _header(table: re.Match[str]) -> str:
    # Where bars part the columns, padding says nothing and would take the rows' room.
    return (table["gaps"] or re.sub(r"( ) +|([-=]{3})[-=]+", r"\1\2", table["bars"])).rstrip()
