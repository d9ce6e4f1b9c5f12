"""Exports a store to a folder, and imports one."""

import hashlib
import heapq
import itertools
import json
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from operator import attrgetter
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from plait.decoding import decode
from plait.errors import InvalidArgument, StorageError, suggest
from plait.memory.backends.base import Connection
from plait.memory.engine import Engine
from plait.memory.export import markdown
from plait.memory.export.markdown import Block
from plait.memory.export.schema import ACTIVITY, Activity, ExportedEntry, ExportedStatement
from plait.memory.scope import Caller
from plait.memory.tables import activity, entries, origins
from plait.memory.tables.entries import EarlierText, Record, Vector
from plait.memory.tables.origins import CURRENT, Statement
from plait.types import explain

_BATCH = 256
_FILE_NAME = re.compile(r"(entries|activity)_(.*_)?[0-9a-f]{16}\.md")


def export(engine: Engine, caller: Caller | None, folder: Path) -> int:
    """Write what a caller sees, or with `None` the whole store, in place of an earlier export."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".") as staging, engine.backend.read() as db:
            count = 0
            for name, title, blocks in _files(db, caller):
                with open(Path(staging, name), "w", encoding="utf-8", newline="\n", opener=_private) as file:
                    for part in markdown.render(title, blocks):
                        file.write(part)
                        count += "\n<!-- plait-entry " in part
            earlier, written = _export_files(folder), os.listdir(staging)
            for name in written:
                os.replace(Path(staging, name), folder / name)
        # Otherwise an entry that was deleted since would come back with the next import.
        for path in set(earlier) - {folder / name for name in written}:
            path.unlink()
    except OSError as error:
        raise StorageError(f"The export to '{folder}' failed: {error.strerror}.") from error
    return count


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _files(db: Connection, caller: Caller | None) -> Iterator[tuple[str, str, Iterator[Block]]]:
    if caller is None:
        buckets = list(db.run("SELECT user_id, namespace FROM memory_buckets"))
        owners = list(db.run(" UNION ".join(f"SELECT user_id, owner FROM {t}" for t in activity.TABLES)))
    else:
        buckets = [(bucket.user_id, bucket.namespace) for bucket in entries.buckets(db, caller.view())]
        owners = [(caller.user, caller.agent)]
    for user, namespace in buckets:
        yield *_names("entries", user, namespace), _entries(db, user, namespace)
    # One file is written even for an empty store, so that the folder is known as an export.
    for user, agent in owners or [("", "")]:
        yield *_names("activity", user, agent), _activity(db, Caller(user, agent))


def _names(kind: str, user: str, part: str) -> tuple[str, str]:
    """A file's name and title. The hash keeps apart names that a file system would take for one."""
    words = [re.sub("[^a-z0-9]+", "-", text.lower()).strip("-")[:48] for text in (kind, user, part)]
    digest = hashlib.sha256(json.dumps([user, part]).encode()).hexdigest()[:16]
    title = ", ".join(filter(None, [kind.capitalize(), part, user and f"user {user}"]))
    return f"{'_'.join(filter(None, words))}_{digest}.md", title


def _entries(db: Connection, user: str, namespace: str) -> Iterator[Block]:
    after = 0
    while records := entries.in_bucket(
        db, user, namespace, "e.seq > ? ORDER BY e.seq LIMIT ?", after, _BATCH
    ):
        texts = entries.earlier_texts(db, records)
        said = origins.statements(db, list(texts))
        for record in records:
            history = [_version(text, said.get((record.seq, text.seq), [])) for text in texts[record.seq]]
            statements = [each._asdict() for each in said.get((record.seq, CURRENT), [])]
            fields = asdict(record) | {"history": history or None, "statements": statements or None}
            fields = {name: fields[name] for name in ExportedEntry.model_fields if fields[name] is not None}
            del fields["content"]
            heading = record.title or record.created_at[:19].replace("T", " ")
            yield Block("entry", fields, record.content, heading)
        after = records[-1].seq


def _version(text: EarlierText, statements: list[Statement]) -> dict[str, Any]:
    fields = text._asdict() | {"statements": [each._asdict() for each in statements]}
    return {name: value for name, value in fields.items() if name != "seq" and value not in (None, [])}


def _activity(db: Connection, caller: Caller) -> Iterator[Block]:
    for kind, model in ACTIVITY.items():
        columns = list(model.model_fields)
        for row in activity.caller_rows(
            db, caller, model.table, ", ".join(columns), f"ORDER BY {model.order}"
        ):
            fields = {name: value for name, value in zip(columns, row, strict=True) if value is not None}
            text = fields.pop(model.quoted, "")
            yield Block(kind, fields, text, f"{kind.capitalize()} {fields[model.label]}")


def _export_files(folder: Path) -> list[Path]:
    """The files of an export, by their first line or their name: one that was emptied must be noticed."""
    found = []
    for path in sorted(folder.glob("*.md")):
        if path.is_file():
            with path.open("rb") as file:
                # This reads the first line in every encoding that `decode` knows.
                start = re.sub(rb"[^!-~ ]", b"", file.read(256))
            if markdown.is_export(start.decode()) or _FILE_NAME.fullmatch(path.name):
                found.append(path)
    return found


def import_from(engine: Engine, path: Path) -> int:
    """Add what the store lacks. Every file is checked before anything is written."""
    try:
        files = [_load(file) for file in (_export_files(path) if path.is_dir() else [path])]
    except OSError as error:
        raise InvalidArgument(f"'{error.filename}' can't be imported: {error.strerror}.") from error
    if not files:
        raise InvalidArgument(f"'{path}' holds no export. To add a folder of notes, use index.")
    by_file = [[item for item in items if isinstance(item, ExportedEntry)] for items in files]
    ordered, count = heapq.merge(*by_file, key=attrgetter("created_at")), 0
    while batch := list(itertools.islice(ordered, _BATCH)):
        count += _import_entries(engine, batch)
    others = (item for items in files for item in items if isinstance(item, Activity))
    while rows := list(itertools.islice(others, _BATCH)):
        with engine.write_transaction(None) as db:
            for row in rows:
                db.insert(row.table, row.model_dump(), "ON CONFLICT DO NOTHING")
    return count


def _load(file: Path) -> list[ExportedEntry | Activity]:
    try:
        text = decode(file.read_bytes())
        if not markdown.is_export(text):
            raise InvalidArgument("it is no export, or has lost its first line. To add notes, use index")
        return [_validated(block) for block in markdown.parse(text)]
    except InvalidArgument as error:
        raise InvalidArgument(f"Nothing was imported. In '{file}': {str(error).rstrip('.')}.") from None


def _validated(block: Block) -> ExportedEntry | Activity:
    models: dict[str, type[ExportedEntry | Activity]] = {"entry": ExportedEntry, **ACTIVITY}
    if not (model := models.get(block.kind)):
        raise InvalidArgument(
            f"line {block.line} has a record of no known kind. {suggest(block.kind, models)}"
        )
    try:
        return model.model_validate(block.fields | ({model.quoted: block.text} if block.text else {}))
    except ValidationError as error:
        raise InvalidArgument(f"the record on line {block.line} is not valid ({explain(error)})") from None


def _import_entries(engine: Engine, batch: list[ExportedEntry]) -> int:
    pairs = [(Record(**item.model_dump(exclude={"history", "statements"})), item) for item in batch]
    with engine.backend.read() as db:
        pairs = [pair for pair in pairs if not _exists(db, pair[0])]
    vectors, count = engine.embed([record.text for record, _ in pairs]), 0
    with engine.write_transaction(None) as db:
        for (record, item), vector in zip(pairs, vectors, strict=True):
            if not _exists(db, record):
                _insert(db, record, vector, item)
                count += 1
    return count


def _insert(db: Connection, record: Record, vector: Vector | None, item: ExportedEntry) -> None:
    entries.insert(db, record, vector)
    origins.add(db, record.seq, _statements(item.statements))
    for version in item.history:
        seq = entries.keep_version(db, record, EarlierText(**version.model_dump(exclude={"statements"})))
        origins.add(db, record.seq, _statements(version.statements), seq)


def _statements(exported: list[ExportedStatement]) -> list[Statement]:
    return [Statement(**each.model_dump()) for each in exported]


def _exists(db: Connection, record: Record) -> bool:
    sql = """SELECT 1 FROM memory_entries WHERE id = ? UNION ALL
        SELECT 1 FROM memory_entries e JOIN memory_buckets b ON b.seq = e.bucket
        WHERE b.user_id = ? AND b.namespace = ? AND e.key = ?"""
    if db.one(sql, record.id, record.user_id, record.namespace, record.key):
        return True
    return bool(record.note_key and entries.beside(db, record, "e.note_key = ?", record.note_key))
