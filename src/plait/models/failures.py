"""Turns whatever a provider's client raises into a short `ModelError` that names the cause."""

import re
from json import JSONDecodeError

from plait.errors import ModelError, describe
from plait.models.redaction import Secrets

ENDED_EARLY = "the stream ended before the reply was complete"
FILTERED = "the provider's content filter stopped the reply"
_DETAIL_LENGTH = 350
_COMPLAINT_LENGTH = 4000
_CONTEXT_FULL = (
    r"context[ _](length|size|window|limit)|(prompt|input) is too long|token count.{0,40}exceeds"
    r"|reduce the length|exceeded model token limit|maximum prompt length"
)
TOO_LONG = (
    rf"{_CONTEXT_FULL}|(request|entity|payload).{{0,20}}too.large|(output|content).{{0,4}}string too long"
)
# Groq checks what the model wrote, and reports a slip of the model's as a bad request.
_BAD_GENERATION = re.compile("tool_use_failed|json_validate_failed|output_parse_failed")
# llama.cpp answers with HTTP 500 for a request that its model or template can't take.
_REFUSED_BY_TEMPLATE = re.compile("not supported|must alternate|failed to (load|decode) (image|audio)", re.I)
# The Responses API gives a failed response no status, only a code.
_REFUSAL_CODE = re.compile("invalid|image|policy|context_length|mismatch")
_NO_CREDIT = re.compile(r"insufficient[_ ](quota|balance)|credit balance", re.IGNORECASE)
_REQUEST_FAULTS = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
}
_CAUSES = {
    401: "the API key is wrong or missing",
    403: "the API key has no access to it",
    404: "no such model or path; check the model's name and the base URL",
    413: "the request is too large",
    429: "the rate limit was reached",
}


class Unusable(Exception):
    """A request that can't be sent, or a reply that is no answer. The message ends a sentence."""

    def __init__(self, cause: str, *, retryable: bool = False) -> None:
        super().__init__(cause)
        self.retryable = retryable


class ServerError(Exception):
    """An error that a server reports inside a stream. Like the SDKs' errors, it has a `body`."""

    def __init__(self, body: object) -> None:
        super().__init__(body)
        self.body = body


def model_error(error: Exception, label: str, secrets: Secrets) -> ModelError:
    """`error` as a failure of the model `label`."""
    status = _status(error)
    cause, detail, retryable = _rejection(error, status) if status else _mishap(error)
    # Redacted before it is cut, since half of a key would no longer be recognised.
    detail = " ".join(secrets.redact(detail).split())[:_DETAIL_LENGTH].rstrip(".:")
    message = ": ".join(filter(None, (f"{label} failed", cause, detail)))
    return ModelError(f"{message}.", status_code=status, retryable=retryable)


def _mishap(error: Exception) -> tuple[str, str, bool]:
    # Errors are told by their shape, as each SDK has classes of its own.
    kinds = " ".join(kind.__name__ for kind in type(error).__mro__)
    if isinstance(error, Unusable):
        return "", str(error), error.retryable
    if getattr(error, "body", None):
        return "the server reported an error", _detail(error), True
    if isinstance(error, JSONDecodeError):
        return "the server sent something that is not JSON", "", True
    if "Timeout" in kinds:
        return "the server did not answer in time", "", True
    if "Connect" in kinds or "TransportError" in kinds:
        return "the server is unreachable, or dropped the connection", _origin(error), True
    if "IncompleteStream" in kinds:
        return ENDED_EARLY, "", True
    return "", describe(error), bool(getattr(error, "is_retryable", False))


def refusal_words(error: Exception) -> str | None:
    """What a server said in refusing a request, if another request might pass. Search it, but never show it."""
    status, words = _status(error), _complaint(error)
    if status == 413:
        return f"Request too large. {words}"
    refused = (
        status in (400, 404, 415, 422)
        or (status == 500 and _REFUSED_BY_TEMPLATE.search(words))
        # OpenRouter's moderation answers so.
        or (status == 403 and "flagged" in words)
    )
    return words if refused and not _BAD_GENERATION.search(words) else None


def _complaint(error: Exception) -> str:
    """All that a server said of a request, which may hold the key."""
    return str(_without_echo(getattr(error, "body", None) or error))[:_COMPLAINT_LENGTH]


def _without_echo(body: object) -> object:
    """Servers that validate with pydantic repeat the refused `input`, whose words are not theirs."""
    if isinstance(body, dict):
        return {name: _without_echo(value) for name, value in body.items() if name != "input"}
    return [_without_echo(value) for value in body] if isinstance(body, list) else body


def _rejection(error: Exception, status: int) -> tuple[str, str, bool]:
    retryable, words = status in (408, 409, 429) or status >= 500, _complaint(error)
    if _NO_CREDIT.search(words):
        cause, retryable = "the account has no credit left", False
    elif _BAD_GENERATION.search(words):
        cause, retryable = "it wrote a tool call or JSON that is not valid", True
    elif status != 429 and re.search(_CONTEXT_FULL, words, re.IGNORECASE):
        cause, retryable = "the prompt is too long for its context; shorten it or set history_limit", False
    else:
        cause = _CAUSES.get(status, "the server failed" if status >= 500 else "the request was rejected")
    return f"{cause} (HTTP {status})", _detail(error), retryable


def _body(error: Exception) -> dict[str, object]:
    body = getattr(error, "body", None)
    if isinstance(body, list) and body:
        body = body[0]
    if isinstance(body, dict):
        body = body.get("error") or body
    return body if isinstance(body, dict) else {"message": body}


def _status(error: Exception) -> int | None:
    # An error inside a stream comes with HTTP 200, and tells its kind in its body.
    body = _body(error)
    for status in (
        getattr(error, "status_code", None),
        getattr(error, "code", None),
        body.get("code"),
        body.get("status_code"),
        _REQUEST_FAULTS.get(str(body.get("type"))),
        400 if _REFUSAL_CODE.search(str(body.get("code"))) else None,
    ):
        if isinstance(status, int) and 300 <= status < 600:
            return status
    return None


def _detail(error: Exception) -> str:
    body = _body(error)
    detail = str(body.get("message") or body.get("detail") or error)
    return "a web page came in place of a reply" if detail.lstrip().startswith("<") else detail


def _origin(error: BaseException) -> str:
    while error.__cause__ is not None and str(error.__cause__):
        error = error.__cause__
    return str(error) or type(error).__name__
