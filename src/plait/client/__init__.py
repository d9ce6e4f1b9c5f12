"""A client of the HTTP API, with the methods of a `Runner`. It needs only the core install."""

from plait.client.client import Client
from plait.client.connection import AccessDenied
from plait.client.parsing import Approval

__all__ = ["AccessDenied", "Approval", "Client"]
