"""Keeps credentials out of error messages, and out of the HTTP libraries' logs."""

import logging
import re
import traceback
from base64 import b64encode
from collections.abc import Mapping
from urllib.parse import parse_qsl, quote, quote_plus, unquote, urlsplit
from weakref import WeakSet

_SECRET_NAME = re.compile(r"key|token|secret|auth|pass|sig|cookie", re.IGNORECASE)
_TOKEN_LENGTH = 20
# Providers echo a wrong key with its middle masked, which still shows both of its ends.
_MASKED = re.compile(r"(?<![\w-])[\w-]+\*{3,}[\w-]*")
# These log each request's URL, and each response's headers.
_LOGGERS = ("httpx", "httpx2", "httpcore2.http11", "httpcore2.http2", "anthropic._base_client")


class Secrets:
    """The credentials among a client's settings: under a telling name, or inside a URL."""

    def __init__(self, settings: Mapping[str, object]) -> None:
        found = {form for secret in _find(settings) for form in (secret, quote(secret), quote_plus(secret))}
        # A placeholder such as "x" must not blank out a letter of every word.
        patterns = [
            re.escape(secret) if len(secret) >= 8 else rf"(?<![\w.]){re.escape(secret)}(?!\w)"
            for secret in sorted(found - {""}, key=len, reverse=True)
        ]
        self._pattern = re.compile("|".join(patterns) or "(?!)")
        _in_use.add(self)
        for name in _LOGGERS:
            logging.getLogger(name).addFilter(_redact_record)

    def redact(self, text: str) -> str:
        return _MASKED.sub("[hidden]", self._pattern.sub("[hidden]", text))


_in_use: WeakSet[Secrets] = WeakSet()


def _redact_record(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if record.exc_info and record.exc_info[1]:
        message += "\n" + "".join(traceback.format_exception(record.exc_info[1]))
    clean = message
    for secrets in _in_use.copy():
        clean = secrets.redact(clean)
    if clean != message:
        record.msg, record.args, record.exc_info = clean, (), None
    return True


def _find(settings: Mapping[str, object]) -> set[str]:
    found: set[str] = set()
    for name, value in settings.items():
        if reveal := getattr(value, "get_secret_value", None):
            found.add(str(reveal()))
        elif isinstance(value, Mapping):
            found |= _find(value)
        elif isinstance(value, list):
            found = found.union(*(_find(item) for item in value if isinstance(item, Mapping)))
        elif isinstance(value, str) and value.startswith(("http://", "https://")):
            found |= _find_in_url(value)
        elif isinstance(value, str) and _SECRET_NAME.search(str(name)):
            found |= {value, value.rpartition(" ")[2]}
    return found


def _find_in_url(address: str) -> set[str]:
    url = urlsplit(address)
    query = dict(parse_qsl(url.query))
    found = _find(query)
    found |= {piece for piece in (*url.path.split("/"), *query.values()) if len(piece) >= _TOKEN_LENGTH}
    if password := url.password or url.username:
        login = unquote(f"{url.username}:{url.password or ''}")
        found |= {password, unquote(password), b64encode(login.encode()).decode()}
    return found
