import random

from tests.chaos import due
from tests.chaos.trial import trial


async def test_killed_and_frozen_runs_end_as_undisturbed_ones_do(db_url, tmp_path):
    counts = await trial(db_url, 4, random.Random(db_url.partition(":")[0]), tmp_path)
    assert min(counts["kills"], counts["freezes"]) >= 1


async def test_due_work_takes_effect_once_and_not_early_through_kills(sqlite_url, tmp_path):
    counts = await due.trial(sqlite_url, 10, random.Random(0), tmp_path, seconds_between_kills=0.7)
    assert counts["effects"] == 40
    assert counts["kills"] >= 1
