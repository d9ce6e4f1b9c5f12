"""Runs that a release left paused or killed inside each kind of step go on, and repeat no finished call."""

import json
import lzma
from pathlib import Path

import pytest

from plait.memory import MemoryStore
from plait.sessions import SqlSessionService
from tests.formats.steps import World, finish, runner_for

STORED = {
    (path.parent.name, case): facts
    for path in sorted(Path(__file__).parent.glob("*/steps.json"))
    for case, facts in json.loads(path.read_text()).items()
}


@pytest.fixture(scope="module")
def databases(tmp_path_factory):
    """One copy serves all the cases of a format, since each has a user of its own."""
    folder = tmp_path_factory.mktemp("steps")
    for path in Path(__file__).parent.glob("*/steps.sqlite.xz"):
        (folder / path.parent.name).write_bytes(lzma.decompress(path.read_bytes()))
    return folder


@pytest.mark.parametrize(("number", "case"), STORED)
async def test_stored_run_goes_on_with_the_call_in_flight(databases, tmp_path, number, case):
    world, stored = World(case, "new", tmp_path), STORED[number, case]
    async with (
        SqlSessionService(str(databases / number)) as sessions,
        MemoryStore(databases / number, embedder=None) as memory,
        runner_for(world, sessions, memory) as runner,
    ):
        result = await finish(runner, world)
        notes_added_again = (await memory.owners(case))["items"]

    finished = {name for name, _ in stored["before"]} - {"held"}
    assert [name for name, _ in world.calls if name in finished] == []
    assert notes_added_again == []
    # Calls with their idempotency keys: the one in flight has the key that it had, and later ones the release's.
    assert [
        call for call in stored["before"] if call[0] == "held" and call[1] and call not in world.calls
    ] == []
    assert world.calls == stored["after"]
    assert (result.status, result.text) == ("completed", stored["answer"])
