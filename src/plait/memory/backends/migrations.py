"""The schema, as a list of migrations. Add to its end; never change one that was released.

A name in braces is filled from the backend's dialect.
"""

VERSION_TABLE = "memory_migrations"
_ENTRY = "entry {integer} NOT NULL REFERENCES memory_entries ON DELETE CASCADE"

MIGRATIONS: list[list[str]] = [
    [
        # A bucket's `revision` rises with each write, and is copied to the entry that was written.
        """CREATE TABLE memory_buckets (
            seq {serial}, user_id {name} NOT NULL, namespace {name} NOT NULL,
            revision {integer} NOT NULL, size {integer} NOT NULL, UNIQUE (user_id, namespace))""",
        """CREATE TABLE memory_entries (
            seq {serial}, id {name} NOT NULL UNIQUE,
            bucket {integer} NOT NULL REFERENCES memory_buckets ON DELETE CASCADE,
            revision {integer} NOT NULL, length {integer} NOT NULL, digest {name}, key {name} NOT NULL,
            session_id TEXT, author TEXT, source {name}, line {integer}, ttl {real}, expires_at {real},
            created_at TEXT NOT NULL, updated_at TEXT NOT NULL,
            title TEXT, tags TEXT NOT NULL, content TEXT NOT NULL, value TEXT, UNIQUE (bucket, key))""",
        "CREATE INDEX memory_entries_order ON memory_entries (bucket, seq)",
        "CREATE INDEX memory_entries_changes ON memory_entries (bucket, revision)",
        "CREATE INDEX memory_entries_twins ON memory_entries (bucket, digest) WHERE digest IS NOT NULL",
        "CREATE INDEX memory_entries_sources ON memory_entries (bucket, source) WHERE source IS NOT NULL",
        """CREATE INDEX memory_entries_expiry ON memory_entries (bucket, expires_at)
            WHERE expires_at IS NOT NULL""",
        f"""CREATE TABLE memory_tags (
            {_ENTRY}, bucket {{integer}} NOT NULL, tag {{name}} NOT NULL, PRIMARY KEY (entry, tag))""",
        "CREATE INDEX memory_tags_entries ON memory_tags (bucket, tag, entry)",
        f"""CREATE TABLE memory_versions (
            seq {{serial}}, {_ENTRY}, content TEXT NOT NULL, replaced_at TEXT NOT NULL, replaced_by TEXT)""",
        "CREATE INDEX memory_versions_entry ON memory_versions (entry)",
        "{terms_table}",
        "{terms_index}",
        "{backend_setup}",
        "CREATE TABLE memory_embedders (seq {serial}, name TEXT NOT NULL, probe TEXT NOT NULL)",
        f"""CREATE TABLE memory_vectors (
            {_ENTRY}, embedder {{integer}} NOT NULL, vector {{vector}} NOT NULL,
            PRIMARY KEY (entry, embedder))""",
        # `owner` is the agent that was bound, and may read the row.
        """CREATE TABLE memory_sessions (
            seq {serial}, id {name} NOT NULL UNIQUE, user_id {name} NOT NULL, owner {name} NOT NULL,
            agent_id TEXT NOT NULL, namespace TEXT NOT NULL, started_at TEXT NOT NULL, ended_at TEXT,
            summary TEXT)""",
        "CREATE INDEX memory_sessions_owner ON memory_sessions (user_id, owner, seq)",
        """CREATE TABLE memory_events (
            seq {serial}, id {name} NOT NULL UNIQUE, user_id {name} NOT NULL, owner {name} NOT NULL,
            session_id {name}, event_type TEXT NOT NULL, created_at TEXT NOT NULL, content TEXT NOT NULL)""",
        "CREATE INDEX memory_events_owner ON memory_events (user_id, owner, seq)",
        "CREATE INDEX memory_events_session ON memory_events (user_id, owner, session_id, seq)",
        """CREATE TABLE memory_scratch (
            user_id {name} NOT NULL, owner {name} NOT NULL, key {name} NOT NULL, expires_at {real},
            value TEXT NOT NULL, PRIMARY KEY (user_id, owner, key))""",
        """CREATE INDEX memory_scratch_expiry ON memory_scratch (user_id, expires_at)
            WHERE expires_at IS NOT NULL""",
        """CREATE TABLE memory_receipts (
            user_id {name} NOT NULL, owner {name} NOT NULL, key {name} NOT NULL, result TEXT NOT NULL,
            PRIMARY KEY (user_id, owner, key))""",
    ],
    [
        # One row that counts erasures. It doesn't say whose they were.
        "CREATE TABLE memory_erasures (id {integer} PRIMARY KEY, total {integer} NOT NULL)",
        "INSERT INTO memory_erasures VALUES (1, 0)",
    ],
    [
        # `signs` has a bit for each number of each word's vector. `opening` is the entry's first term.
        """CREATE TABLE memory_word_vectors (
            entry {integer} NOT NULL, embedder {integer} NOT NULL, opening TEXT NOT NULL,
            signs {bytes} NOT NULL, PRIMARY KEY (entry, embedder),
            FOREIGN KEY (entry, embedder) REFERENCES memory_vectors ON DELETE CASCADE)""",
        # Entries up to this `seq` were indexed without their symbols. Searches index them again.
        "ALTER TABLE memory_buckets ADD COLUMN stale_terms {integer} NOT NULL DEFAULT 0",
        """UPDATE memory_buckets SET stale_terms =
            (SELECT coalesce(max(e.seq), 0) FROM memory_entries e WHERE e.bucket = memory_buckets.seq)""",
    ],
    [
        # The key that `add` takes. `key` is a LangGraph item's.
        "ALTER TABLE memory_entries ADD COLUMN note_key {name}",
        """CREATE UNIQUE INDEX memory_entries_note_keys ON memory_entries (bucket, note_key)
            WHERE note_key IS NOT NULL""",
        # What else is restored with a version's text, as JSON.
        "ALTER TABLE memory_versions ADD COLUMN fields TEXT",
        f"""CREATE TABLE memory_origins (
            seq {{serial}}, {_ENTRY}, version {{integer}} NOT NULL, app_name {{name}} NOT NULL,
            session_id {{name}} NOT NULL, said_at TEXT NOT NULL, origin TEXT,
            UNIQUE (entry, version, app_name, session_id))""",
        "CREATE INDEX memory_origins_conversation ON memory_origins (app_name, session_id)",
    ],
]
