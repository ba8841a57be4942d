"""Hosts that are pods on Kubernetes."""

from roost.job.kubernetes._job import KubernetesJob
from roost.job.kubernetes._job import job_for as job_for
from roost.job.kubernetes._templates import ImageSpec

__all__ = ["ImageSpec", "KubernetesJob"]
