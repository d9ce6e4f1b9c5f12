"""The SQL that all dialects share. It is compiled once and run on the driver's own cursor."""

from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy import bindparam as param


def _table(name: str, columns: str) -> sa.TableClause:
    return sa.table(name, *map(sa.column, columns.split()))


sessions = _table(
    "plait_sessions",
    "id app_name user_id session_id status waiting created_at updated_at event_count revision "
    "stamp prior_stamp token lease_until cancel head",
)
events = _table("plait_events", "session number part data")
records = _table("plait_records", "session name part data")
marks = _table("plait_marks", "session name app_name index_name at")

_s, _e, _r, _m = sessions.c, events.c, records.c, marks.c
_ZERO: sa.ColumnElement[int] = sa.literal_column("0")
_ONE: sa.ColumnElement[int] = sa.literal_column("1")
_KEY = sa.and_(_s.app_name == param("app"), _s.user_id == param("user"), _s.session_id == param("sid"))
_ROW_ID = sa.select(_s.id).where(_KEY).scalar_subquery()
_IN_PREFIX = sa.and_(_r.name >= param("low"), _r.name < param("high"))


class Statement(NamedTuple):
    text: str
    # Parameters that SQLAlchemy added itself.
    constants: dict[str, Any]


class Statements:
    """`now` is the dialect's SQL for the time in microseconds."""

    def __init__(self, dialect: sa.Dialect, now: str) -> None:
        self._dialect = dialect
        self._variants: dict[tuple[object, ...], Statement] = {}
        clock: sa.ColumnElement[int] = sa.literal_column(now)
        until = clock + param("span")
        # In the order of `StoredRow`.
        self._row = (
            *_s["app_name", "user_id", "session_id", "head", "status", "waiting", "event_count"],
            *_s["created_at", "updated_at", "id", "token", "revision"],
            _s.lease_until - clock,
        )
        update, compiled = sessions.update(), self._compile

        self.read = compiled(sa.select(*self._row).where(_KEY))
        self.create = compiled(
            sessions.insert().values(
                app_name=param("app"),
                user_id=param("user"),
                session_id=param("sid"),
                status=param("new_status"),
                head=param("new_head"),
                created_at=clock,
                updated_at=clock,
                token=param("holder"),
                lease_until=until,
            )
        )
        self.take = compiled(
            update.where(_KEY, _s.lease_until <= clock).values(
                token=param("holder"), lease_until=until, cancel=_ZERO, prior_stamp=_s.stamp
            )
        )
        self.release = compiled(
            update.where(_KEY, _s.token == param("holder")).values(
                token=sa.literal_column("''"), lease_until=_ZERO
            )
        )
        self.lock = compiled(update.where(_KEY).values(cancel=_s.cancel))
        self.request_cancel = compiled(update.where(_KEY, _s.lease_until > clock).values(cancel=_ONE))
        self.stamps = compiled(sa.select(_s.stamp, _s.prior_stamp).where(_s.id == param("row")))

        step = update.where(_s.id == param("row"), _s.token == param("holder"), _s.revision == param("seen"))
        step = step.values(
            revision=_s.revision + _ONE,
            stamp=param("new_stamp"),
            event_count=param("new_count"),
            head=sa.func.coalesce(param("new_head"), _s.head),
            token=param("new_holder"),
            lease_until=sa.func.coalesce(until, _ZERO),
        )
        self.step = compiled(step)
        self.step_with_status = compiled(
            step.values(status=param("new_status"), waiting=param("new_waiting"), updated_at=clock)
        )
        self.add_event = compiled(events.insert())
        self.add_record = compiled(records.insert())
        self.drop_prefix = compiled(records.delete().where(_r.session == param("row"), _IN_PREFIX))

        self.events = compiled(
            sa.select(_e.number, _e.data)
            .where(_e.session == _ROW_ID, _e.number > param("after"), _e.number <= param("last"))
            .order_by(_e.number, _e.part)
        )
        in_prefix = sa.select(_r.name).where(_r.session == _ROW_ID, _IN_PREFIX).order_by(_r.name, _r.part)
        self.scan = compiled(in_prefix.add_columns(_r.data))
        self.names = compiled(in_prefix.where(_r.part == _ZERO))

        self.add_mark = compiled(marks.insert())
        self.marks = compiled(sa.select(_m.name, _m.index_name, _m.at).where(_m.session == _ROW_ID))
        self.marked = compiled(self._mark_page())

        self.row_id = compiled(sa.select(_s.id).where(_KEY))
        # The row goes first: that waits for a commit in flight, and fences later ones.
        self.delete = [
            compiled(table.delete().where(column == param("row")))
            for table, column in (
                (sessions, _s.id),
                (events, _e.session),
                (records, _r.session),
                (marks, _m.session),
            )
        ]

    def listed(self, name: str, count: int) -> Statement:
        """A statement over a list of `count` parameters, named `v0`, `v1` and so on."""
        if (name, count) not in self._variants:
            values: list[sa.BindParameter[Any]] = [param(f"v{index}") for index in range(count)]
            statements: dict[str, sa.ClauseElement] = {
                "cancel_requested": sa.select(_s.token).where(_s.id.in_(values), _s.cancel == _ONE),
                "drop": records.delete().where(_r.session == param("row"), _r.name.in_(values)),
                "unmark": marks.delete().where(_m.session == param("row"), _m.name.in_(values)),
                "get": sa.select(_r.name, _r.data)
                .where(_r.session == _ROW_ID, _r.name.in_(values))
                .order_by(_r.name, _r.part),
            }
            self._variants[name, count] = self._compile(statements[name])
        return self._variants[name, count]

    def find(self, columns: tuple[str, ...], waiting_only: bool) -> Statement:
        """A page of the sessions in which each of `columns` equals the parameter of its name."""
        if (columns, waiting_only) not in self._variants:
            self._variants[columns, waiting_only] = self._compile(self._page(columns, waiting_only))
        return self._variants[columns, waiting_only]

    def _page(self, columns: tuple[str, ...], waiting_only: bool) -> sa.ClauseElement:
        newest = (
            sa.select(_s.id, _s.updated_at)
            .where(*(_s[column] == param(column) for column in columns))
            .where(_s.updated_at <= param("at"), sa.or_(_s.updated_at < param("at"), _s.id < param("row")))
            .order_by(_s.updated_at.desc(), _s.id.desc())
            .limit(param("most"))
        )
        if "app_name" in columns:
            index = "_".join(column.split("_")[0] for column in columns[1:]) or "app"
            newest = newest.with_hint(sessions, f"FORCE INDEX (plait_sessions_by_{index})", "mysql")
        # Every index has `waiting` before the time, so all sessions are two ordered runs, merged.
        runs = [newest.where(_s.waiting == flag) for flag in ([_ONE] if waiting_only else [_ONE, _ZERO])]
        both = sa.union_all(*(run.subquery().select() for run in runs)).subquery()
        order = both.c.updated_at.desc(), both.c.id.desc()
        page = sa.select(both.c.id).order_by(*order).limit(param("most")).subquery()
        return sa.select(*self._row).join_from(page, sessions, _s.id == page.c.id)

    def _mark_page(self) -> sa.ClauseElement:
        order = _m.at, _m.session, _m.name
        after: sa.ColumnElement[bool] = sa.tuple_(*order) > sa.tuple_(
            param("at"), param("row"), param("name")
        )
        if self._dialect.name == "mysql":
            # MariaDB seeks in an index only for the long form of this comparison; the others, for the short.
            in_session = sa.and_(_m.session == param("row"), _m.name > param("name"))
            tied = sa.and_(_m.at == param("at"), sa.or_(_m.session > param("row"), in_session))
            after = sa.or_(_m.at > param("at"), tied)
        return (
            sa.select(*order, _s.user_id, _s.session_id)
            .join_from(marks, sessions, _s.id == _m.session)
            .where(
                _m.app_name == param("app"), _m.index_name == param("index"), after, _m.at <= param("until")
            )
            .order_by(*order)
            .limit(param("most"))
            .with_hint(marks, "FORCE INDEX (plait_marks_in_order)", "mysql")
            .prefix_with("STRAIGHT_JOIN", dialect="mysql")
        )

    def _compile(self, statement: sa.ClauseElement) -> Statement:
        compiled = statement.compile(dialect=self._dialect)
        params = compiled.params or {}
        return Statement(str(compiled), {name: value for name, value in params.items() if value is not None})
