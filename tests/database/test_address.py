"""What each URL and path means. The expected values are what release 0.1.0 connected to."""

from urllib.parse import quote

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from plait.database.address import parse
from plait.memory import MemoryStore
from plait.sessions import SqlSessionService

SESSIONS, MEMORY, BOTH = [False], [True], [False, True]

# A location, who took it, and the file below the working folder.
FILES = [
    ("a.db", BOTH, "a.db"),
    ("~/a.db", BOTH, "home/a.db"),
    ("a%20b?c#d@e", BOTH, "a%20b?c#d@e"),
    ("C:/a.db", BOTH, "C:/a.db"),
    ("file:a.db", BOTH, "file:a.db"),
    ("./:memory:", BOTH, ":memory:"),
    (":memory:", BOTH, None),
    ("sqlite://", BOTH, None),
    ("sqlite:///", BOTH, None),
    ("sqlite:///:memory:", BOTH, None),
    (" SQLite+aiosqlite:///a%20b#c\n", BOTH, "a b#c"),
    ("sqlite:///~/a.db?timeout=5&check_same_thread=false", BOTH, "home/a.db"),
    ("sqlite3:///a.db", SESSIONS, "a.db"),
    ("sqlite://?timeout=5", SESSIONS, None),
    ("logs/ab:/a.db", SESSIONS, "logs/ab:/a.db"),
    ("~no-such-user/a.db", SESSIONS, "~no-such-user/a.db"),
    ("sqlite:///a.db?mode=ro&timeout=soon", MEMORY, "a.db"),
    ("a\tb\xa0c", MEMORY, "a\tb\xa0c"),
    ("C://a.db", MEMORY, "C:/a.db"),
    # The two read these differently.
    (" a.db\n", SESSIONS, "a.db"),
    (" a.db\n", MEMORY, " a.db\n"),
    ("./~/a.db", SESSIONS, "~/a.db"),
    ("./~/a.db", MEMORY, "home/a.db"),
]

# What follows postgresql://, who took it, and libpq's parameters.
SERVERS = [
    ("", BOTH, ""),
    ("u:p%40s@h:5/d%20b", BOTH, "user=u;password=p@s;host=h;port=5;dbname=d b"),
    ("u:p+s?#:@h/d+b", BOTH, "user=u;password=p+s?#:;host=h;dbname=d+b"),
    ("[::1]:5/d?timeout=5&sslmode=require", BOTH, "host=::1;port=5;dbname=d;sslmode=require"),
    ("h/d?host=/run&port=7&dbname=e", BOTH, "host=/run;port=7;dbname=e"),
    ("h/d?options=-c%20x%3Dy", BOTH, "host=h;dbname=d;options=-c x=y"),
    ("u:p/s@h/d", SESSIONS, "user=u;password=p/s;host=h;dbname=d"),
    ("u@server:p@h/d", SESSIONS, "user=u@server;password=p;host=h;dbname=d"),
    ("u:100%@h/d", SESSIONS, "user=u;password=100%;host=h;dbname=d"),
    ("h/d?ssl=verify-full", SESSIONS, "host=h;dbname=d;sslmode=verify-full"),
    ("a:5,b:6/d", MEMORY, "host=a,b;port=5,6;dbname=d"),
    ("%2Frun%2Fpg/d", MEMORY, "host=/run/pg;dbname=d"),
    ("h/d?ssl=true", MEMORY, "host=h;dbname=d;sslmode=require"),
    ("u:p@h/d?application_name=a@b", MEMORY, "user=u;password=p;host=h;dbname=d;application_name=a@b"),
    ("h/d?timeout=soon", MEMORY, "host=h;dbname=d"),
    # The two read these differently.
    ("h/d?password=a+b", SESSIONS, "host=h;dbname=d;password=a b"),
    ("h/d?password=a+b", MEMORY, "host=h;dbname=d;password=a+b"),
    ("a,b:6/d", SESSIONS, "host=a,b;port=6;dbname=d"),
    ("a,b:6/d", MEMORY, "host=a,b;port=,6;dbname=d"),
]
TUNING = (
    "connect_timeout",
    "keepalives",
    "fallback_application_name",
    "client_encoding",
    "autocommit",
    "prep",
)


async def use(location, for_memory):
    if for_memory:
        async with MemoryStore(location, None) as store:
            await store.add("note")
    else:
        async with SqlSessionService(location) as sessions:
            await sessions.create_session(app_name="app", user_id="ada")


def cases(table):
    return [(location, for_memory, meaning) for location, users, meaning in table for for_memory in users]


@pytest.mark.parametrize(("location", "for_memory", "file"), cases(FILES))
async def test_a_released_location_names_the_same_file(location, for_memory, file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    await use(location, for_memory)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == ([tmp_path / file] if file else [])


@pytest.mark.parametrize(("rest", "for_memory", "parameters"), cases(SERVERS))
async def test_a_released_url_gives_libpq_the_same_parameters(rest, for_memory, parameters, monkeypatch):
    given = {}

    def connect(**options):
        given.update(options)
        raise RuntimeError("The test stops here.")

    # Both, so that no name in the table is ever looked up.
    monkeypatch.setattr("psycopg.Connection.connect", staticmethod(connect))
    monkeypatch.setattr("psycopg.connect", connect)
    with pytest.raises(Exception, match="The test stops here"):
        await use(f"postgres+asyncpg://{rest}", for_memory)
    passed = {f"{name}={value}" for name, value in given.items() if value and not name.startswith(TUNING)}
    assert passed == set(filter(None, parameters.split(";")))


async def test_one_url_with_several_hosts_serves_sessions_and_memory(postgres_url):
    server = postgres_url.split("@")[1].split("/")[0]
    for for_memory in BOTH:
        await use(postgres_url.replace(server, f"{server},{server}") + "?timeout=5", for_memory)


def test_a_timeout_only_lengthens_the_waits_of_memory():
    waits = [parse(f"postgresql://h/d?timeout={n}", for_memory=True).timeout for n in ("1", "x", "90")]
    assert waits == [30, 30, 90]


@seed(1)
@given(st.text(st.characters(exclude_categories=["Cs"]), min_size=1), st.booleans())
def test_any_escaped_password_is_read_and_never_shown(password, for_memory):
    address = parse(f"postgresql://user:{quote(password, safe='')}@127.0.0.1:5/name", for_memory=for_memory)
    assert (address.password, str(address)) == (password, "127.0.0.1:5/name")
    assert address.redact(password) == "***"


@pytest.mark.parametrize("for_memory", BOTH)
@pytest.mark.parametrize("password", ["5/hunter2", "5/hunter2@x", "/hunter2@x", "x/hunter2"])
def test_a_password_with_an_unescaped_slash_is_not_shown(password, for_memory):
    assert "hunter2" not in str(parse(f"postgresql://u:{password}@h/d", for_memory=for_memory))
