"""Real servers on loopback for tests and benchmarks, and the fixtures that hand them out.

    with Postgres() as server:
        url = server.fresh_url()
        server.kill()
        server.start()  # The same port and data.

`scripts/install-services` installs the programs.
"""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from tests.support.requirements import require, unfit

HOST = "127.0.0.1"
PASSWORD = "loopback-only"
_IS_ROOT = os.geteuid() == 0
# Linux sends the parent-death signal when the parent *thread* ends, so one lasting thread starts them all.
_launcher = ThreadPoolExecutor(1)


def free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


class Server:
    """A process with a port and a folder of its own. Leaving the context removes all three."""

    program = ""
    stop_signal = signal.SIGTERM
    # If another project's server doesn't work here, the machine is at fault and the test is skipped.
    is_third_party = True

    def __init__(self, *arguments):
        """`arguments` are added to the server's command line."""
        self.arguments = arguments
        self.process = None
        self._numbers = itertools.count(1)

    def __enter__(self):
        self.executable = Path(require(self.program))
        self.folder = Path(tempfile.mkdtemp(prefix=f"plait-{self.program}-"))
        try:
            self._initialise()
            self.port = free_port()
            self.start()
            self._check_features()
        except BaseException as error:
            self.__exit__()
            if self.is_third_party and isinstance(error, RuntimeError | OSError):
                unfit(self.program, error)
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self):
        """Start the server, and wait until it answers."""
        command = [*self._command(), *self.arguments]
        if setpriv := shutil.which("setpriv"):
            command = [setpriv, "--pdeathsig=KILL", *command]
        log = self.folder / "server.log"
        with log.open("ab") as output:
            self.process = _launcher.submit(
                subprocess.Popen,
                [*self._as_user(), *map(str, command)],
                cwd=self.folder,
                env=os.environ | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            ).result()
        deadline = time.monotonic() + 90
        while True:
            try:
                return self._ping()
            except ImportError:
                raise
            except Exception as error:
                if self.process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{self.program} didn't start:\n{log.read_text()[-3000:]}") from error
            time.sleep(0.03)

    def stop(self):
        """Shut down cleanly."""
        self.process.send_signal(self.stop_signal)
        self.process.wait(60)

    def kill(self):
        """End every process of the server at once, as a crash would."""
        if self.process and self.process.poll() is None:
            family = self._signal_all(signal.SIGKILL)
            self.process.wait()
            while any(map(_is_alive, family)):
                time.sleep(0.01)

    def restart(self):
        self.stop()
        self.start()

    @contextmanager
    def frozen(self):
        """The server accepts connections and answers nothing."""
        self._signal_all(signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal_all(signal.SIGCONT)

    def _signal_all(self, number):
        parent = psutil.Process(self.process.pid)
        parent.suspend()  # So that it starts no child after they are listed.
        family = [*parent.children(recursive=True), parent]
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return family

    def _run(self, *command):
        command = [*self._as_user(), *map(str, command)]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")

    def _as_user(self):
        return []

    def _initialise(self):
        pass

    def _check_features(self):
        """Raise `RuntimeError` if the running server lacks something that tests use."""


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


class SqlServer(Server):
    create_options = ""

    def fresh_url(self):
        """The URL of a new, empty database."""
        name = f"test_{next(self._numbers)}"
        self.execute(f"CREATE DATABASE {name} {self.create_options}")
        return f"{self.scheme}://plait:{PASSWORD}@{HOST}:{self.port}/{name}"

    def execute(self, statement, url=None):
        """Run a statement as the administrator, in the database of `url` if given. Gives its rows."""
        with closing(self.connect(url)) as connection, connection.cursor() as cursor:
            cursor.execute(statement)
            return list(cursor.fetchall()) if cursor.description else []

    def _ping(self):
        self.connect().close()


class Postgres(SqlServer):
    """PostgreSQL, with pgvector available. The URL's user is a superuser."""

    program = "postgres"
    scheme = "postgresql"
    stop_signal = signal.SIGINT
    create_options = "STRATEGY FILE_COPY"

    def __exit__(self, *_):
        # Unlike a kill, this gives back its System V shared memory.
        if self.process:
            self.process.send_signal(signal.SIGQUIT)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(5)
        super().__exit__()

    def connect(self, url=None):
        import psycopg

        url = url or f"postgresql://plait:{PASSWORD}@{HOST}:{self.port}/postgres"
        return psycopg.connect(url, autocommit=True, connect_timeout=5)

    def _check_features(self):
        if not self.execute("SELECT 1 FROM pg_available_extensions WHERE name = 'vector'"):
            raise RuntimeError(f"{self.executable} has no pgvector.")

    def _as_user(self):
        # PostgreSQL refuses to run as root.
        if not _IS_ROOT:
            return []
        if self.folder.owner() == "nobody":
            return ["setpriv", "--reuid=nobody", "--regid=65534", "--clear-groups"]
        return ["unshare", "--user", "--map-user=nobody"]

    def _initialise(self):
        # Under a private folder, such as root's home, it can only be given another user's name.
        folders = [*self.executable.resolve().parents, *self.folder.parents]
        if _IS_ROOT and all(folder.stat().st_mode & 0o001 for folder in folders):
            shutil.chown(self.folder, "nobody")
        (self.folder / "password").write_text(PASSWORD)
        (self.folder / "password").chmod(0o644)
        self._run(
            self.executable.resolve().with_name("initdb"),
            *["--pgdata=data", "--username=plait", "--pwfile=password", "--auth=password"],
            *["--encoding=UTF8", "--locale=C", "--no-sync"],
        )

    def _command(self):
        return [
            *[self.executable, "-D", "data", "-h", HOST, "-p", self.port, "-k", ""],
            # Shared memory in files, which a kill doesn't leave behind.
            *["--dynamic_shared_memory_type=mmap", "--max_connections=200"],
        ]

    def kill(self):
        super().kill()
        # It would take a killed server that nobody has reaped yet for a live one.
        (self.folder / "data" / "postmaster.pid").unlink(missing_ok=True)


class MariaDB(SqlServer):
    program = "mariadbd"
    scheme = "mariadb"

    def connect(self, url=None):
        import pymysql

        database = urlsplit(url).path[1:] if url else None
        return pymysql.connect(
            host=HOST, port=self.port, user="plait", password=PASSWORD, database=database, autocommit=True
        )

    def _options(self):
        return ["--no-defaults", f"--datadir={self.folder}/data", "--innodb-log-file-size=32M"]

    def _initialise(self):
        self._run(require("mariadb-install-db"), *self._options(), "--skip-test-db", "--skip-name-resolve")
        (self.folder / "user.sql").write_text(
            f"GRANT ALL ON *.* TO plait@'{HOST}' IDENTIFIED BY '{PASSWORD}' WITH GRANT OPTION;\n"
        )

    def _command(self):
        return [
            *[self.executable, *self._options(), f"--bind-address={HOST}", f"--port={self.port}"],
            *[f"--socket={self.folder}/socket", f"--init-file={self.folder}/user.sql", "--skip-name-resolve"],
            "--max-connections=1000",
            *(["--user=root"] if _IS_ROOT else []),
        ]


class Redis(Server):
    """Redis, set up as the manual asks for durability."""

    program = "redis-server"
    _DATABASES = 1024

    def connect(self, url=None):
        import redis

        return redis.Redis.from_url(url or self._url(0))

    def fresh_url(self):
        """The URL of an empty database."""
        url = self._url(next(self._numbers) % self._DATABASES)
        with self.connect(url) as client:
            client.flushdb()
        return url

    def _url(self, database):
        return f"redis://:{PASSWORD}@{HOST}:{self.port}/{database}"

    def _command(self):
        return [
            *[self.executable, "--bind", HOST, "--port", self.port, "--requirepass", PASSWORD],
            *["--appendonly", "yes", "--appendfsync", "always", "--save", "", "--databases", self._DATABASES],
        ]

    def _ping(self):
        with self.connect() as client:
            client.dbsize()


class Temporal(Server):
    """Temporal's development server, with the namespace `default`."""

    program = "temporal"

    @property
    def address(self):
        return f"{HOST}:{self.port}"

    def _command(self):
        return [
            *[self.executable, "server", "start-dev", "--headless", "--ip", HOST, "--port", self.port],
            *["--db-filename", "temporal.db", "--log-level", "error"],
        ]

    def _ping(self):
        socket.create_connection((HOST, self.port), 1).close()
        self._run(self.executable, "workflow", "count", "--address", self.address, "--disable-config-file")


class Proxy:
    """Stands between a client and the server of a URL, and breaks connections. Clients use `url`."""

    def __init__(self, url):
        self._target = urlsplit(url).port
        self._listener = socket.create_server((HOST, 0))
        self.url = url.replace(f"{HOST}:{self._target}", f"{HOST}:{self._listener.getsockname()[1]}")
        self.drops = 0
        self._sockets = []
        self._markers = []
        self._then = None

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        """Break every connection, and refuse new ones."""
        _hang_up(self._listener, *self._sockets)

    def drop(self):
        """Break every open connection. New ones work."""
        sockets, self._sockets = self._sockets, []
        _hang_up(*sockets)
        self.drops += 1

    def lose_reply_to(self, marker, then=None):
        """Deliver the next request that holds these bytes, and break the connection in place of its reply.

        `then` is called in between, on another thread.
        """
        self._then = then
        self._markers = [marker]

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    server = socket.create_connection((HOST, self._target))
                except OSError:
                    client.close()
                    continue
                self._sockets += [client, server]
                doomed = threading.Event()
                for ends in (client, server, doomed, True), (server, client, doomed, False):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, doomed, is_request):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if is_request and any(marker in data for marker in self._markers):
                    self._markers = []
                    doomed.set()
                elif not is_request and doomed.is_set():
                    self.drops += 1
                    if self._then:
                        self._then()
                    break
                sink.sendall(data)
        _hang_up(source, sink)


def _hang_up(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()


@pytest.fixture(scope="session")
def postgres_server():
    # Only a power cut could tell, and a database is made several times faster.
    with Postgres("--fsync=off") as server:
        yield server


@pytest.fixture(scope="session")
def mariadb_server():
    with MariaDB() as server:
        yield server


@pytest.fixture(scope="session")
def redis_server():
    with Redis() as server:
        yield server


@pytest.fixture(scope="session")
def temporal_address():
    """One server for all the tests of a process, so each should use a task queue of its own."""
    with Temporal() as server:
        yield server.address


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/sessions.db"


@pytest.fixture
def postgres_url(postgres_server):
    url = postgres_server.fresh_url()
    yield url
    postgres_server.execute(f"DROP DATABASE IF EXISTS {urlsplit(url).path[1:]} WITH (FORCE)")


@pytest.fixture
def mariadb_url(mariadb_server):
    return mariadb_server.fresh_url()


@pytest.fixture
def redis_url(redis_server):
    return redis_server.fresh_url()


@pytest.fixture(params=["sqlite", "postgres", "mariadb", "redis"])
def db_url(request):
    """A fresh database on each persistent backend in turn."""
    return request.getfixturevalue(f"{request.param}_url")
