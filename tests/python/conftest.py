import contextlib
import queue
import signal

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


@pytest.fixture
def signals_as_they_were():
    """A Replica with checkpoints handles them."""
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {number: signal.getsignal(number) for number in numbers}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def torchft_settings(tmp_path, monkeypatch):
    monkeypatch.delenv("ROOST_TOKEN_FILE", raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def cluster(torchft_settings):
    from torchft_groups import Cluster  # It imports torch, which most tests do without.

    with contextlib.ExitStack() as stack:
        yield lambda min_replicas, **options: Cluster(stack, min_replicas, **options)
