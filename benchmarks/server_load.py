"""`plait serve` on SQLite under 2,000 streaming runs at once, for 10,000 runs.

    python -m benchmarks.server_load [RUNS]

Each run has a connection and a session of its own, and a scripted model that streams 20 words. The
model answers none of the first 2,000 until all have reached it. Every stream is checked for each stored
event and each word. Memory is the server's resident set. It counts as flat if its median over the last
fifth of the runs is within 5% of that over the second fifth; the first fills the caches.
Exits with 1 if a run goes wrong, or memory is over a limit.
"""

import asyncio
import json
import resource
import statistics
import sys
import tempfile
import time

import psutil

from plait.agents import LlmAgent
from plait.testing import ScriptedModel

CONCURRENT = 2000
RUNS = 10_000
WORDS = 20
LIMIT_MB = 500
LIMIT_GROWTH = 1.05


def reply_to(message):
    return " ".join(f"{message}.{word}" for word in range(WORDS))


def root_agent():
    arrived, all_here = 0, asyncio.Event()

    async def respond(request):
        nonlocal arrived
        if (arrived := arrived + 1) == CONCURRENT:
            all_here.set()
        await all_here.wait()
        return reply_to(request.contents[-1].get_text())

    return LlmAgent("load", model=ScriptedModel(respond, record=False))


async def stream(port, number):
    """The frames of one run. A full HTTP client would take much of the CPU from the server."""
    body = json.dumps({"message": str(number)})
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(
            f"POST /v1/users/u{number % CONCURRENT}/sessions/s{number}/runs HTTP/1.1\r\nHost: localhost\r\n"
            f"Accept: text/event-stream\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        head, text = await reader.readuntil(b"\r\n\r\n"), b""
        if not head.startswith(b"HTTP/1.1 200"):
            raise ValueError(head.splitlines()[0])
        while size := int(await reader.readline(), 16):
            text += (await reader.readexactly(size + 2))[:-2]
    finally:
        writer.close()
    frames = [dict(line.split(": ", 1) for line in it.splitlines()) for it in text.decode().split("\n\n")]
    return [frame | {"data": json.loads(frame["data"])} for frame in frames if "data" in frame]


def check(frames, number):
    *events, result = frames
    ids = [int(frame["id"]) for frame in events if "id" in frame]
    words = [frame["data"]["content"]["parts"][0]["text"] for frame in events if "id" not in frame]
    if (result.get("event"), result["data"].get("text")) != ("result", reply_to(number)):
        raise ValueError(f"wrong result {result}")
    if ids != list(range(1, len(ids) + 1)) or events[-1]["data"].get("outcome") != "completed":
        raise ValueError(f"lost events among {ids}")
    if "".join(words) != reply_to(number):
        raise ValueError(f"lost words among {words}")


async def load(port, server, runs):
    numbers, errors, megabytes, events = iter(range(runs)), [], [], 0

    async def client():
        nonlocal events
        for number in numbers:
            try:
                frames = await asyncio.wait_for(stream(port, number), 900)
                events += len(frames) - 1
                check(frames, number)
            except (OSError, EOFError, ValueError) as error:
                errors.append(f"run {number}: {error!r}")
            megabytes.append(server.memory_info().rss / 1e6)

    start, cpu = time.perf_counter(), sum(server.cpu_times()[:2])
    await asyncio.gather(*(client() for _ in range(CONCURRENT)))
    seconds, cpu = time.perf_counter() - start, sum(server.cpu_times()[:2]) - cpu
    fifths = [statistics.median(megabytes[n * runs // 5 : (n + 1) * runs // 5]) for n in range(5)]
    growth = fifths[-1] / fifths[1]
    print(f"{runs} runs, {CONCURRENT} at once: {len(errors)} errors, {events} events", *errors[:5], sep="\n")
    print(f"{runs / seconds:.0f} runs/s, {cpu / runs * 1000:.1f} ms of the server's CPU each")
    print(f"memory by fifth: {', '.join(f'{each:.0f}' for each in fifths)} MB")
    print(f"growth {growth:.3f} (limit {LIMIT_GROWTH})")
    return bool(errors) or growth > LIMIT_GROWTH


async def main(runs):
    if runs < CONCURRENT:
        return f"Give at least {CONCURRENT} runs."
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * CONCURRENT, most_files))
    with tempfile.TemporaryDirectory() as folder:
        server = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "plait", "serve", __file__, "--port=0", "--db=s.db", "--memory=m.db"),
            # A client may begin its next run just before the server has let go of its last.
            f"--max-runs={2 * CONCURRENT}",
            cwd=folder,
            stdout=asyncio.subprocess.PIPE,
        )
        try:
            port = int((await server.stdout.readline()).rpartition(b":")[2])
            has_failed = await load(port, psutil.Process(server.pid), runs)
        finally:
            server.terminate()
            await server.wait()
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6
    print(f"peak {peak:.0f} MB (limit {LIMIT_MB})")
    return has_failed or peak > LIMIT_MB


if __name__ == "__main__":
    sys.exit(asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else RUNS)))
