"""Passing what a front end sends through the `on_input` hooks, before any of it is stored."""

from collections.abc import Awaitable, Callable, Container
from dataclasses import replace
from typing import Any

from plait.errors import InvalidArgument
from plait.runtime.deps import InputSource
from plait.runtime.front_end import FrontEndInput
from plait.types import Content, Part, as_content

Screen = Callable[[InputSource, Content], Awaitable[Content]]


async def screen_front_end(given: FrontEndInput, screen: Screen) -> FrontEndInput:
    """The names of the tools and of the state's keys stay as they are."""
    context = given.context and (await screen("context", as_content(given.context))).get_text()
    declared = [[tool["description"], tool["parameters"]] for tool in given.tools]
    declared = await _screen_texts("tools", declared, screen)
    tools = [
        tool | {"description": description, "parameters": parameters}
        for tool, (description, parameters) in zip(given.tools, declared, strict=True)
    ]
    values = await _screen_texts("state", list(given.state.values()), screen)
    return replace(given, context=context, tools=tools, state=dict(zip(given.state, values, strict=True)))


async def screen_tool_results(answers: Content, ids: Container[str | None], screen: Screen) -> Content:
    """`ids` name the answers that are results of a front end's tools. Each holds a text or a `Content`."""
    answers = answers.model_copy(deep=True)
    for each in answers.get_function_responses():
        for name, value in each.response.items() if each.id in ids else ():
            if isinstance(value, Content):
                each.response[name] = await screen("tool_result", value)
            elif value:
                each.response[name] = (await screen("tool_result", as_content(value))).get_text()
    return answers


async def _screen_texts(source: InputSource, data: Any, screen: Screen) -> Any:
    """JSON data with its texts screened. They are the parts of one message, since a hook may be slow."""
    found: dict[str, str] = {}
    _map_texts(data, lambda text: found.setdefault(text, text))
    if not found:
        return data
    given = Content(role="user", parts=[Part(text=text) for text in found])
    whole = given.get_text()
    screened = await screen(source, given)
    if screened.get_text() == whole:
        return data
    if len(screened.parts) != len(found):
        raise InvalidArgument(
            f"An on_input hook that changes a front end's {source} must return one part for each that it got. "
            f"To change nothing, return the message as it is when ctx.source is {source!r}."
        )
    texts = {text: part.text or "" for text, part in zip(found, screened.parts, strict=True)}
    return _map_texts(data, texts.__getitem__)


def _map_texts(data: Any, change: Callable[[str], str]) -> Any:
    if isinstance(data, dict):
        return {_map_texts(key, change): _map_texts(value, change) for key, value in data.items()}
    if isinstance(data, list):
        return [_map_texts(item, change) for item in data]
    return change(data) if data and isinstance(data, str) else data
