"""Hosts from any cloud that SkyPilot can launch on."""

from roost.job.skypilot._job import SkyPilotJob
from roost.job.skypilot._job import job_for as job_for

__all__ = ["SkyPilotJob"]
