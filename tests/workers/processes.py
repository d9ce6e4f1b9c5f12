"""The `plait` command as a process of its own."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.processes import CONTEXT
from tests.support.waiting import until


def _main(arguments, env, log):
    from plait.cli import main

    os.environ.update(env)
    with open(log, "a") as file:
        for stream in sys.stdout, sys.stderr:
            os.dup2(file.fileno(), stream.fileno())
    main(arguments)


class Plait:
    """Leaving the context kills it. A `forked` one starts sooner, but skips Python's own shutdown."""

    def __init__(self, *arguments, env=None, forked=True):
        arguments, env = list(map(str, arguments)), env or {}
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        if forked:
            self.process = CONTEXT.Process(target=_main, args=(arguments, env, self._log.name), daemon=True)
            self.process.start()
            self._status, self._join = lambda: self.process.exitcode, self.process.join
        else:
            command = [sys.executable, "-m", "plait", *arguments]
            self.process = subprocess.Popen(
                command, env=os.environ | env, stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log
            )
            self._status, self._join = self.process.poll, self.process.wait
        self.pid = self.process.pid

    @property
    def log(self):
        return Path(self._log.name).read_text()

    async def says(self, pattern):
        await until(lambda: self._status() is not None or re.search(pattern, self.log))
        found = re.search(pattern, self.log)
        assert found, self.log
        return found[0]

    async def ready(self):
        await self.says("Working for|Serving")
        return self

    async def exit_status(self):
        await until(lambda: self._status() is not None)
        return self._status()

    def kill(self):
        self.process.kill()
        self._join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._log.close()


def worker(target, url, config, *options, **how):
    where = "--db", url, "--temporal", config.address, "--task-queue", config.task_queue
    return Plait("worker", target, *where, *options, **how)
