"""The limits on what is stored, and the checks of arguments."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from plait.errors import InvalidArgument
from plait.memory.credentials import find_credential

MAX_CONTENT = 32_000
MAX_VALUE = 1_000_000
MAX_NAME = 256
MAX_ID = 128
# These fit a PostgreSQL index entry, at four bytes a character.
MAX_KEY = 512
MAX_PATH = 640
MAX_TAGS = 64
MAX_RESULTS = 1_000
MAX_DEPTH = 64
MAX_SECONDS = 100 * 365 * 86_400

_AGENT_ID = re.compile(rf"[A-Za-z0-9._-]{{1,{MAX_ID}}}")
# PostgreSQL has no NUL in text, and UTF-8 has no lone surrogates.
UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def text(value: object, what: str, limit: int = MAX_NAME) -> str:
    if not isinstance(value, str):
        raise InvalidArgument(f"{what} must be text, not {type(value).__name__}.")
    if len(value) > limit:
        raise InvalidArgument(f"{what} has {len(value):,} characters; the limit is {limit:,}.")
    if not value:
        raise InvalidArgument(f"{what} is empty.")
    if found := UNSTORABLE.search(value):
        raise InvalidArgument(f"{what} holds {found[0]!r} at position {found.start()}, which is not text.")
    return value


def safe_text(value: object, what: str, force_unsafe: bool, limit: int = MAX_CONTENT) -> str:
    """Check text to be stored: it is not blank, and holds no credential unless `force_unsafe` is set."""
    checked = text(value, what, limit)
    if checked.isspace():
        raise InvalidArgument(f"{what} is empty.")
    if not force_unsafe and (kind := find_credential(checked)):
        raise InvalidArgument(
            f"{what} seems to hold a credential ({kind}), so it was not stored. "
            "Leave the secret out, or pass force_unsafe=True (--force-unsafe on the command line)."
        )
    return checked


def agent_id(value: object) -> str:
    if not isinstance(value, str) or not _AGENT_ID.fullmatch(value):
        raise InvalidArgument(
            f"{value!r:.150} is not a valid agent id. Use 1 to {MAX_ID} of: A-Z, a-z, 0-9, '.', '_', '-'."
        )
    return value


def user_id(value: object) -> str:
    return text(value, "The user id", MAX_ID)


def namespace(value: object) -> str:
    name = text(value, "The namespace")
    if "," in name or name != name.strip() or not all(name.split("/")):
        raise InvalidArgument(
            f"{name!r} is not a valid namespace: it can't have a comma, a space at either end, "
            "or an empty part between slashes."
        )
    return name


def names(value: object, what: str) -> list[str]:
    """Distinct names, from a list of them or from text with commas between them."""
    if isinstance(value, str):
        value = [name.strip() for name in value.split(",")]
    if not isinstance(value, Iterable):
        raise InvalidArgument(f"Give each {what} as text in a list, not as {type(value).__name__}.")
    distinct = list(dict.fromkeys(text(name, f"A {what}") for name in value))
    if len(distinct) > MAX_TAGS:
        raise InvalidArgument(f"There are {len(distinct):,} {what}s; the limit is {MAX_TAGS}.")
    return distinct


def tags(value: object) -> list[str]:
    return [] if value is None or value == "" else names(value, "tag")


def path(value: object) -> Path:
    name = os.fspath(value) if isinstance(value, os.PathLike) else value
    return Path(os.path.expanduser(text(name, "The path", MAX_CONTENT)))


def count(value: object, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= MAX_RESULTS:
        raise InvalidArgument(f"{what} must be a whole number from 1 to {MAX_RESULTS:,}, not {value!r}.")
    return value


def lifetime(value: object, what: str, unit: float = 1) -> float:
    """A time to live in seconds, given as a number of `unit` seconds."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value * unit <= MAX_SECONDS:
        raise InvalidArgument(f"{what} must be a number from 0 up to 100 years, not {value!r}.")
    return value * unit


def position(cursor: object) -> int:
    """The sequence number below which a listing continues."""
    if cursor is None:
        return 2**63 - 1
    if not isinstance(cursor, str) or not re.fullmatch("[0-9]{1,18}", cursor):
        raise bad_cursor(cursor)
    return int(cursor)


def bad_cursor(cursor: object) -> InvalidArgument:
    return InvalidArgument(f"{cursor!r:.80} is not a cursor. Pass the next_cursor of the page before.")


def as_json(value: object, what: str, force_unsafe: bool) -> str:
    """A value as JSON text, if it would read back the same (but for tuples, which become lists)."""
    _check_shape(value, what, MAX_DEPTH)
    try:
        encoded = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"{what} can't be stored as JSON: {error}.") from None
    return safe_text(encoded, what, force_unsafe, MAX_VALUE)


def _check_shape(value: object, what: str, depth: int) -> None:
    if isinstance(value, dict):
        if not all(isinstance(key, str) for key in value):
            raise InvalidArgument(f"{what} can't be stored as JSON: the keys of a dict must be text.")
        value = list(value.values())
    if isinstance(value, list | tuple):
        if not depth:
            raise InvalidArgument(f"{what} is nested more than {MAX_DEPTH} levels deep.")
        for item in value:
            _check_shape(item, what, depth - 1)


def query(value: object) -> str:
    """Accept any text as a query, cut to the length of an entry."""
    if not isinstance(value, str):
        raise InvalidArgument(f"The query must be text, not {type(value).__name__}.")
    return UNSTORABLE.sub(" ", value[:MAX_CONTENT]).strip()
