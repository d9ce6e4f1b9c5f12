"""What each model and server takes, as data."""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from pydantic import ConfigDict, ValidationError, field_validator

from plait.errors import InvalidArgument
from plait.types import Data, explain

Setting = Literal[
    "temperature", "top_p", "top_k", "stop_sequences", "presence_penalty", "frequency_penalty", "seed"
]
# From least thinking to most.
THINKING_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
AUDIO_FORMATS = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mpeg": "mp3", "audio/mp3": "mp3"}
PDF = "application/pdf"


class ModelProfile(Data):
    """What a model and its server take. The defaults suit an unknown server with OpenAI's chat API.

    Pass one as a model's `profile`: the fields that you set replace what Plait knows or learns.
    The manual's page on models explains each field.
    """

    model_config = ConfigDict(frozen=True)

    api: Literal["chat", "responses"] = "chat"

    unsupported_settings: frozenset[Setting] = frozenset()
    unsupported_while_thinking: frozenset[Setting] = frozenset()
    temperature_with_top_p: bool = True
    unsupported_fields: frozenset[str] = frozenset()
    max_tokens_field: str = "max_tokens"

    thinking_levels: tuple[str, ...] | None = None
    thinking_budget: bool = False
    thinks_by_default: bool = False
    thinking_off: str = "disabled"
    think_tags: tuple[str, ...] = ("think", "thinking", "thought")
    required_reasoning_field: str | None = None
    placeholder_signature: str | None = None

    tool_choices: frozenset[Literal["none", "required", "name"]] = frozenset({"none", "required", "name"})
    forces_tools_while_thinking: bool = True
    strict_schemas: Literal["off", "all_required", "nullable", "optional"] = "all_required"
    schema_with_tools: bool = False

    call_id_pattern: str = ".+"
    system_role: bool = True
    user_first: bool = False
    user_after_tool: bool = True
    calls_without_tools: bool = True

    file_types: tuple[str, ...] = ("",)
    url_types: tuple[str, ...] = ("image/",)
    file_ids: bool = True

    @field_validator("call_id_pattern")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return pattern


class _Row(NamedTuple):
    """`facts` hold where all three patterns match. `model` matches from the start of the name's last part."""

    facts: dict[str, Any]
    model: str = ""
    adapter: str = ""
    host: str = ""


def _levels(least: str, most: str, *, off: bool = False) -> tuple[str, ...]:
    levels = THINKING_LEVELS[THINKING_LEVELS.index(least) : THINKING_LEVELS.index(most) + 1]
    return ("none", *levels) if off else levels


_OPENAI = r"(.+\.)?api\.openai\.com$"
_GPT = r"gpt-\d|o\d"
_SAMPLING = {"temperature", "top_p", "top_k"}
_PENALTIES = {"presence_penalty", "frequency_penalty"}
_FOREIGN_FIELDS = {"reasoning", "reasoning_content", "reasoning_details", "extra_content"}
_MISTRAL_IDS = "[a-zA-Z0-9]{9}"

# Every row that matches applies, and a later row wins. Sets of unsupported things add up.
_TABLE = (
    # OpenAI's models, wherever they are served.
    _Row({"call_id_pattern": ".{1,40}", "unsupported_settings": {"top_k"}}, _GPT),
    _Row({"strict_schemas": "nullable", "schema_with_tools": True, "think_tags": ()}, _GPT),
    _Row({"file_types": (*IMAGES, "application/", *AUDIO_FORMATS)}, _GPT),
    _Row({"thinking_levels": ()}, "gpt-[34]"),
    _Row({"unsupported_while_thinking": _SAMPLING | _PENALTIES | {"stop_sequences"}}, r"gpt-[5-9]|o\d"),
    _Row({"thinks_by_default": True, "max_tokens_field": "max_completion_tokens"}, r"gpt-[5-9]|o\d"),
    _Row({"thinking_levels": _levels("low", "high")}, r"o\d|gpt-oss"),
    _Row({"thinking_levels": _levels("minimal", "high")}, "gpt-5"),
    _Row({"thinking_levels": _levels("low", "xhigh", off=True)}, r"gpt-5\.[2-5]"),
    _Row({"thinking_levels": _levels("low", "high", off=True)}, r"gpt-5\.1"),
    _Row({"thinks_by_default": False}, r"gpt-5\.[1-4](?!.*-(pro|chat))"),
    _Row({"thinking_levels": _levels("medium", "xhigh")}, r"gpt-5\.\d-pro"),
    _Row({"thinking_levels": _levels("low", "max")}, "gpt-[6-9]"),
    _Row({"thinking_levels": _levels("low", "max", off=True)}, r"gpt-(5\.6|6-sol|6-luna|6\.1-terra)"),
    # Anthropic's API, and then its models, wherever they are served.
    _Row({"unsupported_settings": _PENALTIES | {"seed"}, "user_first": True}, adapter="anthropic"),
    _Row({"thinking_levels": _levels("low", "max", off=True), "thinking_budget": True}, adapter="anthropic"),
    _Row({"call_id_pattern": r"[\w-]+", "calls_without_tools": False}, adapter="anthropic"),
    _Row({"file_types": (*IMAGES, PDF), "url_types": (*IMAGES, PDF)}, adapter="anthropic"),
    _Row({"strict_schemas": "optional"}, adapter="anthropic"),
    _Row({"unsupported_while_thinking": _SAMPLING, "temperature_with_top_p": False}, "claude-"),
    _Row({"call_id_pattern": r"[\w-]+", "think_tags": ()}, "claude-"),
    _Row({"schema_with_tools": True}, "claude-", "anthropic"),
    _Row({"thinking_levels": ("none",)}, r"claude-(3|\w+-4(-[015]\b|-\d{8}|$))", "anthropic"),
    _Row({"thinking_levels": ("none", "low", "medium", "high", "max")}, r"claude-\w+-4[-.]6"),
    _Row({"unsupported_settings": _SAMPLING, "thinking_budget": False}, r"claude-[a-z]+-(4[-.][78]|[5-9])\b"),
    _Row({"thinks_by_default": True}, r"claude-[a-z]+-[5-9]\b"),
    _Row({"thinking_levels": _levels("low", "max")}, "claude-(fable|mythos|opus-5[-.]5)"),
    _Row({"thinking_off": "between_tools"}, "claude-sonnet-5[-.]5"),
    _Row({"tool_choices": {"none"}}, "claude-((fable|mythos)-5[-.][12]|(opus|sonnet)-5[-.]5)"),
    # Other models.
    _Row({"call_id_pattern": _MISTRAL_IDS, "user_after_tool": False}, r"(open-)?\w*(stral|xtral)"),
    _Row({"system_role": False, "user_first": True}, r"gemma-?[12]\b"),
    # Servers.
    _Row({"max_tokens_field": "max_completion_tokens", "call_id_pattern": ".{1,40}"}, host=_OPENAI),
    _Row({"unsupported_fields": _FOREIGN_FIELDS}, adapter="openai", host=_OPENAI),
    _Row({"api": "responses"}, r"gpt-(5\.[6-9]|[6-9]|daybreak|rosalind)", "openai", _OPENAI),
    _Row({"api": "responses"}, r".*(-pro\b|codex|deep-research)", "openai", _OPENAI),
    _Row({"unsupported_fields": _FOREIGN_FIELDS - {"reasoning"}}, host=r"api\.groq\.com$"),
    _Row({"required_reasoning_field": "reasoning_content"}, host=r"api\.(deepseek\.com|moonshot\.(ai|cn))$"),
    _Row({"thinks_by_default": True}, "deepseek-(flash|v4|reasoner)", host=r"api\.deepseek\.com$"),
    _Row({"forces_tools_while_thinking": False}, host=r"api\.deepseek\.com$"),
    _Row({"tool_choices": {"none"}}, host=r"api\.moonshot\.(ai|cn)$"),
    _Row({"call_id_pattern": _MISTRAL_IDS, "unsupported_fields": _FOREIGN_FIELDS}, host=r"api\.mistral\.ai$"),
    _Row(
        {"placeholder_signature": "skip_thought_signature_validator"},
        "gemini",
        host=r".*\.googleapis\.com$",
    ),
    # llama.cpp holds a reply to its schema without being asked, and takes no tool's name as a choice.
    _Row({"strict_schemas": "off", "tool_choices": {"none", "required"}}, adapter="llama.cpp"),
    _Row({"file_types": (), "url_types": (), "file_ids": False}, adapter="llama.cpp"),
    # LangChain has no common way to ask for thinking or for a strict schema.
    _Row({"thinking_levels": (), "thinking_budget": False, "strict_schemas": "off"}, adapter="langchain"),
    _Row({"url_types": ("",), "calls_without_tools": False}, adapter="langchain"),
    # Some of its integrations take the choice "none" for a tool's name.
    _Row({"tool_choices": {"required", "name"}}, adapter="langchain"),
)


def known_profile(adapter: str, model_name: str, host: str = "") -> ModelProfile:
    """What the table says of a model. Its name may have a gateway's prefix, as in "openai/gpt-6-luna"."""
    name = re.sub(r"^.*/|^ft:|^([a-z]+\.)+", "", model_name.lower())
    facts: dict[str, Any] = {}
    for row in _TABLE:
        if re.match(row.model, name) and re.match(row.adapter, adapter) and re.match(row.host, host):
            for field, value in row.facts.items():
                facts[field] = facts.get(field, set()) | value if field.startswith("unsupported") else value
    return ModelProfile(**facts)


def overrides(profile: ModelProfile | Mapping[str, Any] | None) -> dict[str, Any]:
    """The fields that a user's `profile` argument sets."""
    if not isinstance(profile, ModelProfile | Mapping | None):
        raise InvalidArgument(f"profile is a ModelProfile or a dict, not {type(profile).__name__}.")
    try:
        given = profile if isinstance(profile, ModelProfile) else ModelProfile(**(profile or {}))
    except ValidationError as error:
        raise InvalidArgument(f"This is not a valid profile: {explain(error)}") from None
    return {field: getattr(given, field) for field in given.model_fields_set}
