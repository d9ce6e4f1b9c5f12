"""Private and shared memory for agents, with hybrid search, on SQLite or PostgreSQL."""

from plait.memory.edits import EntryChanged
from plait.memory.embedders import Embedder, OpenAIEmbedder
from plait.memory.results import Entry, Hit, Origin, Page
from plait.memory.store import AgentMemory, MemoryStore

__all__ = [
    "AgentMemory",
    "Embedder",
    "Entry",
    "EntryChanged",
    "Hit",
    "MemoryStore",
    "OpenAIEmbedder",
    "Origin",
    "Page",
]
