import queue

import pytest

import roost.actor
from actors import Worker
from support import PATIENCE


@pytest.fixture
def unowned(monkeypatch):
    """The failures that reach the top. A test must take each."""
    failures = queue.Queue()
    monkeypatch.setattr(roost.actor, "unhandled_fault_hook", failures.put)
    yield failures
    assert failures.empty(), failures.get()


@pytest.fixture
def spawn_procs(unowned):
    meshes = []

    def spawn(*args, **kwargs):
        meshes.append(roost.actor.this_host().spawn_procs(*args, **kwargs))
        return meshes[-1]

    yield spawn
    for mesh in meshes:
        mesh.stop(timeout=0).get(PATIENCE)


@pytest.fixture
def workers(spawn_procs):
    return spawn_procs({"rows": 2, "columns": 3}).spawn("workers", Worker, start=10)
