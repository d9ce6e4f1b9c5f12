"""Bringing a stored session up to a graph that has renamed nodes or a higher version."""
