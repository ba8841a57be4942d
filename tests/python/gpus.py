"""Variables that give a command GPUs: the double's, unless ROOST_TEST_DEVICE is `gpu` or `cpu`."""

import os

import pytest

from roost._common.gpus import platform_of_torch
from support import BUILD, REPOSITORY

DEVICE = os.environ.get("ROOST_TEST_DEVICE", "double")
OUT_OF_MEMORY, NO_DEVICE, ECC, NCCL_SYSTEM_ERROR, HANG = 2, 100, 214, 2, -1

needs_torch_double = pytest.mark.skipif(
    platform_of_torch() != "none",
    reason="this torch has kernels for real GPUs, and the double needs one for the CPU alone",
)


def _in_front(name, *paths):
    return {name: os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(name)]))}


def driver_double(platform="cuda", **variables):
    """Four GPUs, which torch knows nothing of."""
    libraries = _in_front("LD_LIBRARY_PATH", BUILD / "tests/doubles" / platform)
    return {**libraries, "GPU_PLATFORM": platform, **variables}


def with_gpus(*python_path, **variables):
    if DEVICE == "cpu":
        return {**_in_front("PYTHONPATH", *python_path), **variables}
    if DEVICE == "double":
        python_path = (*python_path, REPOSITORY / "tests/doubles/site")
        variables = driver_double(**variables)
    path = _in_front("PYTHONPATH", *python_path)
    return {"ON_GPU": "1", "CUBLAS_WORKSPACE_CONFIG": ":4096:8", **path, **variables}


def with_one_gpu(*python_path, **variables):
    """All procs share it, unless the machine has one for each."""
    if DEVICE == "double":
        variables |= {"ROOST_DOUBLE_GPUS": "1", "ROOST_SHARE_GPUS": "1"}
    return with_gpus(*python_path, **variables)


def assert_sums_went(job, path, ranks):
    """For that many ranks over all replicas, and always. On the CPU there is no choice."""
    events = job.events("sum_path")
    if DEVICE == "cpu":
        assert not events
        return
    assert {event["path"] for event in events} == {path}, events
    assert len({(event["replica"], event["rank"]) for event in events}) == ranks
