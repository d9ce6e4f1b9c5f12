"""Fits a request to the model that is about to be called. The stored history is never changed."""
