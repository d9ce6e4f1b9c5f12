"""Plait runs teams of LLM agents as durable graphs.

Start with `plait.graph`, `plait.agents` and `plait.runners`. This module imports nothing, so that
each program loads only the parts that it uses.
"""

__version__ = "0.2.0"

__all__ = ["__version__"]
