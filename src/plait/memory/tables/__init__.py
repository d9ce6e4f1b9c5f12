"""Reads and writes the tables of a store, inside a transaction that the caller opened."""
