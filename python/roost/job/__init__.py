"""Jobs give a program its hosts: from this machine, SLURM, Kubernetes or SkyPilot."""

from roost.job._base import JobState, JobTrait, job_load, job_loads
from roost.job._errors import JobError
from roost.job._local import LocalJob, ProcessJob
from roost.job.skypilot import SkyPilotJob
from roost.job.slurm import SlurmJob

__all__ = [
    "JobError",
    "JobState",
    "JobTrait",
    "LocalJob",
    "ProcessJob",
    "SkyPilotJob",
    "SlurmJob",
    "job_load",
    "job_loads",
]
