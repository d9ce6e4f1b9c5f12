"""What runs turns for a server: this process, or a fleet."""

from plait.errors import Overloaded, Unavailable
from plait.workers.config import TemporalConfig
from plait.workers.fleet import Fleet
from plait.workers.fleet_run import FleetRun, Reply
from plait.workers.worker import Worker

__all__ = ["Fleet", "FleetRun", "Overloaded", "Reply", "TemporalConfig", "Unavailable", "Worker"]
