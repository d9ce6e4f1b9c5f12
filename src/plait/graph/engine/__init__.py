"""All that depends on how LangGraph works inside: its nodes, checkpoints and channel names.

`tests/graph/engine` has a test for each assumption made here, and `tests/graph/test_langgraph_agent.py` for those
about a user's own LangGraph graph. Run them first when upgrading LangGraph.
"""
