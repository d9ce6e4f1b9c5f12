"""What Plait and its SDKs load on first use. A process that is forked after this is at work in milliseconds."""

import gc
from importlib import import_module

from tests.chaos import desk

for name in (
    *("cronsim", "docstring_parser", "genai_prices", "sqlalchemy", "temporalio.worker"),
    *("langchain_core.tracers.context", "langchain_core.tracers.stdout", "tests.chaos.staff"),
    *("plait.agents.learning.step", "plait.workers.activity", "plait.storage.redis.connection"),
    *("plait.storage.sql.sqlite", "plait.storage.sql.postgres", "plait.storage.sql.mysql"),
):
    import_module(name)
desk.build(1)
# Or each child's first collection would copy all of these pages.
gc.freeze()
