"""Where Temporal is, and how to log in to it."""

import re
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

from plait.errors import InvalidArgument, Unavailable

_ADDRESS = re.compile(r"(\[[0-9A-Fa-f:]+\]|[A-Za-z0-9._-]+):([0-9]{1,5})")


class NoWorker(Unavailable):
    """Workers are up, and none of them can run the session."""


@dataclass(frozen=True, slots=True)
class TemporalConfig:
    """A Temporal server at `address`, which is `host:port`. Each app needs a `task_queue` of its own.

    TLS is on with `tls`, an `api_key` or any `tls_*` setting. The files are in PEM format: `tls_ca` is
    the authority that signed the server's certificate, and `tls_cert` and `tls_key` identify this client.
    """

    address: str
    _: KW_ONLY
    namespace: str = "default"
    task_queue: str = "plait"
    api_key: str | None = field(default=None, repr=False)
    tls: bool = False
    tls_ca: str | Path | None = None
    tls_cert: str | Path | None = None
    tls_key: str | Path | None = None
    tls_server_name: str | None = None

    def __post_init__(self) -> None:
        match = _ADDRESS.fullmatch(str(self.address))
        if not (match and 0 < int(match[2]) < 65536):
            raise InvalidArgument("Temporal's address must be HOST:PORT, such as localhost:7233.")
        for name, value in ("namespace", self.namespace), ("task queue", self.task_queue):
            if not (isinstance(value, str) and value.strip() and value.isprintable() and len(value) <= 200):
                raise InvalidArgument(f"Temporal's {name} must be 1 to 200 printable characters.")
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise InvalidArgument("Temporal's API key must be ASCII, without spaces or line breaks.")
        if (self.tls_cert is None) != (self.tls_key is None):
            raise InvalidArgument("A client certificate for Temporal and its key go together. Give both.")


def as_config(temporal: "str | TemporalConfig") -> TemporalConfig:
    return temporal if isinstance(temporal, TemporalConfig) else TemporalConfig(temporal)
