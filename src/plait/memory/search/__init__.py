"""Hybrid search: BM25 over terms, cosine similarity over vectors, and late interaction over words."""
