"""Messages and generation settings, with the field names of `google.genai.types`."""

import mimetypes
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from plait.errors import InvalidArgument

__all__ = [
    "Blob",
    "Content",
    "FileData",
    "FunctionCall",
    "FunctionResponse",
    "GenerateContentConfig",
    "Part",
    "ThinkingConfig",
    "UsageMetadata",
]

_PROBLEMS_SHOWN = 20


class Data(BaseModel):
    # `from_attributes` is what lets a `google.genai` object stand in for one of ours.
    model_config = ConfigDict(
        extra="forbid",
        from_attributes=True,
        defer_build=True,
        ser_json_bytes="base64",
        val_json_bytes="base64",
    )


D = TypeVar("D", bound=Data)
_set_values, _set_given, _set_extra, _set_private = (
    vars(BaseModel)[slot].__set__
    for slot in ("__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")
)


def unchecked(kind: type[D], fields: dict[str, Any]) -> D:
    """Build a model of fields that are known to be valid. They must include all that have no constant default.

    This is for what each step and each streamed piece needs. `model_construct` would be slower than validating.
    """
    data = object.__new__(kind)
    _set_values(data, field_defaults(kind) | fields)
    _set_given(data, set(fields))
    _set_extra(data, None)
    _set_private(data, None)
    return data


@cache
def field_defaults(kind: type[Data]) -> dict[str, Any]:
    return {name: field.default for name, field in kind.model_fields.items()}


class Blob(Data):
    """Bytes inside a message, such as an image."""

    data: bytes
    mime_type: str


class FileData(Data):
    """A file that the model's provider fetches by its address."""

    file_uri: str
    mime_type: str | None = None


class FunctionCall(Data):
    """A model's request to run a tool. `unparsed_args` holds arguments that were no JSON object."""

    id: str | None = None
    name: str
    args: dict[str, Any] = Field(default_factory=dict)
    unparsed_args: str | None = None

    @field_validator("args", mode="before")
    @classmethod
    def _none_is_empty(cls, args: Any) -> Any:
        return {} if args is None else args


class FunctionResponse(Data):
    """A tool's result, or the answer to an interrupt. `id` names the call or the interrupt.

    `parts` holds the images and files that the tool returned.
    """

    id: str | None = None
    name: str | None = None
    response: dict[str, Any] = Field(default_factory=dict)
    parts: "list[Part] | None" = Field(default=None, exclude_if=lambda parts: parts is None)

    @field_validator("response", mode="before")
    @classmethod
    def _none_is_empty(cls, response: Any) -> Any:
        return {} if response is None else response


class Part(Data):
    """One piece of a message. With `thought`, its text is the model's reasoning, not its reply."""

    text: str | None = None
    thought: bool | None = None
    thought_signature: bytes | None = None
    inline_data: Blob | None = None
    file_data: FileData | None = None
    function_call: FunctionCall | None = None
    function_response: FunctionResponse | None = None

    @classmethod
    def from_text(cls, text: str) -> Self:
        """A part that holds text."""
        return cls(text=text)

    @classmethod
    def from_bytes(cls, data: bytes, mime_type: str) -> Self:
        """A part that holds an image or another file."""
        return cls(inline_data=Blob(data=data, mime_type=mime_type))

    @classmethod
    def from_uri(cls, file_uri: str, mime_type: str | None = None) -> Self:
        """A part that points to a file. Its type is taken from its name unless given."""
        mime_type = mime_type or mimetypes.guess_type(file_uri)[0]
        return cls(file_data=FileData(file_uri=file_uri, mime_type=mime_type))

    @classmethod
    def from_file(cls, path: str | Path) -> Self:
        """A part that holds a local file, whose type is taken from its name."""
        mime_type = mimetypes.guess_type(path)[0]
        if mime_type is None:
            raise InvalidArgument(f"The type of '{path}' is not clear from its name. Use Part.from_bytes.")
        return cls.from_bytes(Path(path).read_bytes(), mime_type)

    @classmethod
    def from_function_call(cls, name: str, args: dict[str, Any]) -> Self:
        """A part that asks for a tool to be run."""
        return cls(function_call=FunctionCall(name=name, args=args))

    @classmethod
    def from_function_response(cls, name: str, response: dict[str, Any]) -> Self:
        """A part that holds a tool's result."""
        return cls(function_response=FunctionResponse(name=name, response=response))


class Content(Data):
    """A message. `role` is `"user"` (the default) or `"model"`; in history, `author` says whose it is."""

    role: str | None = None
    parts: list[Part] = Field(default_factory=list)
    author: str | None = None

    @field_validator("parts", mode="before")
    @classmethod
    def _none_is_empty(cls, parts: Any) -> Any:
        return [] if parts is None else parts

    def get_text(self) -> str:
        """The message's text, without thoughts."""
        return "".join([part.text for part in self.parts if part.text and not part.thought])

    def get_function_calls(self) -> list[FunctionCall]:
        """The tool calls that the message asks for."""
        return [part.function_call for part in self.parts if part.function_call]

    def get_function_responses(self) -> list[FunctionResponse]:
        """The tool results, or answers, that the message holds."""
        return [part.function_response for part in self.parts if part.function_response]


class ThinkingConfig(Data):
    """How much a reasoning model may think: a budget in tokens, or a level such as `"low"`."""

    include_thoughts: bool | None = None
    thinking_budget: int | None = None
    thinking_level: str | None = None


class GenerateContentConfig(Data):
    """Settings for a model call. `response_schema` is a pydantic model or a JSON Schema."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    max_output_tokens: int | None = None
    stop_sequences: list[str] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    response_mime_type: str | None = None
    response_schema: Any = None
    thinking_config: ThinkingConfig | None = None


class UsageMetadata(Data):
    """Token counts. Cache reads and writes are part of the prompt's, and thoughts part of the candidates'.

    `cost` is in dollars, or `None` if that of any of the calls is unknown.
    """

    prompt_token_count: int = 0
    candidates_token_count: int = 0
    total_token_count: int = 0
    cached_content_token_count: int = 0
    thoughts_token_count: int = 0
    cache_write_token_count: int = 0
    cost: float | None = Field(default_factory=lambda counts: None if any(counts.values()) else 0.0)

    def __add__(self, other: "UsageMetadata") -> "UsageMetadata":
        counts = {name: count + getattr(other, name) for name, count in self if name != "cost"}
        cost = None if self.cost is None or other.cost is None else round(self.cost + other.cost, 12)
        return UsageMetadata(**counts, cost=cost)


def as_content(value: object, role: str = "user") -> Content:
    """A message from text, a dict, or a `Content` of Plait's or of `google.genai`."""
    if isinstance(value, Content):
        return value
    if isinstance(value, str):
        return Content(role=role, parts=[Part(text=value)])
    if not isinstance(value, dict) and not hasattr(value, "parts"):
        raise InvalidArgument(f"A message is a Content or a str, not {type(value).__name__}.")
    if isinstance(value, dict) and value and not value.keys() & Content.model_fields.keys():
        raise InvalidArgument(
            f"This is not a valid message: a dict needs 'parts', and its first key is {next(iter(value))!r:.60}. "
            "Send text or a Content. To answer interrupts, send answer({id: response})."
        )
    try:
        return Content.model_validate(value)
    except ValidationError as error:
        raise InvalidArgument(f"This is not a valid message: {explain(error)}") from None


def explain(error: ValidationError) -> str:
    """A validation error's first problems on one line, without the rejected values."""
    problems = [
        f"{'.'.join(map(str, problem['loc'])):.200}: {problem['msg']}" if problem["loc"] else problem["msg"]
        for problem in error.errors()[:_PROBLEMS_SHOWN]
    ]
    if (more := error.error_count() - _PROBLEMS_SHOWN) > 0:
        problems.append(f"and {more:,} more")
    return "; ".join(problems)
