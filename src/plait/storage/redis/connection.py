"""The operations on sessions, each as one call of `sessions.lua`."""

import logging
import struct
from collections.abc import Collection, Iterator, Sequence
from importlib.resources import files
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from plait.database.address import Address
from plait.database.base import Database, Fault
from plait.errors import InvalidArgument
from plait.storage.base import NEW, Lease, Query, SessionKey
from plait.storage.cursors import MarkPosition, Position
from plait.storage.driver import Commit, Driver, StoredRow, microseconds, prefix_end

VERSION = 2
_VERSION_KEY = "plait:version"
_SCRIPT = files("plait.storage.redis").joinpath("sessions.lua").read_text("utf-8")
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_password", "ssl_cert_reqs")
_SIGN_BIT, _ALL_BITS = 2**63, 2**64 - 1
_FAULTS = {
    "maxmemory": Fault.FULL,
    "No space left": Fault.FULL,
    "MISCONF": Fault.UNWRITABLE,
    "read only replica": Fault.UNWRITABLE,
    "BUSY": Fault.UNREACHABLE,
    "WRONGTYPE": Fault.DAMAGED,
    "DB index": Fault.MISSING,
}

_log = logging.getLogger("plait.storage")


class _Connection:
    def __init__(self, client: Any, scope: str) -> None:
        self._client = client
        self._script = client.register_script(_SCRIPT)
        self._scope = scope
        self._subscriber = client.pubsub()
        self._topics: set[str] = set()
        self._early: list[Any] = []

    def _call(self, *arguments: object) -> Any:
        return self._script(args=arguments)

    def acquire(self, key: SessionKey, token: str, seconds: float, create: bool) -> StoredRow | None:
        row = self._call("acquire", *key, token, microseconds(seconds), NEW if create else "")
        return StoredRow._make(row) if row else None

    def write(self, commits: Sequence[Commit]) -> list[bool]:
        arguments: list[object] = []
        for commit in commits:
            lease, batch = commit.lease, commit.batch
            changes: dict[str, object] = {"stamp": commit.stamp, "revision": lease.revision + 1}
            if batch.head is not None:
                changes["head"] = batch.head
            if batch.release:
                changes |= {"token": "", "lease_until": 0}
            arguments += lease.row_id, lease.token, lease.revision, microseconds(lease.seconds)
            for values in (
                [item for change in changes.items() for item in change],
                [] if batch.status is None else [batch.status, int(batch.waiting)],
                [end for prefix in batch.delete_prefixes for end in (prefix, prefix_end(prefix))],
                batch.deletes,
                [item for record in batch.puts.items() for item in record],
                batch.events,
                [item for name, mark in batch.marks.items() for item in (name, _encode_mark(mark))],
            ):
                arguments += len(values), *values
        return [bool(applied) for applied in self._call("write", *arguments)]

    def stamps(self, lease: Lease) -> Collection[int]:
        return [int(stamp) for stamp in self._call("stamps", lease.row_id) if stamp]

    def release(self, key: SessionKey, token: str) -> bool:
        return bool(self._call("release", *key, token))

    def amend(self, key: SessionKey, name: str, data: bytes | None, mark: tuple[str, float] | None) -> bool:
        return bool(self._call("amend", *key, name, _encode_mark(mark), *([] if data is None else [data])))

    def request_cancel(self, key: SessionKey) -> bool:
        return bool(self._call("request_cancel", *key))

    def cancel_requested(self, row_ids: Sequence[int]) -> Collection[str]:
        return {token.decode() for token in self._call("cancel_requested", *row_ids)}

    def read(self, key: SessionKey) -> StoredRow | None:
        row = self._call("read", *key)
        return StoredRow._make(row) if row else None

    def events(self, key: SessionKey, after: int, last: int) -> list[bytes]:
        return list(self._call("events", *key, after, last - 1))

    def get(self, key: SessionKey, names: Sequence[str]) -> dict[str, bytes]:
        return {name.decode(): data for name, data in self._call("get", *key, *names)}

    def scan(self, key: SessionKey, prefix: str) -> dict[str, bytes]:
        return {name.decode(): data for name, data in self._call("scan", *key, prefix, prefix_end(prefix))}

    def names(self, key: SessionKey, prefix: str) -> list[str]:
        return [name.decode() for name in self._call("names", *key, prefix, prefix_end(prefix))]

    def find(self, query: Query, below: Position, limit: int) -> list[StoredRow]:
        filters = [
            "" if value is None else f"={value}" for value in (query.app_name, query.user_id, query.status)
        ]
        return list(
            map(StoredRow._make, self._call("find", *filters, int(query.waiting_only), *below, limit))
        )

    def marked(
        self, app_name: str, index: str, after: MarkPosition, until: float, limit: int
    ) -> list[tuple[MarkPosition, SessionKey]]:
        start = _sortable(after.at), max(after.row_id, 0), after.name
        rows = self._call("marked", app_name, index, *start, _sortable(until), limit)
        return [
            (
                MarkPosition(_number(at), row, name.decode()),
                SessionKey(app_name, user.decode(), session.decode()),
            )
            for at, row, name, user, session in rows
        ]

    def marks(self, key: SessionKey) -> dict[str, tuple[str, float]]:
        flat = self._call("marks", *key)
        pairs = zip(flat[::2], flat[1::2], strict=True)
        return {name.decode(): (mark[16:].decode(), _number(mark[:16])) for name, mark in pairs}

    def delete(self, key: SessionKey) -> None:
        self._call("delete", *key)

    def compact(self) -> None:
        """Memory is freed at deletion, and the server rewrites its own files."""

    def publish(self, topic: str, payload: bytes) -> None:
        self._client.publish(self._scope + topic, payload)

    def subscribe(self, topics: set[str]) -> None:
        for topic in topics ^ self._topics:
            change = self._subscriber.subscribe if topic in topics else self._subscriber.unsubscribe
            change(self._scope + topic)
            while (reply := self._reply())["type"] == "message":
                self._early.append(reply)
        self._topics = topics

    def _reply(self) -> Any:
        return self._subscriber.handle_message(self._subscriber.connection.read_response())

    def receive(self, seconds: float) -> Iterator[tuple[str, bytes]]:
        messages, self._early = self._early, []
        if not messages and self._topics and (message := self._subscriber.get_message(timeout=seconds)):
            messages = [message]
        for message in messages:
            yield message["channel"].decode().removeprefix(self._scope), message["data"]

    def close(self) -> None:
        self._subscriber.close()
        self._client.close()


def _encode_mark(mark: tuple[str, float] | None) -> str:
    return _sortable(mark[1]) + mark[0] if mark else ""


def _sortable(number: float) -> str:
    """Sixteen hex digits that sort as the numbers do. Adding 0.0 turns -0.0 into 0.0."""
    bits = int.from_bytes(struct.pack(">d", number + 0.0))
    return f"{bits ^ (_ALL_BITS if bits & _SIGN_BIT else _SIGN_BIT):016x}"


def _number(sortable: bytes) -> float:
    bits = int(sortable, 16)
    return float(struct.unpack(">d", (bits ^ (_SIGN_BIT if bits & _SIGN_BIT else _ALL_BITS)).to_bytes(8))[0])


class _RedisDatabase(Database):
    product = "Redis"

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self._checked = False
        tls, unix = address.kind == "rediss", address.kind == "unix"
        address.refuse_options_except(["db", *(_TLS_OPTIONS if tls else ())])
        number = address.options.get("db", None if unix else address.database) or "0"
        if not number.isdecimal():
            raise InvalidArgument("A Redis database is a number, as in redis://localhost:6379/0.")
        self._options: dict[str, Any] = {
            **address.options,
            "host": address.host or "localhost",
            "port": address.port or 6379,
            "unix_socket_path": f"/{address.database}" if unix else None,
            "db": int(number),
            "username": address.user or None,
            "password": address.password,
            "ssl": tls,
            "protocol": 2,
            "socket_keepalive": True,
            "socket_timeout": address.silence_seconds,
            "socket_connect_timeout": address.reconnect_seconds,
        }

    def open(self) -> _Connection:
        # Reconnecting is the pool's job.
        client: Any = redis.Redis(retry=Retry(NoBackoff(), 0), **self._options)
        try:
            if (version := client.get(_VERSION_KEY)) is None and self.may_migrate:
                client.set(_VERSION_KEY, VERSION, nx=True)
            self.refuse_if_newer(int(version or VERSION), VERSION)
            while self.may_migrate and int(version or VERSION) < VERSION:
                version = client.register_script(_SCRIPT)(args=["migrate", _encode_mark(("due", 0))])
            self._warn_if_not_durable(client)
        except BaseException:
            client.close()
            raise
        # Channels span all of a server's databases.
        return _Connection(client, f"plait:{self._options['db']}:")

    def _warn_if_not_durable(self, client: Any) -> None:
        if self._checked:
            return
        self._checked = True
        try:
            info = client.info()
        except redis.ResponseError:  # This user may not run INFO.
            return
        if info.get("aof_enabled") == 0:
            _log.warning("%s has appendonly off, so a restart of the server loses runs.", self)
        if info.get("maxmemory") and str(info.get("maxmemory_policy")).startswith("allkeys"):
            _log.warning("%s may evict parts of sessions. Set maxmemory-policy to noeviction.", self)

    def diagnose(self, error: Exception) -> Fault:
        if isinstance(error, redis.AuthenticationError | redis.exceptions.NoPermissionError):
            return Fault.DENIED
        if isinstance(error, redis.ConnectionError | redis.TimeoutError):
            return Fault.UNREACHABLE
        return next((fault for words, fault in _FAULTS.items() if words in str(error)), Fault.OTHER)


def redis_driver(address: Address) -> Driver[_Connection]:
    database = _RedisDatabase(address)
    return Driver(database, database.open)
