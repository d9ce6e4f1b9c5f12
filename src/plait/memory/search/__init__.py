"""Hybrid search: BM25 over terms, and cosine similarity over vectors."""
