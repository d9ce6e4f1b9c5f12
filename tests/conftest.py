import gc

import pytest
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


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Half of a surrogate pair in a test's log or error would crash xdist, and end the whole run."""

    def escaped(text):
        return text.encode("utf-8", "backslashreplace").decode()

    report = yield
    report.sections = [(title, escaped(text)) for title, text in report.sections]
    if report.failed and escaped(text := str(report.longrepr)) != text:
        report.longrepr = escaped(text)
    return report
