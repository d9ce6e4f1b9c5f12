import os
import signal
import sqlite3
from contextlib import closing

import psutil

from tests.support.waiting import until


async def freeze(child, url):
    """Stop a process, unless it ends first.

    SQLite has no server to take a lock from a frozen process, so there it is stopped outside a transaction.
    """
    while child.exitcode is None:
        os.kill(child.pid, signal.SIGSTOP)
        await until(lambda: child.exitcode is not None or is_frozen(child))
        if not is_locked(url):
            return
        os.kill(child.pid, signal.SIGCONT)
        await until(lambda: not is_locked(url))


def is_frozen(child):
    try:
        return psutil.Process(child.pid).status() == psutil.STATUS_STOPPED
    except psutil.NoSuchProcess:
        return False


def is_locked(url):
    if "://" in url and not url.startswith("sqlite"):
        return False
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"), timeout=0)) as db:
        try:
            db.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            return True
    return False
