"""The agent as a tool of an MCP server."""
