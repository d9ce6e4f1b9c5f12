"""The one step between a request and an adapter: after it, an adapter only has to translate."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from plait.models.base import LlmRequest
from plait.models.failures import Unusable
from plait.models.fitting.history import fit_history
from plait.models.fitting.schemas import FittedTool, OutputFormat, fit_output, fit_tools
from plait.models.fitting.settings import fit_settings, thinks
from plait.models.profiles import ModelProfile
from plait.types import Content, GenerateContentConfig, as_content

_CHOICES = ("auto", "none", "required")


@dataclass(frozen=True)
class Knowledge:
    """What is known of a server: its profile, and the items that it has refused.

    `cuts` maps the key of an item of the history to the number of characters to keep of it; 0 leaves it out.
    `fallbacks` maps the key of a schema to the number of its forms, strictest first, that were refused.
    """

    profile: ModelProfile
    cuts: Mapping[int, int] = field(default_factory=dict)
    fallbacks: Mapping[int, int] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class FittedRequest:
    """A request that has only what `profile` allows. `changes` says what a user should be warned of."""

    profile: ModelProfile
    instruction: str
    contents: list[Content]
    tools: list[FittedTool]
    tool_choice: str
    output: OutputFormat | None
    config: GenerateContentConfig
    changes: list[str]


def fit(request: LlmRequest, known: Knowledge) -> FittedRequest:
    profile = known.profile
    changes: list[str] = []
    config = fit_settings(request.config, profile, changes)
    tools = fit_tools(request.tools, profile, known.fallbacks, changes)
    tools, choice, demand = _fit_choice(request.tool_choice, tools, profile, config)
    output = None
    # Many servers enforce a format with a grammar, under which the model can't call a tool.
    if not tools or profile.schema_with_tools:
        output = fit_output(request, profile, known.fallbacks, changes)
    instruction = request.instruction
    if output and output.schema is None and "json" not in instruction.lower():
        # OpenAI refuses JSON mode unless a message has the word.
        instruction = f"{instruction}\n\nReply in JSON.".strip()
    contents = fit_history(request.contents, profile, known.cuts, [tool.name for tool in tools], changes)
    if demand:
        changes.append("it can't be forced to call a tool, so it is asked in words")
        contents[-1].parts.extend(as_content(demand).parts)
    if instruction and not profile.system_role:
        contents.insert(0, as_content(instruction))
        instruction = ""
        if len(contents) > 1 and contents[1].role == "user":
            contents[0].parts.extend(contents.pop(1).parts)
    return FittedRequest(
        profile=profile,
        instruction=instruction,
        contents=contents,
        tools=tools,
        tool_choice=choice,
        output=output,
        config=config,
        changes=changes,
    )


def _fit_choice(
    choice: str, tools: list[FittedTool], profile: ModelProfile, config: GenerateContentConfig
) -> tuple[list[FittedTool], str, str]:
    """The tools to offer, the choice to send, and the words that stand in for a choice that can't be sent."""
    if choice == "auto":
        return tools, choice, ""
    if choice == "none":
        return (tools, choice, "") if tools and choice in profile.tool_choices else ([], "auto", "")
    chosen = [tool for tool in tools if choice in ("required", tool.name)]
    if not chosen:
        offered = ", ".join(tool.name for tool in tools) or "none"
        raise Unusable(f"tool_choice is {choice!r}, but the tools on offer are: {offered}")
    if profile.forces_tools_while_thinking or not thinks(config, profile):
        if choice not in _CHOICES and "name" in profile.tool_choices:
            return tools, choice, ""
        if "required" in profile.tool_choices:
            return chosen, "required", ""
    return (
        tools,
        "auto",
        "Call one of your tools now." if choice in _CHOICES else f"Call the tool {choice} now.",
    )
