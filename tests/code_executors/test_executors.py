import asyncio
import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import docker
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plait.code_executors import CodeResult, ContainerCodeExecutor, UnsafeLocalCodeExecutor
from plait.code_executors.base import Output
from plait.errors import CodeExecutionError, InvalidArgument, MissingExtra
from tests.support.mcp_servers import alive
from tests.support.podman import IMAGE, Podman
from tests.support.waiting import until

# Leaves children that ignore SIGTERM, one of them in a session of its own, and notes every process.
FORKS = """
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
pids = [os.getpid()]
for detach in (False, True):
    pids.append(os.fork())
    if not pids[-1]:
        detach and os.setsid()
        time.sleep(60)
        os._exit(0)
open("pids.tmp", "w").write(str(pids))
os.rename("pids.tmp", "pids")
"""
FOR_EVER = "\nwhile True: __import__('time').sleep(1)"


@pytest.fixture(scope="module")
def podman():
    with Podman() as service:
        yield service


@pytest.fixture
def container(podman):
    yield partial(ContainerCodeExecutor, IMAGE, base_url=podman.url)
    assert podman.containers() == []


@pytest.fixture(params=["local", "container"])
def executor(request):
    return UnsafeLocalCodeExecutor if request.param == "local" else request.getfixturevalue("container")


def survivors(folder):
    return alive(json.loads((folder / "pids").read_text()))


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "import sys; print('é'); print('no', file=sys.stderr); sys.exit(3)"),
        ("bash", "\ufeffwords=(é)\r\necho ${words[0]}\r\necho no >&2\r\nexit 3\r\n"),
        ("sh", "echo é; echo no >&2; exit 3"),
    ],
)
async def test_result_has_both_streams_and_the_exit_code(executor, language, code):
    assert await executor().execute(code, language) == CodeResult("é\n", "no\n", 3)


async def test_long_script_and_input_arrive_unchanged(executor):
    data = "$(exit 1) '\"\\ \x10\x11\x00 é\n" * 20_000
    code = "import sys; sys.stdout.write(sys.stdin.read())\n" + "# padding\n" * 30_000
    assert await executor().execute(code, "python", data) == CodeResult(data, "", 0)


async def test_script_gets_its_env_and_none_of_the_programs_keys(executor, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-runner")
    result = await executor(env={"SHOP": "a b"}).execute('echo "$SHOP,$OPENAI_API_KEY"; cat', "sh")
    assert result.stdout == "a b,\n"


async def test_timeout_keeps_what_was_printed(executor):
    result = await executor(timeout=1.5).execute("print('begun')" + FOR_EVER, "python")
    assert (result.stdout, result.timed_out) == ("begun\n", True)
    assert result.exit_code != 0


async def test_output_is_capped_to_its_start_and_end(executor):
    code = "import os\nfor fd in 1, 2: open(fd, 'wb').write(b'start' + b'-' * 3_000_000 + b'\\xffend!')"
    result = await executor(max_output_bytes=10).execute(code, "python")
    assert result.stdout == result.stderr == "start\n[3,000,000 bytes of output left out]\n\ufffdend!"


@given(st.lists(st.text("abc", max_size=30)), st.integers(1, 60))
def test_cap_does_not_depend_on_how_output_is_split(chunks, limit):
    output, whole = Output(limit), "".join(chunks)
    for chunk in chunks:
        output.add(chunk.encode())
    cut, half = len(whole) - limit, limit // 2
    capped = f"{whole[:half]}\n[{cut:,} bytes of output left out]\n{whole[half + cut :]}"
    assert output.text() == (capped if cut > 0 else whole)


async def test_scripts_run_side_by_side_in_folders_of_their_own(executor):
    run = executor().execute
    results = await asyncio.gather(*(run("cat >>own; sleep 0.2; cat own", "sh", str(n)) for n in range(3)))
    assert [result.stdout for result in results] == ["0", "1", "2"]


@pytest.mark.parametrize("kind", [UnsafeLocalCodeExecutor, ContainerCodeExecutor])
async def test_wrong_settings_and_languages_are_refused(kind):
    for wrong in ({"timeout": -1}, {"timeout": "5"}, {"max_output_bytes": 0}, {"env": {"A": 1}}):
        with pytest.raises(InvalidArgument, match=next(iter(wrong))):
            kind(**wrong)
    with pytest.raises(InvalidArgument, match=r"'ruby'.*python, bash, sh"):
        await kind().execute("puts 1", "ruby")


async def test_local_script_that_ends_leaves_no_process(tmp_path):
    assert (await UnsafeLocalCodeExecutor(work_dir=tmp_path).execute(FORKS, "python")).exit_code == 0
    assert survivors(tmp_path) == []


async def test_cancelled_local_script_leaves_no_process(tmp_path):
    running = asyncio.create_task(UnsafeLocalCodeExecutor(0, tmp_path).execute(FORKS + FOR_EVER, "python"))
    await until((tmp_path / "pids").exists)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert survivors(tmp_path) == []


async def test_local_script_cancelled_as_it_starts_leaves_no_process():
    before = psutil.Process().children()
    for steps in range(8):
        running = asyncio.create_task(UnsafeLocalCodeExecutor().execute("sleep 60", "sh"))
        for _ in range(steps):
            await asyncio.sleep(0)
        running.cancel()
        await asyncio.wait([running])
        assert running.cancelled()
    assert psutil.Process().children() == before


@contextmanager
def killed_program(executor, code, **env):
    """A program that runs a script, and gets SIGKILL when the block ends."""
    program = "import asyncio, sys; from plait.code_executors import *\n"
    program += f"asyncio.run({executor}.execute(*sys.argv[1:]))"
    with subprocess.Popen([sys.executable, "-c", program, code, "python"], env=os.environ | env) as process:
        try:
            yield
        finally:
            process.kill()


async def test_local_script_does_not_outlive_a_killed_program(tmp_path):
    executor = f"UnsafeLocalCodeExecutor(work_dir={str(tmp_path)!r})"
    with killed_program(executor, FORKS + FOR_EVER, TMPDIR=str(tmp_path)):
        await until((tmp_path / "pids").exists)
    await until(lambda: not survivors(tmp_path))


async def test_local_script_ended_by_a_signal_says_so():
    result = await UnsafeLocalCodeExecutor().execute("kill -9 $$", "sh")
    assert result.exit_code == 137
    assert "signal 9" in result.stderr


@pytest.mark.parametrize("clean", [True, False])
async def test_temporary_folder_is_removed_unless_kept(clean, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    await UnsafeLocalCodeExecutor(clean_temp_files=clean).execute("echo >made.txt", "sh")
    assert sorted(path.name for path in tmp_path.glob("*/*")) == ([] if clean else ["made.txt", "script.sh"])


async def test_work_dir_is_made_and_keeps_the_scripts_files(tmp_path):
    executor = UnsafeLocalCodeExecutor(work_dir=str(tmp_path / "new folder"))
    await executor.execute("echo 'N = 7' >settings.py", "sh")
    assert (await executor.execute("import settings; print(settings.N)", "python")).stdout == "7\n"
    assert {path.name for path in (tmp_path / "new folder").iterdir()} <= {"settings.py", "__pycache__"}


async def test_missing_shell_and_unusable_work_dir_are_named(tmp_path):
    with pytest.raises(CodeExecutionError, match="'bash' was not found"):
        await UnsafeLocalCodeExecutor(env={"PATH": str(tmp_path)}).execute("true", "bash")
    (tmp_path / "a-file").touch()
    with pytest.raises(CodeExecutionError, match="a-file"):
        await UnsafeLocalCodeExecutor(work_dir=tmp_path / "a-file").execute("true", "sh")


CONFINES = """
import os, socket, sys, time
print(os.getuid(), [name for _, name in socket.if_nameindex()])
print(bool(os.statvfs("/").f_flag & os.ST_RDONLY))
try:
    socket.create_connection(("127.0.0.1", int(sys.stdin.read())))
except ConnectionRefusedError:
    print("no route to the test")
try:
    for _ in range(200):
        os.fork() or (time.sleep(60), os._exit(0))
except BlockingIOError:
    print("too many processes")
"""


async def test_container_has_no_network_no_root_and_few_processes(container):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = await container().execute(CONFINES, "python", str(listener.getsockname()[1]))
    assert result.stdout.splitlines() == [
        "65534 ['lo']",
        "True",
        "no route to the test",
        "too many processes",
    ]


async def test_container_is_killed_at_its_memory_limit(container):
    result = await container(memory_mb=64).execute("data = b'x' * 200_000_000", "python")
    assert result.exit_code == 137
    assert "64 MB of memory" in result.stderr


def is_running(podman):
    return any(found["State"] == "running" for found in podman.containers())


@pytest.mark.parametrize("started", [False, True])
async def test_cancel_removes_the_container(container, podman, started):
    running = asyncio.create_task(container().execute(FORKS + FOR_EVER, "python"))
    await until(lambda: is_running(podman) if started else podman.containers())
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running


async def test_container_does_not_outlive_a_killed_program(podman):
    def script_runs():
        if not is_running(podman):
            return False
        with docker.APIClient(podman.url) as api, suppress(psutil.NoSuchProcess):
            launcher = psutil.Process(api.inspect_container(podman.containers()[0])["State"]["Pid"])
            return any(child.name().startswith("python") for child in launcher.children())

    with killed_program(f"ContainerCodeExecutor({IMAGE!r})", FOR_EVER, DOCKER_HOST=podman.url):
        await until(script_runs)
    await until(lambda: not podman.containers())


async def test_image_that_cannot_be_pulled_is_named(podman):
    class Empty(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Empty) as registry:
        threading.Thread(target=registry.serve_forever, args=(0.01,), daemon=True).start()
        image = f"127.0.0.1:{registry.server_port}/missing:1"
        with pytest.raises(CodeExecutionError, match=image):
            await ContainerCodeExecutor(image, base_url=podman.url).execute("true", "sh")
        registry.shutdown()


async def test_container_killed_from_outside_is_a_failure(container, podman):
    running = asyncio.create_task(container().execute(FOR_EVER, "python"))
    await until(lambda: is_running(podman))
    with docker.APIClient(podman.url) as api, suppress(docker.errors.APIError):
        api.kill(podman.containers()[0])
    with pytest.raises(CodeExecutionError, match="ended before its script did"):
        await running


async def test_missing_extra_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "docker", None)
    with pytest.raises(MissingExtra, match=r"\.\[docker\]"):
        await ContainerCodeExecutor(base_url=f"unix://{tmp_path}/none.sock").execute("true", "sh")
