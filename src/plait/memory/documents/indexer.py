"""Adds, updates and removes entries so that they match the chunks of a folder's files."""

import os
import stat
from collections import defaultdict
from collections.abc import Container, Iterable
from functools import cached_property
from pathlib import Path

from plait.errors import InvalidArgument
from plait.memory import checks
from plait.memory.backends.base import Connection
from plait.memory.documents.chunking import Chunk, chunks, page_of
from plait.memory.documents.document import Document, Unreadable
from plait.memory.documents.reading import SUFFIXES, read
from plait.memory.engine import Engine
from plait.memory.results import IndexReport, Skipped
from plait.memory.scope import Caller, agent_of
from plait.memory.tables import entries
from plait.memory.tables.entries import Record

_PAGES_SHOWN = 20


class Indexer:
    """One pass over a path: `scan`, then `index` for each file, then `finish`."""

    def __init__(self, engine: Engine, caller: Caller, namespace: str, force_unsafe: bool) -> None:
        if agent_of(namespace) is not None and not caller.view_of(namespace):
            raise InvalidArgument(f"Agent {caller.agent!r} can't index into {namespace!r}, which is private.")
        self._engine = engine
        self._caller = caller
        self._namespace = namespace
        self._force_unsafe = force_unsafe
        self._report = IndexReport(files=0, added=0, unchanged=0, removed=0, skipped=[])
        self._vanished: list[str] = []
        # The chunks of files that are gone, by their content. A file that moved takes them over.
        self._orphans: dict[str, list[Record]] = {}
        self._root: Path | None = None

    def scan(self, path: Path, recursive: bool) -> list[Path]:
        root = self._root = Path(os.path.realpath(path))
        name = checks.text(str(root), "The path", checks.MAX_PATH)
        folder = name.rstrip(os.sep) + os.sep
        with self._engine.backend.read() as db:
            stored = self._stored(
                db, "(e.source = ? OR substr(e.source, 1, ?) = ?)", name, len(folder), folder
            )
        sources = {str(record.source) for record in stored}
        self._vanished = [source for source in sources if _is_gone(source) or _is_behind_link(source, root)]
        gone = set(self._vanished)
        self._orphans = _by_content(record for record in stored if record.source in gone)
        if _is_gone(name) and not os.path.isdir(root):
            if not stored:
                raise InvalidArgument(f"There is no file or folder '{path}' to index.")
            return []
        return self._walk(root, recursive) if os.path.isdir(root) else [root]

    def index(self, file: Path) -> None:
        try:
            source = checks.text(str(file), "Its path", checks.MAX_PATH)
            document = read(file, named_alone=file == self._root)
            self._check_credentials(document)
        except OSError as error:
            # Its old chunks stay, since the error may be temporary.
            self._skip(file, f"It can't be read: {error.strerror}.")
        except Unreadable as error:
            self._skip(file, str(error))
        except InvalidArgument as error:
            self._skip(file, str(error))
            if not checks.UNSTORABLE.search(str(file)):
                self._reconcile(str(file), [])
        else:
            self._report["files"] += 1
            self._reconcile(source, chunks(document), document.unread_pages)
            self._report_unread(file, document.unread_pages)

    def finish(self) -> IndexReport:
        for source in self._vanished:
            self._reconcile(source, [])
        return self._report

    def _walk(self, root: Path, recursive: bool) -> list[Path]:
        def unreadable(error: OSError) -> None:
            self._skip(error.filename, f"It can't be read: {error.strerror}.")

        files = []
        for folder, subfolders, names in os.walk(root, onerror=unreadable):
            subfolders[:] = sorted(
                name for name in subfolders if recursive and name[0] != "." and name != "node_modules"
            )
            for path in (
                Path(folder, name) for name in [*subfolders, *sorted(names)] if not _is_hidden(name)
            ):
                if os.path.islink(path) and not Path(os.path.realpath(path)).is_relative_to(root):
                    self._skip(path, "It is a link that leads out of the folder.")
                elif path.name in subfolders:
                    continue
                elif path.suffix.lower() in SUFFIXES:
                    files.append(path)
                else:
                    self._skip(path, "Its name is not that of a PDF, DOCX, HTML, Markdown or text file.")
        return files

    def _check_credentials(self, document: Document) -> None:
        texts = [*document.names, document.preface, *document.tags, *(part.text for part in document.parts)]
        text = checks.UNSTORABLE.sub("", "\n".join(texts))
        if text.strip():
            checks.safe_text(text, "It", self._force_unsafe, len(text))

    def _report_unread(self, file: Path, causes: dict[int, str]) -> None:
        for cause in dict.fromkeys(causes.values()):
            pages = [str(page) for page in causes if causes[page] == cause]
            shown = ", ".join(pages[:_PAGES_SHOWN]) + (" and more" if pages[_PAGES_SHOWN:] else "")
            subject = f"pages {shown} have" if pages[1:] else f"page {shown} has"
            self._skip(file, f"The rest was indexed, but {subject} {cause}.")

    def _reconcile(self, source: str, found: list[Chunk], unread_pages: Container[int | None] = ()) -> None:
        """Make a file's entries match its chunks. One whose content is still there keeps its id."""
        wanted = [
            Record(
                user_id=self._caller.user,
                namespace=self._namespace,
                author=self._caller.agent or None,
                source=source,
                **chunk._asdict(),
            )
            for chunk in found
        ]
        with self._engine.backend.read() as db:
            stored = self._stored(db, "e.source = ?", source)
        if sorted(map(_state, stored)) == sorted(map(_state, wanted)):
            self._report["unchanged"] += len(wanted)
            return
        if not stored:
            copies = self._moved_candidates[_contents(wanted)]
            for record in copies.pop() if copies else ():
                self._orphans.setdefault(record.content, []).append(record)
        orphans = [old for content in set(_contents(wanted)) for old in self._orphans.get(content, ())]
        known = {record.text for record in (*stored, *orphans)}
        texts = [record.text for record in wanted if record.text not in known]
        vectors = dict(zip(texts, self._engine.embed(texts), strict=True))
        with self._engine.write_transaction(self._caller.user) as db:
            # Read again under the lock: another process may be indexing the same folder.
            spare = _by_content(self._stored(db, "e.source = ?", source))
            # Chunks whose title is unchanged too choose first, so that they keep their vectors.
            for record in sorted(wanted, key=lambda record: record.text not in known):
                old = _take(spare, record) or self._claim_orphan(db, record)
                if old is None:
                    entries.insert(db, record, vectors.get(record.text))
                elif _state(old) != _state(record):
                    place = {
                        "source": source,
                        "title": record.title,
                        "line": record.line,
                        "tags": record.tags,
                    }
                    entries.rewrite(db, old, vectors.get(record.text), **place)
                self._report["unchanged" if old else "added"] += 1
            for old in (record for records in spare.values() for record in records):
                if page_of(source, old.title) not in unread_pages:
                    self._report["removed"] += entries.remove(db, old.bucket, "seq = ?", old.seq)

    @cached_property
    def _moved_candidates(self) -> dict[tuple[str, ...], list[list[Record]]]:
        """The chunks of missing files that were indexed from outside this path, keyed by their contents.

        Such a file may exist on another machine, so only a new file with the same contents counts as its move.
        """
        files = defaultdict(list)
        with self._engine.backend.read() as db:
            sources = set(entries.sources(db, self._caller.user, self._namespace)) - set(self._vanished)
            for source in filter(_is_gone, sorted(sources)):
                records = self._stored(db, "e.source = ?", source)
                files[_contents(records)].append(records)
        return files

    def _claim_orphan(self, db: Connection, wanted: Record) -> Record | None:
        if not (orphan := _take(self._orphans, wanted)):
            return None
        current = self._stored(db, "e.seq = ? AND e.source = ?", orphan.seq, orphan.source)
        return next((record for record in current if record.content == wanted.content), None)

    def _stored(self, db: Connection, where: str, *parameters: object) -> list[Record]:
        return entries.in_bucket(db, self._caller.user, self._namespace, where, *parameters)

    def _skip(self, path: Path | str, reason: str) -> None:
        self._report["skipped"].append(Skipped(path=checks.UNSTORABLE.sub("?", str(path)), reason=reason))


def _state(record: Record) -> tuple[int, str, str | None, list[str]]:
    return record.line or 0, record.text, record.source, record.tags


def _contents(records: Iterable[Record]) -> tuple[str, ...]:
    return tuple(sorted(record.content for record in records))


def _by_content(records: Iterable[Record]) -> dict[str, list[Record]]:
    groups = defaultdict(list)
    for record in sorted(records, key=_state):
        groups[record.content].append(record)
    return groups


def _take(groups: dict[str, list[Record]], wanted: Record) -> Record | None:
    """Remove and return an entry with the wanted content, and with its title too if there is one."""
    if not (group := groups.get(wanted.content)):
        return None
    return group.pop(next((n for n, record in enumerate(group) if record.title == wanted.title), 0))


def _is_hidden(name: str) -> bool:
    # Word keeps a hidden "~$" file beside a document that is open.
    return name.startswith(".") or (name.startswith("~$") and name.endswith(".docx"))


def _is_gone(path: str) -> bool:
    """Whether the file certainly doesn't exist. One in an unreadable folder may still exist."""
    try:
        return stat.S_ISDIR(os.stat(path).st_mode)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)


def _is_behind_link(source: str, root: Path) -> bool:
    """Whether a link that a walk of `root` doesn't follow has taken the place of a file or its folder."""
    folder = os.path.dirname(source)
    return os.path.realpath(folder) != folder or not Path(os.path.realpath(source)).is_relative_to(root)
