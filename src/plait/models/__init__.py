"""Chat models. A provider's SDK is imported on the first call, not here."""

from plait.models.anthropic.model import AnthropicModel
from plait.models.base import LlmRequest, LlmResponse, Model, ToolDeclaration
from plait.models.default import default_model
from plait.models.fallback import FallbackModel
from plait.models.langchain import LangChainModel
from plait.models.local.model import LocalModel
from plait.models.openai.model import OpenAIModel
from plait.models.profiles import ModelProfile

# tRPC-Agent's name.
LLMModel = Model

__all__ = [
    "AnthropicModel",
    "FallbackModel",
    "LLMModel",
    "LangChainModel",
    "LlmRequest",
    "LlmResponse",
    "LocalModel",
    "Model",
    "ModelProfile",
    "OpenAIModel",
    "ToolDeclaration",
    "default_model",
]
