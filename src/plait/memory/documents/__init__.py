"""Indexes files as entries, one for each chunk."""
