"""The agent as an A2A server: a context is a session, and a task is one of its turns."""
