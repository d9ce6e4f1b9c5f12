"""What makes a run durable. It knows nothing of graphs, agents or tools, which are built on it.

`driver` takes a run from its lease to its outcome, `context` is a place in that run, and `step` is
the one way in which anything at such a place calls out and has its result kept.
"""
