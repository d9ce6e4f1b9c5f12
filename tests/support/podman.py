"""A private Podman service, with an image made of this machine's own programs, so no registry is needed."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import docker

from tests.support.requirements import require
from tests.support.servers import Server

IMAGE = "localhost/plait-test:latest"
_PROGRAMS = ["sh", "bash", "base64", "cat", "head", "rm", "sleep", "tail"]
_UNNEEDED = shutil.ignore_patterns(
    *["site-packages", "dist-packages", "test", "idlelib", "ensurepip", "tkinter", "lib2to3", "distutils"],
    *["config-*", "pydoc_data", "__pycache__", "_test*", "_codecs_*", "_tkinter*", "_curses*"],
)
_SETTINGS = """
[engine]
runtime = "runc"
tmp_dir = "{folder}/tmp"
lock_type = "file"
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
"""


class Podman(Server):
    """Clients reach it at `url`. It holds `IMAGE`."""

    program = "podman"

    @property
    def url(self):
        return f"unix://{self.folder}/api.sock"

    def containers(self):
        with docker.APIClient(self.url) as api:
            return api.containers(all=True)

    def __exit__(self, *_):
        try:
            if self.process and self.process.poll() is None:
                self._run(*self._podman(), "rm", "--all", "--force", "--time=0")
        finally:
            super().__exit__()

    def _podman(self):
        return [
            *["env", f"CONTAINERS_CONF={self.folder}/containers.conf", self.executable],
            *[f"--root={self.folder}/root", f"--runroot={self.folder}/run"],
            *["--cgroup-manager=cgroupfs", "--events-backend=file"],
        ]

    def _initialise(self):
        require("runc")
        (self.folder / "containers.conf").write_text(_SETTINGS.format(folder=self.folder))
        _pack_image(self.folder / "image.tar")
        self._run(*self._podman(), "import", "--change=ENV PATH=/bin", self.folder / "image.tar", IMAGE)

    def _command(self):
        return [*self._podman(), "system", "service", "--time=0", self.url]

    def _check_features(self):
        # Podman starts in many places where it may not run a container, such as inside another.
        self._run(*self._podman(), "run", "--rm", "--network=none", "--memory=64m", IMAGE, "sh", "-c", ":")

    def _ping(self):
        self.containers()


def _pack_image(path):
    python = Path(sys.executable).resolve()
    programs = {f"/bin/{name}": shutil.which(name) for name in _PROGRAMS} | {str(python): python}
    modules = []
    for folder, folders, files in os.walk(sysconfig.get_path("stdlib")):
        unneeded = _UNNEEDED(folder, folders + files)
        folders[:] = set(folders) - unneeded
        modules += [os.path.join(folder, name) for name in set(files) - unneeded]
    binaries = [*programs.values(), *(module for module in modules if module.endswith(".so"))]
    linked = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    libraries = set(re.findall(r"(/\S+) \(0x", linked))

    with tarfile.open(path, "w", dereference=True) as image:
        for name, source in (programs | {name: name for name in [*modules, *libraries]}).items():
            image.add(source, os.path.normpath(name))
        link = tarfile.TarInfo("bin/python3")
        link.type, link.linkname = tarfile.SYMTYPE, str(python)
        image.addfile(link)
