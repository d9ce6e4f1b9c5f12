"""Where passages come from: Plait's memory, or a LangChain vector store or retriever."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol, TypedDict

from pydantic_core import to_jsonable_python

from plait.errors import InvalidArgument
from plait.memory import MemoryStore, checks
from plait.memory.scope import agent_of

if TYPE_CHECKING:
    from langchain_core.documents import Document
    from langchain_core.runnables import Runnable
    from langchain_core.vectorstores import VectorStore


class Passage(TypedDict):
    """A search result. `score` is from 0 to 1, higher being better, or `None` if the source has none."""

    text: str
    score: float | None
    metadata: dict[str, Any]


class Source(Protocol):
    async def search(self, query: str, top_k: int, user_id: str | None) -> list[Passage]:
        """Passages, best first. There may be more than `top_k`."""


def source_for(rag: object, wanted: Any) -> Source:
    if isinstance(rag, MemoryStore):
        return _Memory(rag, wanted)

    from langchain_core.runnables import Runnable
    from langchain_core.vectorstores import VectorStore, VectorStoreRetriever

    if isinstance(rag, VectorStore):
        return _Store(rag, wanted, {})
    if type(rag) is VectorStoreRetriever and rag.search_type == "similarity":
        # Its store has the scores that it drops.
        return _Store(rag.vectorstore, wanted, rag.search_kwargs)
    if isinstance(rag, Runnable):
        return _Retriever(rag, wanted)
    raise InvalidArgument(
        f"rag is a MemoryStore, or a LangChain vector store or retriever, not {type(rag).__name__}."
    )


class _Memory:
    def __init__(self, store: MemoryStore, wanted: Any) -> None:
        wanted = {} if wanted is None else wanted
        if not isinstance(wanted, Mapping) or wanted.keys() - {"namespace", "tag_filter"}:
            raise InvalidArgument(
                "For a MemoryStore, knowledge_filter is a dict of 'namespace' and 'tag_filter', "
                f"not {wanted!r}."
            )
        self._store = store
        self._tags = checks.tags(wanted.get("tag_filter"))
        self._namespace = None
        if wanted.get("namespace") is not None:
            names = [checks.namespace(name) for name in checks.names(wanted["namespace"], "namespace")]
            if private := [name for name in names if agent_of(name) is not None]:
                raise InvalidArgument(
                    f"The namespace {private[0]!r} is private, so it can't serve as knowledge."
                )
            self._namespace = ",".join(names)

    async def search(self, query: str, top_k: int, user_id: str | None) -> list[Passage]:
        from plait.memory.documents.chunking import page_of

        hits = await self._store.unbound(user_id).search(query, top_k, self._namespace, self._tags)
        return [
            Passage(
                text=hit["content"],
                score=hit["score"],
                metadata={
                    "source": hit["source"] or f"memory:{hit['id']}",
                    "line": hit["line"],
                    "page": page_of(hit["source"], hit["title"]),
                    "title": hit["title"],
                    "tags": hit["tags"],
                    "namespace": hit["namespace"],
                    "id": hit["id"],
                },
            )
            for hit in hits
        ]


class _Store:
    def __init__(self, store: "VectorStore", wanted: Any, options: Mapping[str, Any]) -> None:
        from langchain_core.vectorstores import InMemoryVectorStore

        self._store = store
        self._in_memory = isinstance(store, InMemoryVectorStore)
        self._options = dict(options)
        self._keep = _predicate(None)
        if "filter" in options:
            # A retriever's own filter may be what keeps tenants apart, so it is never replaced.
            self._keep = _predicate(wanted)
        elif wanted:
            self._options["filter"] = _predicate(wanted) if self._in_memory else wanted

    async def search(self, query: str, top_k: int, user_id: str | None) -> list[Passage]:
        scored = await self._scored(query, {"k": top_k, **self._options})
        return [_passage(document, score) for document, score in scored if self._keep(document)]

    async def _scored(self, query: str, options: dict[str, Any]) -> "Sequence[tuple[Document, float | None]]":
        store = self._store
        with suppress(NotImplementedError):
            return await store.asimilarity_search_with_relevance_scores(query, **options)
        # Some stores have relevance scores only in their sync method.
        with suppress(NotImplementedError):
            return await asyncio.to_thread(store.similarity_search_with_relevance_scores, query, **options)
        # A raw score is a similarity in this store. In another it may as well be a distance.
        if self._in_memory:
            return await store.asimilarity_search_with_score(query, **options)
        return [(document, None) for document in await store.asimilarity_search(query, **options)]


class _Retriever:
    def __init__(self, retriever: "Runnable[str, Any]", wanted: Any) -> None:
        self._retriever = retriever
        self._keep = _predicate(wanted)

    async def search(self, query: str, top_k: int, user_id: str | None) -> list[Passage]:
        from langchain_core.documents import Document

        found = await self._retriever.ainvoke(query)
        if not isinstance(found, list | tuple) or not all(isinstance(item, Document) for item in found):
            raise InvalidArgument(f"A retriever returns a list of Documents, not {found!r:.100}.")
        # LangChain's rerankers leave their score under this name.
        return [_passage(item, item.metadata.get("relevance_score")) for item in found if self._keep(item)]


def _predicate(wanted: Any) -> "Callable[[Document], bool]":
    if callable(wanted):
        return lambda document: bool(wanted(document))
    wanted = {} if wanted is None else wanted
    if not isinstance(wanted, Mapping) or any(
        str(key).startswith("$") or isinstance(value, Mapping) for key, value in wanted.items()
    ):
        raise InvalidArgument(
            "For this source, knowledge_filter is a dict of the metadata values to match, "
            f"or a function of a Document, not {wanted!r}."
        )
    return lambda document: all(document.metadata.get(key) == value for key, value in wanted.items())


def _passage(document: "Document", score: float | None) -> Passage:
    metadata = to_jsonable_python(
        document.metadata, fallback=_plain, bytes_mode="base64", inf_nan_mode="null"
    )
    metadata.setdefault("source", metadata.get("url") or metadata.get("title") or document.id)
    # LangChain's conversions leave the range for vectors that are far apart or not normalised.
    score = None if score is None else min(1.0, max(0.0, float(score)))
    return Passage(text=document.page_content, score=score, metadata=metadata)


def _plain(value: Any) -> Any:
    """A numpy value as Python's, and anything else as text, so that the passage can be stored."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
