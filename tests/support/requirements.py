"""What tests need beyond Python: servers, programs, npm packages and downloaded models.

A test whose need is missing or unfit is skipped, with what to install. With PLAIT_REQUIRE_SERVICES=1 it fails.

A test that has such a fixture or parameter gets the marker `service`, and `--quick` leaves those out. One that
calls `require` only as it runs is skipped by `--quick` at that call.
"""

import fcntl
import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

_CONDA_PROGRAMS = Path(__file__).resolve().parents[2] / ".services" / "conda" / "bin"
# Read now, because some tests run with Plait's variables removed.
_REQUIRED = os.environ.get("PLAIT_REQUIRE_SERVICES") == "1"

# What to install for a program, where its name doesn't say.
_PACKAGES = {
    "postgres": "PostgreSQL 15 or later with pgvector",
    "mariadbd": "MariaDB's server",
    "mariadb-install-db": "MariaDB's server",
    "redis-server": "Redis",
    "temporal": "the Temporal CLI",
    "podman": "Podman and runc, with the right to run containers",
    "node": "Node.js 20 or later",
}
# The programs that are tried with `--version`, and their oldest major versions. Ubuntu's `chromium` may be a stub.
_OLDEST = {"postgres": 15, "node": 20, "chromium": 100}

_SERVICE_FIXTURES = {
    *("postgres_server", "mariadb_server", "redis_server", "temporal_address"),
    *("podman", "tab", "node", "reference_server", "chat_model_files", "embedding_model_files"),
}
_SERVICE_PARAMETERS = {"postgres", "mariadb", "redis", "container"}

_quick = False


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out tests that need a service or a download")


def pytest_configure(config):
    global _quick
    _quick = config.getoption("quick")
    config.addinivalue_line("markers", "service: needs a server, a browser, Node.js or a downloaded model")


def pytest_itemcollected(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if parameters.get("embedder") == "auto":
        item.fixturenames = ["embedding_model_files", *item.fixturenames]
    names = {value for value in parameters.values() if isinstance(value, str)}
    if names & _SERVICE_PARAMETERS or _SERVICE_FIXTURES.intersection(item.fixturenames):
        item.add_marker(pytest.mark.service)


def pytest_collection_modifyitems(config, items):
    if _quick:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("service")])
        items[:] = [item for item in items if not item.get_closest_marker("service")]


def _give_up(reason):
    if _REQUIRED:
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def _skip_if_quick(need):
    if _quick:
        pytest.skip(f"needs {need}")


def unfit(program, problem):
    """Skip the test, or fail it if services are required, because of what is wrong with a program."""
    _give_up(f"Install {_PACKAGES.get(program, program)}, as scripts/install-services does: {problem}")


def require(program):
    """Return the path of a program in `.services` or on the PATH, if it is there and new enough."""
    _skip_if_quick(program)
    folders = [str(_CONDA_PROGRAMS), os.environ.get("PATH", os.defpath), "/usr/sbin"]
    path = shutil.which(program, path=os.pathsep.join(folders))
    if path is None:
        unfit(program, f"{program} was not found.")
    if program in _OLDEST:
        version = _version(path)
        major = re.search(r"(\d+)\.\d", version)
        if not major or int(major[1]) < _OLDEST[program]:
            unfit(program, f"`{path} --version` says {version!r}.")
    return path


@cache
def _version(path):
    done = subprocess.run([path, "--version"], capture_output=True, text=True, timeout=120)
    return (done.stdout or done.stderr).strip()[:200]


def require_npm_packages(folder):
    """Install what the folder's package-lock.json names, unless that is done. Return the path of `node`."""
    node, npm = require("node"), require("npm")
    lock, installed = folder / "package-lock.json", folder / "node_modules" / "installed-from.json"
    with (folder / "package.json").open() as mutex:
        fcntl.flock(mutex, fcntl.LOCK_EX)
        if not installed.exists() or installed.read_bytes() != lock.read_bytes():
            command = [npm, "ci", "--ignore-scripts", "--no-audit", "--no-fund"]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if done.returncode:
                _give_up(f"Run `npm ci` in {folder}, with a connection. It failed: {done.stderr[-500:]}")
            shutil.copy(lock, installed)
    return node


def _require_model(repository):
    """The test downloads the model itself. One small file shows that it is cached, or can be fetched."""
    _skip_if_quick(repository)
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(repository, "config.json")
    except Exception as error:
        _give_up(f"Run the tests once with a connection, to download {repository}: {type(error).__name__}.")


@pytest.fixture(scope="session")
def chat_model_files():
    """For a test of the default `LocalModel`."""
    _require_model("HuggingFaceTB/SmolLM2-360M-Instruct")


@pytest.fixture(scope="session")
def embedding_model_files():
    """For a test of the local embedder. A test whose parameter `embedder` is "auto" gets it unasked."""
    _require_model("Xenova/all-MiniLM-L6-v2")
