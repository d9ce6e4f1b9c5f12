"""Takes back what one conversation wrote to memory."""

from plait.memory.backends.base import Connection
from plait.memory.scope import View
from plait.memory.tables import entries, origins
from plait.memory.tables.entries import Record
from plait.memory.tables.origins import CURRENT


def forget_conversation(db: Connection, user: str, app_name: str, session_id: str) -> int:
    """Remove each text that only this conversation said. Returns how many entries it had a part in."""
    # An item that has expired is hidden from the reads below, and would keep its text.
    entries.delete_expired(db, "b.user_id = ?", user)
    withdrawn = origins.withdraw(db, user, app_name, session_id)
    for (seq, namespace), versions in withdrawn.items():
        for record in entries.by_seq(db, View(user, (namespace,)), [seq]):
            _take_back(db, record, versions)
    return len(withdrawn)


def _take_back(db: Connection, record: Record, versions: set[int]) -> None:
    """`versions` are the texts of the entry that have just lost a statement."""
    remaining = origins.statements(db, [record.seq])
    dates = {version: max(each.said_at for each in said) for (_, version), said in remaining.items()}
    for version in versions - dates.keys() - {CURRENT}:
        entries.drop_version(db, version)
    if CURRENT not in versions:
        return
    if CURRENT in dates:
        entries.rewrite(db, record, updated_at=dates[CURRENT])
    elif history := entries.earlier_texts(db, [record])[record.seq]:
        last = history[-1]
        entries.drop_version(db, last.seq)
        origins.move(db, record.seq, last.seq, CURRENT)
        fields = {"updated_at": record.created_at, **(last.fields or {})}
        fields["updated_at"] = dates.get(last.seq, fields["updated_at"])
        # The next search embeds the restored text, so forgetting needs no embedder.
        entries.rewrite(db, record, content=last.content, value=None, ttl=None, expires_at=None, **fields)
    else:
        entries.remove(db, record.bucket, "seq = ?", record.seq)
