"""Jobs: where a program's hosts come from. See docs/clusters.md."""

from roost.job._hosts import JobError
from roost.job._local import LocalJob, ProcessJob
from roost.job._trait import JobState, JobTrait, job_load, job_loads

__all__ = [
    "JobError",
    "JobState",
    "JobTrait",
    "LocalJob",
    "ProcessJob",
    "job_load",
    "job_loads",
]
