"""Short ways to call a model in tests."""

from dataclasses import dataclass

from plait.models import LlmRequest, LlmResponse, ToolDeclaration
from plait.types import Content, FunctionResponse, GenerateContentConfig, Part, as_content

WEATHER = ToolDeclaration(
    "get_weather",
    "Get the current weather in a city.",
    {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
)
VERDICT = {"type": "object", "properties": {"rain": {"type": "boolean"}}, "required": ["rain"]}


@dataclass
class Answer:
    pieces: list[str]
    thoughts: str
    whole: LlmResponse

    @property
    def text(self):
        return self.whole.content.get_text()

    @property
    def calls(self):
        return [(call.name, call.args) for call in self.whole.content.get_function_calls()]


def request(*contents, instruction="", tools=(), output_schema=None, tool_choice="auto", **config):
    return LlmRequest(
        contents=[as_content(content) for content in contents or ["Hello"]],
        instruction=instruction,
        tools=tools,
        output_schema=output_schema,
        tool_choice=tool_choice,
        config=GenerateContentConfig(**config),
    )


async def ask(model, *contents, **options):
    *partials, whole = [response async for response in model.generate(request(*contents, **options))]
    assert all(response.partial for response in partials)
    assert not whole.partial
    assert whole.content.role == "model"
    parts = [part for response in partials for part in response.content.parts]
    thoughts = "".join(part.text for part in parts if part.thought)
    return Answer([part.text for part in parts if not part.thought], thoughts, whole)


def results(message, **response):
    """The user message that answers each of `message`'s tool calls with `response`."""
    answers = [
        FunctionResponse(id=c.id, name=c.name, response=response) for c in message.get_function_calls()
    ]
    return Content(role="user", parts=[Part(function_response=answer) for answer in answers])


def user(*parts):
    return Content(role="user", parts=[Part(text=it) if isinstance(it, str) else it for it in parts])
