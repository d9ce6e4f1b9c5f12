"""Parses a database's URL or path, and keeps its password out of messages.

URLs are in SQLAlchemy's form or, for PostgreSQL, in libpq's. Sessions and memory take the same ones, but a
few can be read in two ways, and each keeps the reading under which users have stored their data.
"""

import math
import os
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import unquote

from plait.errors import InvalidArgument, needs_extra, suggest

DEFAULT_TIMEOUT = 30.0
_MAX_TIMEOUT = 86_400
_RECONNECT_SECONDS = 8.0
_SCHEME = re.compile(r"([A-Za-z]\w+)(\+[\w+]*)?://")
# A mistyped URL, or libpq's keywords, must not become a file that is named after a password.
_MISTYPED_URL = re.compile(r"\w\w://|^[A-Za-z]\w+(\+\w\w+)?:/|\w\w:/[^/:]*:[^/]*@")
_KEYWORDS = re.compile(r"(^|\s)(host|dbname|password)=")
_TIMEOUT_OPTION = re.compile(r"(?<=[?&])timeout=([^&]*)&?")
_MALFORMED = (
    "The database's location is not a valid URL. Write sqlite:///path or "
    "scheme://user:password@host:port/name, with any @ in the password as %40 and any % as %25."
)
_ALIASES = {"postgres": "postgresql", "mariadb": "mysql", "sqlite3": "sqlite"}


@dataclass(frozen=True, slots=True)
class Address:
    """Where a database is. `kind` is the URL's scheme, without a driver's name."""

    kind: str
    database: str | None = None
    host: str | None = None
    # Text if libpq read it, which allows a port for each of several hosts.
    port: int | str | None = None
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    options: dict[str, str] = field(default_factory=dict, repr=False)
    # Seconds to wait for a lock, or for a silent server.
    timeout: float = DEFAULT_TIMEOUT

    @property
    def reconnect_seconds(self) -> float:
        return min(self.timeout, _RECONNECT_SECONDS)

    @property
    def silence_seconds(self) -> int:
        """How long to wait for a reply: longer than for a lock, so that a lock is reported as one."""
        return math.ceil(self.timeout) + 1

    @property
    def stall_seconds(self) -> int:
        """When a server should end a frozen process's transaction: before others give up on its locks."""
        return math.ceil(self.timeout / 2)

    def flag(self, option: str) -> bool:
        value = self.options[option].lower()
        if value not in ("true", "1", "false", "0"):
            raise InvalidArgument(f"The option {option!r} in the database URL must be true or false.")
        return value in ("true", "1")

    def refuse_options_except(self, known: Collection[str]) -> None:
        if unknown := self.options.keys() - known:
            name = min(unknown)
            raise InvalidArgument(
                f"The database URL has the unknown option {name!r}. {suggest(name, [*known, 'timeout'])}"
            )

    def __str__(self) -> str:
        if self.kind == "sqlite":
            return self.database or ":memory:"
        place = f"{self.host or ''}{f':{self.port}' if self.port else ''}/{self.database or ''}"
        # What comes before an @ may be a password with an unescaped slash, which was read as a name.
        return place.rpartition("@")[2]

    def redact(self, text: str) -> str:
        secrets = [self.password, *(value for name, value in self.options.items() if "password" in name)]
        for secret in filter(None, secrets):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
        return text


def parse(location: str | os.PathLike[str], *, for_memory: bool = False) -> Address:
    """Parse a URL, or the path of a SQLite file.

    With `for_memory`, a path is read exactly as `pathlib` reads it, libpq's reading of a URL comes before
    SQLAlchemy's, and a `timeout` counts only if it is valid and longer than the default.
    """
    if not isinstance(location, str | os.PathLike):
        raise InvalidArgument(
            f"A database's location must be a URL or a path, not {type(location).__name__}."
        )
    given = os.fspath(location)
    text = given.strip()
    path = given if for_memory else text
    if not path or re.search("\0" if for_memory else "[\0-\x1f\x7f-\x9f]", path):
        raise InvalidArgument("The database's location is empty or has a control character.")
    if scheme := _SCHEME.match(text):
        return _parse_url(text, _ALIASES.get(scheme[1].lower(), scheme[1].lower()), for_memory)
    if _MISTYPED_URL.search(text):
        raise InvalidArgument(_MALFORMED)
    if _KEYWORDS.search(text):
        raise InvalidArgument("The database's location must be a URL, such as postgresql://user@host/name.")
    return Address("sqlite", _file(path, for_memory))


def _parse_url(url: str, kind: str, for_memory: bool) -> Address:
    if kind != "postgresql":
        address = _read_as_sqlalchemy(url, kind)
    elif for_memory:
        # A % that starts no escape stays an error here, and is not passed on as part of a password.
        escaped = not re.search("%(?![0-9A-Fa-f]{2})", url)
        address = _read_as_libpq(url) or (_read_as_sqlalchemy(url, kind) if escaped else None)
    else:
        address = _read_as_sqlalchemy(url, kind) or _read_as_libpq(url)
    # Raised here, with no context: the parsers' own errors quote the URL, password included.
    if address is None or (kind == "sqlite" and (address.host or address.user)):
        raise InvalidArgument(_MALFORMED)
    timeout = _timeout(address.options.pop("timeout", DEFAULT_TIMEOUT))
    if for_memory:
        timeout = max(timeout or 0, DEFAULT_TIMEOUT)
    if timeout is None:
        raise InvalidArgument(f"The timeout in a URL must be above 0 and at most {_MAX_TIMEOUT} seconds.")
    database = _file(address.database or ":memory:", for_memory) if kind == "sqlite" else address.database
    return replace(address, database=database, timeout=timeout)


def _read_as_sqlalchemy(text: str, kind: str) -> Address | None:
    from sqlalchemy import make_url
    from sqlalchemy.exc import ArgumentError

    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        return None
    if kind != "sqlite" and (text.split(":", 2)[-1].count("@") > 1 or not 0 <= (url.port or 0) < 65536):
        return None
    # A socket's folder, as libpq writes it.
    host = unquote(url.host) if url.host and url.host.upper().startswith("%2F") else url.host
    options = {name: values[-1] for name, values in url.normalized_query.items()}
    return Address(kind, url.database, host, url.port, url.username, url.password, options)


def _read_as_libpq(text: str) -> Address | None:
    with needs_extra("postgres", "PostgreSQL"):
        import psycopg

    rest = text.partition("://")[2]
    try:
        read = psycopg.conninfo.conninfo_to_dict("postgresql://" + _TIMEOUT_OPTION.sub("", rest).rstrip("?&"))
    except (psycopg.Error, UnicodeError):
        return None
    options = {name: str(value) for name, value in read.items()}
    # Either shows that an unescaped @ or / has put a part of the password into the host or the port.
    ports = (port or "0" for port in options.get("port", "").split(","))
    if "@" in options.get("host", "").lstrip("@") or not all(p.isdecimal() and int(p) < 65536 for p in ports):
        return None
    if timeout := _TIMEOUT_OPTION.search(rest):
        options["timeout"] = timeout[1]
    database, host, port, user, password = map(options.get, ("dbname", "host", "port", "user", "password"))
    return Address("postgresql", database, host, port, user, password, options)


def _file(path: str, for_memory: bool) -> str | None:
    if path == ":memory:":
        return None
    # Absolute, because connections open later, when the working folder may be another.
    return str(Path(os.path.expanduser(Path(path) if for_memory else path)).absolute())


def _timeout(value: str | float) -> float | None:
    with suppress(ValueError):
        if 0 < float(value) <= _MAX_TIMEOUT:
            return float(value)
    return None
