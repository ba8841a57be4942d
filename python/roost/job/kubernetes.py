"""Leads an editable install that lists this file to the package of the same name."""

__path__ = [__file__.removesuffix(".py")]

from roost.job.kubernetes._job import KubernetesJob
from roost.job.kubernetes._job import job_for as job_for
from roost.job.kubernetes._templates import ImageSpec

__all__ = ["ImageSpec", "KubernetesJob"]
