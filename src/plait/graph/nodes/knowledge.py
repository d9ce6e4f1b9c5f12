"""A node that searches for passages."""

from collections.abc import Callable
from functools import partial
from typing import Any

from plait.context.callables import resolve
from plait.errors import InvalidArgument
from plait.graph.nodes.base import Node, NodeCall, answered
from plait.knowledge import LangchainKnowledgeSearchTool, Passage
from plait.runtime.step import call_step


class KnowledgeNode(Node):
    node_type = "knowledge"

    def __init__(self, query: str | Callable[[Any], Any], tool: LangchainKnowledgeSearchTool) -> None:
        if not (isinstance(query, str) or callable(query)):
            raise InvalidArgument(
                f"query must be text, or a function from the state to text, not {query!r:.60}."
            )
        if not isinstance(tool, LangchainKnowledgeSearchTool):
            raise InvalidArgument(f"tool must be a LangchainKnowledgeSearchTool, not {tool!r:.60}.")
        self.query, self.tool = query, tool

    async def run(self, call: NodeCall) -> Any:
        query = self.query if isinstance(self.query, str) else await resolve(self.query(call.state))
        search = partial(self.tool.search, query, call.scope.run.key.user_id)
        passages = await call_step(call.scope, "search", search, str(query))
        text = "\n\n".join(_cite(number, passage) for number, passage in enumerate(passages, 1))
        found = {"documents": passages}
        return answered(call.name, text, found, found)


def _cite(number: int, passage: Passage) -> str:
    heading = f"[{number}] {passage['metadata']['source'] or ''}"
    if title := _document_title(passage):
        heading += f" ({title})"
    return f"{heading.rstrip()}\n{passage['text']}"


def _document_title(passage: Passage) -> str | None:
    """The page or heading of a passage from an indexed PDF, DOCX or HTML file, which has no line."""
    metadata = passage["metadata"]
    is_indexed = "line" in metadata and not str(metadata["source"]).startswith("memory:")
    return metadata.get("title") if is_indexed and metadata["line"] is None else None
