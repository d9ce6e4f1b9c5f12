from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.support.requirements", "tests.support.servers", "tests.support.services"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
