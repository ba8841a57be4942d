"""Procs for the tests of distributed tensors. A module shares them, since each imports torch."""

import pytest

import roost
from roost.actor import current_rank, this_host
from support import PATIENCE

WITH_TORCH = {"preload": ["roost.tensor"], "env": {"OMP_NUM_THREADS": "1"}}


def spawn(sizes, **options):
    return this_host().spawn_procs(sizes, **{**WITH_TORCH, **options})


@pytest.fixture(scope="module")
def procs():
    mesh = spawn({"dp": 2, "tp": 3})
    yield mesh
    mesh.stop().get(PATIENCE)


@pytest.fixture(scope="module")
def others():
    """Reached by TCP, as if on another host."""
    mesh = spawn({"n": 2}, env={"OMP_NUM_THREADS": "1", "ROOST_SHARED_MEMORY": "0"})
    yield mesh
    mesh.stop().get(PATIENCE)


def everywhere(tensor):
    """Each rank's value, in their order."""
    extent = tensor.mesh.extent
    points = [roost.actor.Point(rank, extent) for rank in range(extent.nelements)]
    futures = [roost.fetch_shard(tensor, point) for point in points]
    return [future.get(PATIENCE) for future in futures]


def each_own(mesh, values):
    """A distributed tensor with one of the values on each rank."""
    with mesh.activate():
        pick = roost.remote(lambda all: all[current_rank().rank].clone(), propagate=lambda a: a[0])
        return pick(values)
