import gc

from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.support.requirements", "tests.support.servers", "tests.support.services"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# Collecting the tests imports every SDK. The garbage collector would walk all that again and again.
gc.disable()


def pytest_collection_finish():
    gc.freeze()
    gc.enable()
