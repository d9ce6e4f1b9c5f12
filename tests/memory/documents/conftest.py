from pathlib import Path

import pytest


@pytest.fixture
def notes(tmp_path):
    (tmp_path / "notes/deep").mkdir(parents=True)
    return tmp_path / "notes"


@pytest.fixture
def index(quick, notes):
    """Writes a file and indexes its folder. Gives the chunks' titles and contents, and the reasons for skips."""

    async def run(name, data):
        (notes / name).write_bytes(data.encode() if isinstance(data, str) else data)
        report = await quick.index(notes)
        items = (await quick.list(limit=1000))["items"][::-1]
        found = [(item["title"], item["content"]) for item in items if Path(item["source"]) == notes / name]
        return found, [item["reason"] for item in report["skipped"] if Path(item["path"]) == notes / name]

    return run
