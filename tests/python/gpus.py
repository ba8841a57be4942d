"""Variables that give a command GPUs: the double's, or with ROOST_TEST_GPUS the machine's own."""

import os

import pytest

from support import REPOSITORY

IS_REAL = bool(os.environ.get("ROOST_TEST_GPUS"))
only_the_double = pytest.mark.skipif(IS_REAL, reason="real GPUs do not fail on request")


def driver_double(platform="cuda", **variables):
    """Four GPUs, which torch knows nothing of."""
    folder = REPOSITORY / "build/dev/tests/doubles" / platform
    return {"LD_LIBRARY_PATH": str(folder), "GPU_PLATFORM": platform, **variables}


def with_gpus(*python_path, **variables):
    if not IS_REAL:
        python_path = (*python_path, REPOSITORY / "tests/doubles/site")
        variables = driver_double(**variables)
    path = os.pathsep.join(map(str, python_path))
    return {"ON_GPU": "1", "CUBLAS_WORKSPACE_CONFIG": ":4096:8", "PYTHONPATH": path, **variables}
