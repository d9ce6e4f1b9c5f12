"""What every model adapter takes and gives."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from plait.types import Content, GenerateContentConfig, UsageMetadata

FinishReason = Literal["stop", "max_tokens"]


@dataclass(frozen=True, slots=True)
class ToolDeclaration:
    """A tool as a model is told of it. `parameters` is the JSON Schema of an object."""

    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class LlmRequest:
    """One call to a model.

    `contents` has the roles `"user"` and `"model"`, may repeat a role, and ends on a user message.
    The results of a message's tool calls are the `function_response` parts of the user message after it.
    `output_schema` is a JSON Schema for the reply's text; with `tools` too, the model must stay free to
    call them. The caller validates the reply.
    `tool_choice` is `"auto"`, `"none"`, `"required"`, or the name of the tool that the model must call.
    """

    contents: Sequence[Content]
    instruction: str = ""
    tools: Sequence[ToolDeclaration] = ()
    output_schema: dict[str, Any] | None = None
    config: GenerateContentConfig = field(default_factory=GenerateContentConfig)
    tool_choice: str = "auto"


@dataclass(frozen=True, slots=True, kw_only=True)
class LlmResponse:
    """A piece of a reply's text or thoughts if `partial`, else the whole reply.

    `model_name` is set when another model than the one that was called gave the reply. A whole reply
    also says where it came from: `served_model` is the name that the server reported, and `provider` and
    `server_url` are those of the model that replied.
    """

    content: Content
    partial: bool = False
    id: str | None = None
    finish_reason: FinishReason = "stop"
    usage: UsageMetadata | None = None
    model_name: str | None = None
    served_model: str | None = None
    provider: str | None = None
    server_url: str | None = None


class Model(ABC):
    """A chat model. Subclass it and write `generate` to add a provider."""

    model_name: str
    # For traces: OpenTelemetry's `gen_ai.provider.name`.
    provider: str = "unknown"
    # For traces: the scheme, host and port of the server, without credentials.
    server_url: str | None = None

    @abstractmethod
    def generate(self, request: LlmRequest) -> AsyncGenerator[LlmResponse, None]:
        """Yield any number of partial responses, then exactly one whole one, or raise `ModelError`.

        A refusal, a filtered reply and a stream that ends early are errors. An empty reply is one too,
        unless the request ends on tool results: then the whole response has no parts.
        """

    async def close(self) -> None:  # noqa: B027
        """Free connections and processes. The model can still be called afterwards."""
