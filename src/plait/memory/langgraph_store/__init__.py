"""A memory store as a LangGraph `BaseStore`."""
