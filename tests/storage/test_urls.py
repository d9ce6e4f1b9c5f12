import subprocess
import sys
import traceback

import pytest

from plait.errors import InvalidArgument, MissingExtra
from plait.storage.redis import RedisStorage
from plait.storage.sql import SqlStorage
from tests.support.servers import PASSWORD, Redis
from tests.support.storages import KEY, save, storage_at


@pytest.mark.parametrize("form", ["{}", "sqlite:///{}", "sqlite+aiosqlite:///{}?timeout=5", "~/{}"])
async def test_a_file_is_made_with_its_folders_where_it_was_named(form, tmp_path, monkeypatch, connect):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    storage = connect(form.format("new folder/é@b.db"))
    monkeypatch.chdir(tmp_path.parent)
    await save(storage)
    assert (tmp_path / "new folder/é@b.db").exists()


@pytest.mark.parametrize("url", [":memory:", "sqlite://", "sqlite+aiosqlite:///:memory:"])
async def test_a_database_in_memory_lasts_as_long_as_its_storage(url, tmp_path, monkeypatch, connect):
    monkeypatch.chdir(tmp_path)
    storage = connect(url)
    await save(storage, head=b"kept")
    await storage.compact()
    await storage.close()
    assert (await storage.read(KEY)).head == b"kept"
    assert await connect(url).read(KEY) is None
    assert not list(tmp_path.iterdir())


async def test_a_url_may_name_any_driver(postgres_url, mariadb_url, connect):
    for url, schemes in (
        (postgres_url, ["postgres", "postgresql+asyncpg", "postgresql+psycopg2"]),
        (mariadb_url + "?charset=utf8mb4", ["mysql", "mysql+aiomysql", "mysql+pymysql", "mariadb+asyncmy"]),
    ):
        for scheme in schemes:
            await save(connect(scheme + url[url.index(":") :]), events=[scheme.encode()])
        assert await connect(url).events(KEY) == [scheme.encode() for scheme in schemes]


async def test_redis_is_reached_through_a_socket_file(connect):
    with Redis("--unixsocket", "socket") as server:
        await save(connect(f"unix://:{PASSWORD}@{server.folder}/socket?db=5"), head=b"kept")
        assert (await connect(f"redis://:{PASSWORD}@127.0.0.1:{server.port}/5").read(KEY)).head == b"kept"


@pytest.mark.parametrize(
    ("kind", "url", "complaint"),
    [
        (SqlStorage, "", "empty"),
        (SqlStorage, None, "URL or a path"),
        (SqlStorage, "a\0b", "control character"),
        (SqlStorage, "sqlite://sessions.db", "sqlite:///path"),
        (SqlStorage, "sqlite:///a.db?timeout=nan", "timeout"),
        (SqlStorage, "sqlite:///a.db?timeot=1", "Did you mean 'timeout'"),
        (SqlStorage, "oracle://u:hunter2@127.0.0.1/db", "'oracle'"),
        (SqlStorage, "redis://:hunter2@127.0.0.1", "RedisSessionService"),
        (SqlStorage, "postgresql:/u:hunter2@127.0.0.1/db", "not a valid URL"),
        (SqlStorage, "postgresql://u:hunter2/db", "not a valid URL"),
        (SqlStorage, "postgresql://u:a@hunter2@127.0.0.1/db", "%40"),
        (SqlStorage, "postgresql://u:hunter2@127.0.0.1:99999/db", "not a valid URL"),
        (SqlStorage, "postgresql://u:hunter2@127.0.0.1/db?sslmod=require", "Did you mean 'sslmode'"),
        (SqlStorage, "host=127.0.0.1 password=hunter2", "must be a URL"),
        (SqlStorage, "mysql://u:hunter2@127.0.0.1", "names no database"),
        (SqlStorage, "mysql://u:hunter2@127.0.0.1/db?ssl_verify_cert=maybe", "true or false"),
        (RedisStorage, "127.0.0.1:6379", "redis://"),
        (RedisStorage, "redis://:hunter2@127.0.0.1/sessions", "is a number"),
    ],
)
def test_a_bad_url_is_refused_without_its_password(kind, url, complaint):
    with pytest.raises(InvalidArgument, match=complaint) as caught:
        kind(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("scheme", "package", "module", "extra"),
    [
        ("postgresql", "psycopg", "sql.postgres", "postgres"),
        ("mariadb", "pymysql", "sql.mysql", "mysql"),
        ("redis", "redis", "redis.connection", "redis"),
    ],
)
def test_a_missing_driver_names_its_extra(scheme, package, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    for name in f"plait.storage.{module}", "plait.database.postgres":
        monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.raises(MissingExtra, match=rf"\[{extra}\]"):
        storage_at(f"{scheme}://127.0.0.1/0")


def test_importing_the_backends_loads_no_driver():
    script = "import sys, plait.storage.sql, plait.storage.redis; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"sqlalchemy", "psycopg", "pymysql", "redis"} & set(loaded)
