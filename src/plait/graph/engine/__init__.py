"""All that depends on how LangGraph works inside: its nodes, checkpoints and channel names.

`tests/graph/engine` has a test for each assumption made here. Run them first when upgrading LangGraph.
"""
