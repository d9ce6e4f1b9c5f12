"""The search tool."""

from typing import Any

from plait.context import InvocationContext
from plait.errors import InvalidArgument
from plait.knowledge.sources import Passage, source_for
from plait.tools.base import BaseTool


class LangchainKnowledgeSearchTool(BaseTool):
    """Finds the `top_k` passages of `rag` that best match a query and score at least `min_score`.

    `rag` is a LangChain vector store or retriever, or a `MemoryStore`, of which the search sees what is
    neither private to an agent nor another user's. `knowledge_filter` is, for a vector store, a filter in
    its own syntax; for a retriever, a dict of metadata values or a function of a `Document`; for a
    `MemoryStore`, a dict of `namespace` and `tag_filter`. A model sees `name` and `description`.
    """

    reads_session = False
    _is_repeatable = True

    def __init__(
        self,
        rag: Any,
        top_k: int = 5,
        min_score: float | None = 0.0,
        knowledge_filter: Any = None,
        *,
        name: str = "knowledge_search",
        description: str = "Search the knowledge base. Each passage comes with its source, for you to cite.",
    ) -> None:
        if isinstance(top_k, bool) or not isinstance(top_k, int) or top_k < 1:
            raise InvalidArgument(f"top_k must be a whole number above zero, not {top_k!r}.")
        if min_score is not None and not (isinstance(min_score, int | float) and 0 <= min_score <= 1):
            raise InvalidArgument(f"min_score must be from 0 to 1, not {min_score!r}.")
        self.name = name
        self.description = description
        self.parameters = {
            "type": "object",
            "properties": {"query": {"type": "string", "description": "What to look for, in plain words."}},
            "required": ["query"],
        }
        self.top_k = top_k
        self.min_score = min_score or 0.0
        self._source = source_for(rag, knowledge_filter)

    async def search(self, query: str, user_id: str | None = None) -> list[Passage]:
        """The passages for `query`, best first. In a `MemoryStore`, `user_id` adds that user's entries."""
        if not isinstance(query, str):
            raise InvalidArgument(f"A query is text, not {type(query).__name__}.")
        passages = await self._source.search(query, self.top_k, user_id) if query.strip() else []
        if self.min_score and any(passage["score"] is None for passage in passages):
            raise InvalidArgument(
                f"The source of tool {self.name!r} gives no relevance scores, so min_score can't be applied. "
                "Leave it at 0."
            )
        return [passage for passage in passages if (passage["score"] or 0) >= self.min_score][: self.top_k]

    async def run(self, args: dict[str, Any], ctx: InvocationContext) -> dict[str, list[Passage]]:
        return {"documents": await self.search(args["query"], ctx.user_id)}
