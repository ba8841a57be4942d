"""Hosts from SLURM."""

from roost.job.slurm._job import SlurmJob
from roost.job.slurm._job import job_for as job_for

__all__ = ["SlurmJob"]
