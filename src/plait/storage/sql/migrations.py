"""The schema, as the steps that build it. A released step never changes: append a new one.

Each dialect fills in the words in braces. MySQL commits each statement of a step by itself, so each must
be safe to repeat.
"""

VERSION_TABLE = "plait_storage_version"

MIGRATIONS: list[list[str]] = [
    [
        # No index covers a column that a step writes. The head is last, as SQLite reads a row in order.
        """CREATE TABLE IF NOT EXISTS plait_sessions (
            id {serial},
            app_name {text} NOT NULL,
            user_id {text} NOT NULL,
            session_id {text} NOT NULL,
            status {text} NOT NULL,
            waiting SMALLINT NOT NULL DEFAULT 0,
            created_at BIGINT NOT NULL,
            updated_at BIGINT NOT NULL,
            event_count BIGINT NOT NULL DEFAULT 0,
            revision BIGINT NOT NULL DEFAULT 0,
            stamp BIGINT NOT NULL DEFAULT 0,
            prior_stamp BIGINT NOT NULL DEFAULT 0,
            token {text} NOT NULL,
            lease_until BIGINT NOT NULL,
            cancel SMALLINT NOT NULL DEFAULT 0,
            head {blob} NOT NULL,
            UNIQUE (app_name, user_id, session_id)
        ) {updated_often}""",
        "CREATE INDEX plait_sessions_by_app ON plait_sessions (app_name, waiting, updated_at, id)",
        "CREATE INDEX plait_sessions_by_user ON plait_sessions (app_name, user_id, waiting, updated_at, id)",
        "CREATE INDEX plait_sessions_by_status ON plait_sessions (app_name, status, waiting, updated_at, id)",
        """CREATE INDEX plait_sessions_by_user_status
            ON plait_sessions (app_name, user_id, status, waiting, updated_at, id)""",
        # A value may be split into parts, since MySQL takes none larger than a packet.
        """CREATE TABLE IF NOT EXISTS plait_events (
            session BIGINT NOT NULL,
            number BIGINT NOT NULL,
            part SMALLINT NOT NULL,
            data {blob} NOT NULL,
            PRIMARY KEY (session, number, part)
        ) {table}""",
        """CREATE TABLE IF NOT EXISTS plait_records (
            session BIGINT NOT NULL,
            name {text} NOT NULL,
            part SMALLINT NOT NULL,
            data {blob} NOT NULL,
            PRIMARY KEY (session, name, part)
        ) {table}""",
    ],
    [
        """CREATE TABLE IF NOT EXISTS plait_marks (
            session BIGINT NOT NULL,
            name {text} NOT NULL,
            app_name {text} NOT NULL,
            index_name {text} NOT NULL,
            at DOUBLE PRECISION NOT NULL,
            PRIMARY KEY (session, name)
        ) {table}""",
        "CREATE INDEX plait_marks_in_order ON plait_marks (app_name, index_name, at, session, name)",
        # A session that was already waiting may have a deadline, so it is marked to be looked at once.
        """INSERT INTO plait_marks (session, name, app_name, index_name, at)
            SELECT s.id, 'due', s.app_name, 'due', 0 FROM plait_sessions s
            LEFT JOIN plait_marks m ON m.session = s.id AND m.name = 'due'
            WHERE s.waiting = 1 AND m.session IS NULL""",
    ],
]
