"""One tool of an MCP server: its schemas, and calls of it."""

import json
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from plait.context import InvocationContext
from plait.errors import InvalidArgument, ToolError
from plait.schemas import Mismatch, Schema
from plait.tools.base import BaseTool
from plait.tools.mcp.content import as_text, for_model
from plait.tools.mcp.params import Redactor

if TYPE_CHECKING:
    from mcp.types import CallToolResult, Tool


class Server(Protocol):
    """A server with one set of headers, as its tools need it."""

    redactor: Redactor

    async def call(self, name: str, args: dict[str, object]) -> "CallToolResult": ...

    def forget_listing(self) -> None: ...


@dataclass(frozen=True)
class MCPResult:
    """What a tool returned: its content as `text`, and its `structured` content or `None`."""

    text: str
    structured: Any


class MCPTool(BaseTool):
    """One tool of an `MCPToolset`."""

    reads_session = False

    def __init__(
        self, definition: "Tool", listed_by: Server, current: Callable[[], Awaitable[Server]]
    ) -> None:
        """`current` gives the server with the headers of the run that calls, whichever run listed the tool."""
        self.name = self._remote_name = definition.name
        self.description = definition.description or definition.title or ""
        self.parameters = _without_foreign_patterns(definition.input_schema)
        self._output = (
            Schema(_without_foreign_patterns(definition.output_schema)) if definition.output_schema else None
        )
        self._listed_by, self._current = listed_by, current

    def check(self, args: dict[str, Any]) -> None:
        with self._lenient_validation():
            super().check(args)

    async def call(self, args: dict[str, Any]) -> MCPResult:
        """Check `args` and run the tool, asking for no approval. Raises `ToolError` if it fails."""
        self.check(args)
        return await self.send(args)

    async def run(self, args: dict[str, Any], ctx: InvocationContext) -> Any:
        result = await self._call_server(args)
        return for_model(result.content, result.structured_content)

    async def send(self, args: dict[str, Any]) -> MCPResult:
        """Run the tool with arguments that have been checked."""
        result = await self._call_server(args)
        return MCPResult(_text_of(result), result.structured_content)

    async def _call_server(self, args: dict[str, Any]) -> "CallToolResult":
        server = await self._current()
        result = await server.call(self._remote_name, args)
        if result.is_error:
            raise self._error(server.redactor, f"failed: {_text_of(result) or 'it gave no reason.'}")
        if self._output:
            try:
                with self._lenient_validation():
                    self._output.validate(result.structured_content)
            except Mismatch as error:
                raise self._error(
                    server.redactor, f"ran, but its result doesn't fit its output schema: {error}"
                ) from None
        return result

    @contextmanager
    def _lenient_validation(self) -> Iterator[None]:
        from referencing.exceptions import Unresolvable

        try:
            # A schema that is not valid, or refers to another document, is left for the server to apply.
            with suppress(InvalidArgument, Unresolvable, re.error, RecursionError):
                yield
        except (ToolError, Mismatch):
            # The server may have changed the tool since it was listed.
            self._listed_by.forget_listing()
            raise

    def _error(self, redactor: Redactor, problem: str) -> ToolError:
        return ToolError(f"Tool {self._remote_name!r} of {redactor.server} {redactor.redact(problem)}")


def _text_of(result: "CallToolResult") -> str:
    text, structured = "\n".join(map(as_text, result.content)), result.structured_content
    return text if text or structured is None else json.dumps(structured, ensure_ascii=False)


def _without_foreign_patterns(schema: Any) -> Any:
    """A schema without the patterns that only JavaScript can read, so that the rest can be checked."""
    if isinstance(schema, list):
        return [_without_foreign_patterns(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {
        key: value if key in ("const", "default", "enum", "examples") else _without_foreign_patterns(value)
        for key, value in schema.items()
    }
    if isinstance(kept.get("pattern"), str):
        try:
            re.compile(kept["pattern"])
        except re.error:
            del kept["pattern"]
    return kept
