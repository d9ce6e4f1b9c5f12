"""One framework's agent, in a process of its own: `python turn_agents.py FRAMEWORK URL TURNS`.

Measures a batch of turns, and one more for each line of standard input. Prints JSON for each.
The peers run in another environment than Plait, so nothing here imports a framework until it is asked for.
"""

import asyncio
import json
import re
import sys
import tempfile
import time
from contextlib import AsyncExitStack

MODEL, KEY = "gpt-4o-mini", "not-a-key"
INSTRUCTION, QUESTION = "You answer questions about orders.", "Where is order A-17?"
PIECES = [f"word{number} " for number in range(200)]


async def look_up(order: str) -> str:
    """Find an order."""
    return f"{order} has shipped"


# Each of these makes an agent, and returns a function that runs a turn and gives the pieces that it streamed.


async def plait(url, stack):
    from plait.agents import LlmAgent
    from plait.models import OpenAIModel
    from plait.runners import Runner
    from plait.sessions import SqlSessionService

    sessions = SqlSessionService(f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/b.db")
    stack.push_async_callback(sessions.close)
    model = OpenAIModel(MODEL, KEY, url, api="chat")
    runner = Runner(
        "bench", LlmAgent("clerk", model=model, instruction=INSTRUCTION, tools=[look_up]), sessions
    )

    async def turn():
        events = runner.run_async(user_id="u", session_id=str(time.time_ns()), new_message=QUESTION)
        return [event.get_text() async for event in events if event.partial]

    return turn


async def openai_agents(url, stack):
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    model = agents.OpenAIChatCompletionsModel(MODEL, AsyncOpenAI(api_key=KEY, base_url=url))
    agent = agents.Agent(
        "clerk", instructions=INSTRUCTION, model=model, tools=[agents.function_tool(look_up)]
    )

    async def turn():
        return [
            event.data.delta
            async for event in agents.Runner.run_streamed(agent, QUESTION).stream_events()
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta"
        ]

    return turn


async def langchain(url, stack):
    import langsmith
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    langsmith.configure(enabled=False)
    model = ChatOpenAI(model=MODEL, api_key=KEY, base_url=url, use_responses_api=False)
    agent = create_agent(model, [look_up], system_prompt=INSTRUCTION)

    async def turn():
        stream = agent.astream({"messages": [{"role": "user", "content": QUESTION}]}, stream_mode="messages")
        return [message.content async for message, _ in stream if message.type == "AIMessageChunk"]

    return turn


async def pydantic_ai(url, stack):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    # It makes no spans unless it is asked to.
    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=url, api_key=KEY))
    agent = Agent(model, instructions=INSTRUCTION, tools=[look_up])

    async def turn():
        async with agent.run_stream(QUESTION) as result:
            return [text async for text in result.stream_text(delta=True, debounce_by=None)]

    return turn


async def client_alone(url, stack):
    """No agent, but the two requests through OpenAI's client, whose replies are read and not parsed."""
    from openai import AsyncOpenAI, AsyncStream

    client = AsyncOpenAI(api_key=KEY, base_url=url)

    async def read(text):
        body = {"stream": True, "tools": [look_up.__name__], "messages": [{"content": text}]}
        stream = await client.post(
            "/chat/completions", body=body, cast_to=object, stream=True, stream_cls=AsyncStream[object]
        )
        return [block async for block in stream.response.aiter_bytes()]

    async def turn():
        await read(QUESTION)
        blocks = await read(await look_up("A-17"))
        return re.findall(r"word\d+ ", b"".join(blocks).decode())

    return turn


async def measure(framework, url, turns):
    async with AsyncExitStack() as stack:
        turn, turns = await globals()[framework](url, stack), int(turns)
        while True:
            cpu, wall = time.process_time(), time.perf_counter()
            for _ in range(turns):
                assert list(filter(None, await turn())) == PIECES, f"{framework} did not stream each piece"
            cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
            print(json.dumps({"cpu": cpu / turns, "wall": wall / turns}), flush=True)
            if not sys.stdin.readline():
                return


if __name__ == "__main__":
    asyncio.run(measure(*sys.argv[1:]))
