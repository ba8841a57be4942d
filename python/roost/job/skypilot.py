"""Leads an editable install that lists this file to the package of the same name."""

__path__ = [__file__.removesuffix(".py")]

from roost.job.skypilot._job import SkyPilotJob
from roost.job.skypilot._job import job_for as job_for

__all__ = ["SkyPilotJob"]
