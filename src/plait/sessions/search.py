"""Finding sessions by a part of an id. No index can serve that, so each page looks at a bounded number of them."""

from dataclasses import replace

from plait.storage.base import Query, SessionRow, Storage

MAX_SEARCHED = 2000
_ROWS_PER_READ = 250


async def find_by_id(storage: Storage, query: Query, text: str) -> tuple[list[SessionRow], str | None]:
    """As `Storage.find`, for the sessions whose own id or whose user's id has `text` in it, in any case."""
    text = text.casefold()
    found: list[SessionRow] = []
    cursor, searched, batch = query.cursor, 0, _ROWS_PER_READ
    while True:
        rows, next_cursor = await storage.find(replace(query, limit=batch, cursor=cursor))
        matches = [
            index
            for index, row in enumerate(rows)
            if text in row.key.session_id.casefold() or text in row.key.user_id.casefold()
        ]
        if len(matches) > (room := query.limit - len(found)):
            # Only the end of a read has a cursor, so read again, up to the first match that doesn't fit.
            batch = matches[room]
            continue
        found += [rows[index] for index in matches]
        cursor, searched = next_cursor, searched + len(rows)
        if cursor is None or len(found) == query.limit or searched >= MAX_SEARCHED:
            return found, cursor
