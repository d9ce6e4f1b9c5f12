import random

from tests.chaos.trial import trial


async def test_killed_and_frozen_runs_end_as_undisturbed_ones_do(db_url, tmp_path):
    counts = await trial(db_url, 4, random.Random(db_url.partition(":")[0]), tmp_path)
    assert min(counts["kills"], counts["freezes"]) >= 1
