"""The context window: what of a long conversation goes into each request."""
