"""Leads an editable install that lists this file to the package of the same name."""

__path__ = [__file__.removesuffix(".py")]

from roost.job.slurm._job import SlurmJob
from roost.job.slurm._job import job_for as job_for

__all__ = ["SlurmJob"]
