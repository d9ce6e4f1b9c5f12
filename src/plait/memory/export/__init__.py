"""Exports a store as Markdown files, and imports them."""
