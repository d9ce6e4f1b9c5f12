"""1,000 turns with tools under a window of 8,000 tokens: `python -m benchmarks.window`.

Each request is counted with SmolLM2's tokenizer, whose small vocabulary spends a token on each digit and
about two on a Chinese character. The scripted model reports that count as its usage, or reports none.
The machine's speed drifts, so late turns alternate with those of a second session whose window has just filled.
"""

import asyncio
import json
import random
import statistics
import sys
import time
from functools import cache

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from plait.agents import LlmAgent, Window
from plait.models import LlmResponse, Model
from plait.runners import Runner
from plait.sessions import InMemorySessionService
from plait.types import Content, FunctionCall, Part, UsageMetadata

TURNS = 1000
COMPARED = 100
MAX_TOKENS = 8000
ENGLISH = (
    "the order was sent last week and should have arrived but the customer asks for a refund of shipping"
)
CHINESE = "订单 上周 已经 发出 应该 到达 但是 客户 要求 退还 运费 仓库 正在 检查 包裹 请 耐心 等待 谢谢"
TEXTS = {
    "English": lambda rng, size: " ".join(rng.choices(ENGLISH.split(), k=size)),
    "Chinese": lambda rng, size: "".join(rng.choices(CHINESE.split(), k=size // 3)),
    "Numeric JSON": lambda rng, size: json.dumps(
        [round(rng.uniform(-999, 999), 2) for _ in range(size // 8)]
    ),
}


@cache
def tokenizer():
    return Tokenizer.from_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))


@cache
def count(role, text):
    return len(tokenizer().encode(f"<|im_start|>{role}\n{text}<|im_end|>\n").ids)


def rendered(request):
    """The request's messages, as a chat template would write them."""

    def shown(part):
        if call := part.function_call:
            body = json.dumps({"name": call.name, "arguments": call.args}, ensure_ascii=False)
            return f"<tool_call>{body}</tool_call>"
        if result := part.function_response:
            return f"<tool_response>{json.dumps(result.response, ensure_ascii=False)}</tool_response>"
        return part.text

    tools = [
        {"name": t.name, "description": t.description, "parameters": t.parameters} for t in request.tools
    ]
    system = ("system", f"{request.instruction}\n{json.dumps(tools)}")
    return [system, *((message.role, "".join(map(shown, message.parts))) for message in request.contents)]


class Counting(Model):
    """Notes each request's size and whether it extends the last. `cpu` is the time that this takes."""

    model_name = "counting"

    def __init__(self, reply, reports):
        self.reply, self.reports = reply, reports
        self.sizes, self.extends, self.cpu, self._last = [], [], 0.0, []

    async def generate(self, request):
        started, messages = time.process_time(), rendered(request)
        self.sizes.append(tokens := sum(count(*message) for message in messages))
        self.extends.append(messages[: len(self._last)] == self._last)
        self._last = messages
        usage = UsageMetadata(prompt_token_count=tokens, total_token_count=tokens) if self.reports else None
        response = LlmResponse(content=Content(role="model", parts=[self.reply(request)]), usage=usage)
        self.cpu += time.process_time() - started
        yield response


class Conversation:
    def __init__(self, text, reports):
        rng = random.Random(1)
        self.text = lambda size: text(rng, size)
        self.lookups = 0

        async def look_up(order: int) -> str:
            """Look up an order."""
            self.lookups += 1
            return self.text(5000 if self.lookups % 25 == 0 else 80)

        def reply(request):
            if request.contents[-1].get_function_responses():
                return Part(text=self.text(40))
            return Part(function_call=FunctionCall(id=f"c{self.lookups}", name="look_up", args={"order": 7}))

        self.model = Counting(reply, reports)
        self.summarizer = Counting(lambda request: Part(text=self.text(300)), reports)
        window = Window(MAX_TOKENS, self.summarizer)
        agent = LlmAgent("desk", model=self.model, instruction="Help.", tools=[look_up], window=window)
        self.runner = Runner("app", agent, InMemorySessionService())

    async def turn(self):
        """The turn's tokens, summaries included, and its CPU time without the models' own."""
        models, message = (self.model, self.summarizer), self.text(24)
        known = [len(model.sizes) for model in models]
        started = time.process_time() - sum(model.cpu for model in models)
        await self.runner.run(message, user_id="u", session_id="s")
        cpu = time.process_time() - sum(model.cpu for model in models) - started
        return sum(sum(model.sizes[start:]) for model, start in zip(models, known, strict=True)), cpu


async def measure(name, reports):
    late, early = Conversation(TEXTS[name], reports), Conversation(TEXTS[name], reports)
    for _ in range(TURNS - COMPARED):
        await late.turn()
    while not early.summarizer.sizes:
        await early.turn()
    turns = [(*await late.turn(), *await early.turn()) for _ in range(COMPARED)]
    tokens, cpu, early_tokens, early_cpu = zip(*turns, strict=True)
    largest = max(late.model.sizes + late.summarizer.sizes)
    ratios = sum(tokens) / sum(early_tokens), statistics.median(cpu) / statistics.median(early_cpu)
    extending = statistics.mean(late.model.extends[1:])
    print(
        f"| {name} | {'reported' if reports else 'none'} | {largest:,} | {ratios[0]:.2f}× | {ratios[1]:.2f}× "
        f"| {extending:.0%} | {len(late.summarizer.sizes)} | {statistics.median(cpu) * 1000:.1f} ms |",
        flush=True,
    )
    return largest <= MAX_TOKENS and max(ratios) <= 1.3 and extending >= 0.8


async def main():
    print("| Text | Usage | Largest request | Late tokens | Late CPU | Extending | Summaries | A late turn |")
    print("|---" * 8 + "|")
    return all([await measure(name, reports) for name in TEXTS for reports in (True, False)])


if __name__ == "__main__":
    sys.exit(0 if asyncio.run(main()) else "A target was missed.")
