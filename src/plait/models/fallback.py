"""Several models as one."""

import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from plait.errors import InvalidArgument, ModelError
from plait.models.base import LlmRequest, LlmResponse, Model
from plait.models.replies import StreamedText

_logger = logging.getLogger("plait.models")


class FallbackModel(Model):
    """Asks its `models` in order until one replies. A failure that it passes over is logged."""

    def __init__(self, *models: Model) -> None:
        if not models or not all(isinstance(model, Model) for model in models):
            given = ", ".join(type(model).__name__ for model in models) or "nothing"
            raise InvalidArgument(f"FallbackModel takes one or more Models as its arguments, not {given}.")
        self.models = models
        self.model_name = models[0].model_name
        self.provider = models[0].provider
        self.server_url = models[0].server_url

    def __repr__(self) -> str:
        return f"FallbackModel({', '.join(map(repr, self.models))})"

    async def generate(self, request: LlmRequest) -> AsyncGenerator[LlmResponse, None]:
        streamed = StreamedText()
        failures: list[ModelError] = []
        for model in self.models:
            if failures:
                _logger.warning("%s Falling back to %r.", failures[-1], model.model_name)
                streamed.restart()
            try:
                async with aclosing(model.generate(request)) as responses:
                    async for response in responses:
                        if not response.partial:
                            yield replace(
                                response,
                                model_name=response.model_name or model.model_name,
                                provider=response.provider or model.provider,
                                server_url=response.server_url or model.server_url,
                            )
                        elif partial := streamed.partial(
                            (part.text or "", bool(part.thought)) for part in response.content.parts
                        ):
                            yield partial
                return
            except ModelError as error:
                failures.append(error)
        raise ModelError(
            f"Every model failed. {' '.join(map(str, failures))}",
            status_code=failures[-1].status_code,
            retryable=any(failure.retryable for failure in failures),
        )

    async def close(self) -> None:
        for model in self.models:
            await model.close()
