"""Jobs: where a program's hosts come from. See docs/clusters.md."""

from roost.job._hosts import JobError
from roost.job._local import LocalJob, ProcessJob
from roost.job._trait import JobState, JobTrait, job_load, job_loads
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
