"""The CPU that five pass-through middlewares add to an agent's turn.

    python -m benchmarks.middleware

Each middleware overrides all four hooks. A turn has a tool call and two model calls, which go over HTTP to a
mock server in another process. Sessions are in memory, and have ten turns. The runners take turns, and a
figure is the median of the rounds' ratios. Text is not streamed past `on_output`, which saves work, so there
is also a figure without that hook. Exits with 1 if a ratio is over the limit.
"""

import asyncio
import multiprocessing
import statistics
import sys
import time

from plait.agents import LlmAgent
from plait.middleware import Middleware
from plait.models import OpenAIModel
from plait.runners import Runner
from plait.sessions import InMemorySessionService
from tests.support.model_server import ModelServer, call

LIMIT = 1.05
TURNS = 10
ROUNDS = 30
ANSWER = "Order A-17 left our warehouse this morning, and should reach you on Friday."


class Streaming(Middleware):
    async def on_input(self, ctx, message):
        return message

    async def on_model(self, ctx, request, call):
        return await call(request)

    async def on_tool(self, ctx, tool_call, call):
        return await call(tool_call)


class AllHooks(Streaming):
    async def on_output(self, ctx, text):
        return text


async def look_up(order: str):
    """Find an order."""
    return {"order": order, "state": "shipped"}


def serve(pipe):
    def reply(body):
        return ANSWER if body["messages"][-1]["role"] == "tool" else call("look_up", order="A-17")

    with ModelServer(default=reply) as server:
        pipe.send(server.url)
        pipe.recv()


async def measure(url):
    agent = LlmAgent("clerk", model=OpenAIModel("test", base_url=url), tools=[look_up])
    runners = [
        Runner("bench", agent, InMemorySessionService(), middleware=kind and [kind() for _ in range(5)])
        for kind in (None, AllHooks, Streaming)
    ]
    rounds = []
    for number in range(ROUNDS + 1):
        taken = [0.0] * len(runners)
        for turn in range(TURNS):
            for offset in range(len(runners)):
                index = (number + turn + offset) % len(runners)
                start = time.process_time()
                result = await runners[index].run("Where is it?", user_id="u", session_id=str(number))
                taken[index] += time.process_time() - start
                assert result.text == ANSWER
        rounds.append(taken)
    return rounds[1:]


def main():
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.Process(target=serve, args=(theirs,), daemon=True)
    server.start()
    rounds = asyncio.run(measure(ours.recv()))
    ours.send(None)
    server.join()
    print(
        f"a turn without middleware: {statistics.median(it[0] for it in rounds) * 1000 / TURNS:.1f} ms of CPU"
    )
    ratios = [statistics.median(it[index] / it[0] for it in rounds) for index in (1, 2)]
    print(f"all four hooks {ratios[0]:.3f}, without on_output {ratios[1]:.3f} (limit {LIMIT})")
    return max(ratios) > LIMIT


if __name__ == "__main__":
    sys.exit(main())
