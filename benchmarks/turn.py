"""A whole agent turn over HTTP: Plait on SQLite, against frameworks that store nothing.

    python -m benchmarks.turn --peers PYTHON [--rounds N] [--chart FILE.svg]

A turn starts a conversation. The model calls a tool, and then streams an answer of 200 pieces, each of which the
agent's caller must receive. All use OpenAI's chat completions API, which this process mocks. Each agent has a
process of its own, and they take turns at short batches. `--peers` is a Python that has the packages of
benchmarks/turn_peers.txt. Prints a Markdown table, and exits with 1 if Plait misses a target.
"""

import argparse
import json
import statistics
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from benchmarks.chart import bars
from benchmarks.measuring import Targets, batches, in_turn, median_ratio, row, table
from benchmarks.turn_agents import MODEL, PIECES

AGENTS = Path(__file__).with_name("turn_agents.py")
PEERS = {"openai_agents": "OpenAI Agents", "langchain": "LangChain", "pydantic_ai": "Pydantic AI"}
NAMES = {"plait": "Plait", **PEERS, "client_alone": "HTTP client alone"}
# The seconds between pieces, the turns in a batch, and the most CPU that Plait may use for the fastest peer's.
CASES = {"Pieces at once": (0, 6, 0.6), "Pieces a millisecond apart": (0.001, 2, 0.8)}


def reply(deltas, finish_reason):
    """A streamed chat completion, with one HTTP chunk for each event."""
    about = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": MODEL}
    choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": finish_reason})
    usage = {"prompt_tokens": 60, "completion_tokens": len(deltas), "total_tokens": 60 + len(deltas)}
    chunks = [*(about | {"choices": [choice]} for choice in choices), about | {"choices": [], "usage": usage}]
    events = [f"data: {data}\n\n".encode() for data in (*map(json.dumps, chunks), "[DONE]")]
    return [b"%x\r\n%s\r\n" % (len(event), event) for event in (*events, b"")]


CALL = {"id": "call_1", "type": "function", "function": {"name": "look_up", "arguments": '{"order": "A-17"}'}}
TOOL_CALL = reply([{"role": "assistant", "tool_calls": [{"index": 0, **CALL}]}], "tool_calls")
ANSWER = reply([{"role": "assistant", "content": ""}, *({"content": piece} for piece in PIECES)], "stop")


class Completions(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if not (self.path == "/v1/chat/completions" and body["stream"] and body["tools"]):
            self.send_error(400)
            return
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        # Only an agent that has run the tool gets the answer.
        chunks = ANSWER if "A-17 has shipped" in str(body["messages"][-1]["content"]) else TOOL_CALL
        if chunks is ANSWER and self.server.gap:
            for chunk in chunks[:-3]:
                self.wfile.write(chunk)
                time.sleep(self.server.gap)
            chunks = chunks[-3:]
        self.wfile.write(b"".join(chunks))

    def log_message(self, *_):
        pass


@contextmanager
def model_server(gap):
    with ThreadingHTTPServer(("127.0.0.1", 0), Completions) as server:
        server.gap = gap
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def measure(peers, gap, turns, rounds):
    with model_server(gap) as url, ExitStack() as stack:
        measures = {
            name: stack.enter_context(
                batches(peers if name in PEERS else sys.executable, AGENTS, name, url, turns)
            )
            for name in NAMES
        }
        return in_turn(measures, rounds)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peers", required=True)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    targets, charted = Targets(), {}
    table("A turn: CPU, wall", *NAMES.values(), "Plait's CPU over the fastest peer's", "Target")
    for label, (gap, turns, limit) in CASES.items():
        rounds = measure(options.peers, gap, turns, options.rounds)
        cpu, wall = (
            {name: statistics.median(each[name][clock] for each in rounds) * 1000 for name in NAMES}
            for clock in ("cpu", "wall")
        )
        fastest = min(PEERS, key=cpu.get)
        ratios = {name: median_ratio(rounds, name, fastest, "cpu") for name in NAMES}
        times = (f"{cpu[name]:.1f}, {wall[name]:.0f} ms" for name in NAMES)
        row(label, *times, f"{ratios['plait']:.2f}×", targets.judge(label, ratios["plait"], limit))
        charted[label] = {NAMES[name]: ratios[name] for name in ("plait", *PEERS)}
    if options.chart:
        title = "CPU time of an agent's turn, as a multiple of the fastest peer's. Shorter is better."
        options.chart.write_text(bars(title, charted))
    targets.exit_if_missed()


if __name__ == "__main__":
    main()
