"""Signals: records of a session that anyone may add, and that its run takes, each once and in order."""

import json
from typing import Any, NamedTuple

from plait import clock
from plait.errors import InvalidArgument, Overloaded
from plait.events import new_id
from plait.jsonable import exact_json
from plait.limits import MAX_SIGNAL_BYTES, MAX_UNREAD_SIGNALS
from plait.runtime.run import Run
from plait.schemas import Mismatch, Schema
from plait.sessions.blobs import digest
from plait.sessions.head import Head, check_id
from plait.sessions.leases import not_found
from plait.sessions.marks import DUE
from plait.sessions.writer import SessionWriter
from plait.storage.base import SessionKey, Storage

# A record is named PREFIX, its signal's name, when it was sent in microseconds, and its idempotency key.
PREFIX = "s/"
_RECEIPTS = "signalled/"


class Signal(NamedTuple):
    record: str
    data: Any


def prefix_of(name: str) -> str:
    return f"{PREFIX}{digest(name)}/"


async def send(storage: Storage, key: SessionKey, name: str, data: Any, idempotency_key: str | None) -> None:
    """Store a signal, unless one with this name and idempotency key is unread or has been used."""
    check_id("A signal's name", name)
    if idempotency_key is not None:
        check_id("The idempotency key", idempotency_key)
    try:
        text = json.dumps(data := exact_json(data))
    except ValueError as error:
        raise InvalidArgument(f"A signal's data must be convertible to JSON: {error}") from None
    if len(text) > MAX_SIGNAL_BYTES:
        raise InvalidArgument(f"A signal's data may be at most {MAX_SIGNAL_BYTES >> 20} MiB of JSON.")
    row = await storage.read(key)
    if row is None:
        raise not_found(key)
    unique = digest(json.dumps([name, idempotency_key or new_id()]))
    # The unread ones first: a signal becomes a receipt, and never the reverse.
    unread = await storage.names(key, PREFIX)
    if any(record.endswith(unique) for record in unread) or await storage.get(key, [_RECEIPTS + unique]):
        return
    if len(unread) >= MAX_UNREAD_SIGNALS:
        raise Overloaded(
            f"Session {key.session_id!r} has {MAX_UNREAD_SIGNALS} unread signals, and takes no more."
        )
    _check_schema(Head.load(row.head), name, data)
    # After those that are there, whatever this machine's clock says.
    sent = max([int(clock.now() * 1e6), *(_sent_at(record) + 1 for record in unread)])
    if not await storage.amend(key, f"{prefix_of(name)}{sent:020}/{unique}", text.encode(), (DUE, 0.0)):
        raise not_found(key)


def _check_schema(head: Head, name: str, data: Any) -> None:
    """Refuse data that fits none of the waits for this signal. One that comes early is checked when it is read."""
    problem = None
    for wait in head.open_interrupts():
        if wait.signal == name:
            try:
                Schema(wait.response_schema or {}).validate(data)
                return
            except Mismatch as error:
                problem = error
    if problem:
        raise InvalidArgument(
            f"The signal {name!r} doesn't fit its schema, and the run keeps waiting: {problem}"
        )


async def claim(run: Run, name: str, sent_by: float | None) -> Signal | None:
    """The oldest unread signal of this name that no other wait of this run has, if it was sent in time."""
    storage, key = run.writer.storage, run.key
    for record in await storage.names(key, prefix_of(name)):
        if sent_by is not None and _sent_at(record) > sent_by * 1e6:
            break
        receipt = _receipt(record)
        found = await storage.get(key, [record, receipt])
        if receipt in found:
            # Two senders stored it at once.
            run.writer.delete([record])
        elif record in found and run.claim(receipt):
            return Signal(record, json.loads(found[record]))
    return None


def consume(writer: SessionWriter, signal: Signal) -> None:
    """Have the next commit mark a signal as used."""
    writer.delete([signal.record])
    writer.unmark([signal.record])
    writer.put(_receipt(signal.record), b"")


def _sent_at(record: str) -> int:
    return int(record.split("/")[2])


def _receipt(record: str) -> str:
    return _RECEIPTS + record.rpartition("/")[2]
