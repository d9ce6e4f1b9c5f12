import os
from functools import cache

import httpcore2
import pytest

from tests.support.model_server import ModelServer


@pytest.fixture(autouse=True)
def _no_ambient_settings(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_", "PLAIT_MODEL")):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)


_shared_ssl_context = cache(httpcore2.default_ssl_context)


@pytest.fixture(autouse=True)
def _certificates_loaded_once(monkeypatch):
    """Each new client would load them again, which takes longer than most of these tests."""
    monkeypatch.setattr(httpcore2, "default_ssl_context", _shared_ssl_context)


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server
