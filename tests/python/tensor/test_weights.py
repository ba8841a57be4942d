"""DTensors, and publishing weights from one layout to another."""

import os
import signal
import sys
import threading

import psutil
import pytest
import torch

import roost
from roost.actor import Actor, ActorError, Restart, endpoint
from roost.spmd import setup_torch_elastic_env
from roost.tensor import Sharded, Weights, shard
from roost.tensor._publishing.versions import Entry, Manifest, Versions
from support import PATIENCE, free_port, wait_for
from tensor_support import others, spawn  # noqa: F401

# ruff: noqa: F811


def build():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(9000, 14), torch.nn.Linear(14, 5))


class Trainer(Actor):
    """FSDP2 over tensor parallelism. After n steps, each weight is its first value plus n."""

    def __init__(self):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        torch.distributed.init_process_group("gloo")
        self.mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        self.model = build()
        parallelize_module(self.model[0], self.mesh["tp"], ColwiseParallel())
        fully_shard(self.model[0], mesh=self.mesh["dp"])
        self.stopping = threading.Event()

    @endpoint
    def doubled(self, part):
        tensor = part.to_dtensor(self.mesh)
        assert tensor.full_tensor().shape == part.shape
        return tensor * 2

    @endpoint
    def weight(self):
        return self.model[0].weight

    @endpoint
    def start(self, weights):
        def train():
            first = {name: each.clone() for name, each in self.model.state_dict().items()}
            for step in range(10**9):
                torch.distributed.all_reduce(stop := torch.tensor(int(self.stopping.is_set())))
                if stop:
                    return
                for name, each in self.model.state_dict().items():
                    each.copy_(first[name] + step)
                weights.publish(self.model.state_dict(), step)

        self.thread = threading.Thread(target=train)
        self.thread.start()

    @endpoint
    def finish(self):
        self.stopping.set()
        self.thread.join()


@pytest.fixture(scope="module")
def trainers():
    env = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    mesh = spawn({"dp": 2, "tp": 2}, preload=["roost.tensor", "torch.distributed.fsdp"], env=env)
    setup_torch_elastic_env(mesh, "127.0.0.1", free_port())
    yield mesh, mesh.spawn("trainers", Trainer)
    mesh.stop().get(PATIENCE)


def test_to_and_from_dtensor(trainers):
    mesh, actors = trainers
    whole = torch.randn(5, 3)
    for dims in ({"dp": 0, "tp": 0}, {"tp": 1, "dp": 0}, {"tp": 1}, {}):
        doubled = actors.doubled.rref(shard(whole, mesh, **dims))
        assert (type(doubled), doubled.dims) == (Sharded, dims)
        assert torch.equal(doubled.fetch().get(PATIENCE), whole * 2)
    weight = actors.weight.rref()
    assert list(weight.dims) == ["tp", "dp"]
    assert torch.equal(roost.inspect(weight.gather()), build()[0].weight)
    with pytest.raises(ActorError, match="with the labels in that order"):
        actors.doubled.call(weight).get(PATIENCE)


def test_a_running_trainer_hands_whole_versions_to_another_layout(trainers, others):
    weights, first = Weights(), build().state_dict()
    copies = {
        name: shard(torch.zeros_like(each), others, n=each.dim() - 1)
        for name, each in first.items()
    }
    pull, own, version = roost.remote(weights.pull), build().double().state_dict(), 0
    trainers[1].start.call(weights).get(PATIENCE)
    for _ in range(8):
        with weights.hold(at_least=version + 1, timeout=PATIENCE) as version:
            with weights.hold(at_least=version + 3, timeout=PATIENCE):
                pass
            assert pull.call(copies, version).get(PATIENCE).values() == [version] * 2
        for name, each in first.items():
            assert torch.equal(copies[name].fetch().get(PATIENCE), each + version)
        newest = weights.pull(own, timeout=PATIENCE)
        assert all(torch.equal(own[name], (each + newest).double()) for name, each in first.items())
    trainers[1].finish.call().get(PATIENCE)
    with pytest.raises(LookupError, match="version 0 is gone"):
        weights.pull(own, 0)
    with pytest.raises(KeyError, match="extra is not among"):
        weights.pull({"extra": torch.ones(1)})
    with pytest.raises(ValueError, match=r"is published as \(5,\)"):
        weights.pull({"1.bias": torch.ones(6)})


def test_publishers_stand_in_for_each_other_and_stages_add_up(unowned):
    weights, mesh = Weights(), spawn({"n": 3})
    state = {"a": torch.zeros(3), "b": torch.zeros(()), "empty": torch.zeros(0)}
    with pytest.raises(TimeoutError, match="none is published"):
        weights.pull(state, timeout=0)

    def publish():
        weights.publish({"a": torch.ones(3), "empty": torch.ones(0)}, 4, stages=2)
        return os.getpid()

    with mesh.activate():
        pids = roost.remote(publish).call().get(PATIENCE).values()
    with pytest.raises(TimeoutError, match="version 4 lacks a stage"):
        weights.pull(state, timeout=0)
    weights.publish({"b": torch.tensor(2.0)}, 4, stage=1, stages=2)
    for pid in pids[:2]:
        os.kill(pid, signal.SIGKILL)
        unowned.get(timeout=PATIENCE)
    for _ in range(10):
        assert weights.pull(state) == 4
    assert (state["a"].tolist(), state["b"].item()) == ([1, 1, 1], 2)
    mesh.stop().get(PATIENCE)
    with pytest.raises(TimeoutError, match="lacks a stage") as caught:
        weights.pull(state, timeout=0)
    assert "cannot use the buffer" in str(caught.value.__cause__)


def test_a_publisher_keeps_few_copies_whatever_the_readers_do():
    versions = Versions()
    halves = [Manifest(0, 1, {"w": Entry((2,), ([n], [1]), "int8", 0)}, None) for n in (0, 1)]
    held = []
    for number in range(10):
        assert len(versions.publish(number, 0, halves[0], now=number)) <= 4
        kept = versions.publish(number, 1, halves[1], now=number)
        held.append(versions.hold(number, None, 0, now=number, until=10))
    assert (held, kept) == ([0] + [1] * 9, {0, 1, 9})
    assert versions.hold(99, None, 0, now=10, until=11) == 9
    for number in range(10, 20):  # The other half never comes.
        kept = versions.publish(number, 0, halves[0], now=number)
    assert kept == {9, 18, 19}
    assert versions.publish(3, 2, halves[0], now=20) == set()
    with pytest.raises(ValueError, match="at another publisher"):
        versions.publish(
            19, 1, Manifest(0, 1, {"w": Entry((3,), ([0], [3]), "int8", 0)}, None), now=20
        )


class Publisher(Actor):
    def __init__(self, weights, size=1):
        self.weights, self.size, self.last_words = weights, size, None

    @endpoint
    def publish(self, version, value, last_words=None):
        self.weights.publish({"w": torch.full((self.size,), float(value))}, version)
        self.last_words = last_words
        return os.getpid()

    @endpoint
    def fail(self, with_proc):
        os._exit(1) if with_proc else sys.exit()

    def __cleanup__(self, error):
        if self.last_words is not None:
            self.weights.publish({"w": torch.zeros(self.size)}, self.last_words)


def pulled(weights):
    state = {"w": torch.zeros(1)}
    return weights.pull(state, timeout=PATIENCE), state["w"].item()


def test_a_successor_goes_on_from_an_older_version(unowned):
    weights, mesh = Weights(), spawn({}, restart=Restart(backoff=0))
    publisher = mesh.spawn("publisher", Publisher, weights)
    for with_proc in (False, True):
        publisher.publish.call_one(10, 1).get(PATIENCE)
        mesh.spawn("laggard", Publisher, weights).publish.call_one(9, 1).get(PATIENCE)
        assert pulled(weights) == (10, 1)
        assert publisher.fail.call_one(with_proc).exception(PATIENCE)
        publisher.publish.call_one(7, 2).get(PATIENCE)
        assert pulled(weights) == (7, 2)
    publisher.publish.call_one(7, 2, last_words=8).get(PATIENCE)
    with pytest.raises(ActorError, match="7 has just been published with other values"):
        publisher.publish.call_one(7, 3).get(PATIENCE)
    publisher.stop().get(PATIENCE)
    assert pulled(weights) == (8, 0)
    mesh.spawn("another", Publisher, weights).publish.call_one(8, 4).get(PATIENCE)
    assert {pulled(weights) for _ in range(10)} == {(8, 4)}
    mesh.stop().get(PATIENCE)


def test_the_copies_of_a_stopped_publisher_go_once_there_are_newer(unowned):
    weights, mesh = Weights(), spawn({})
    publisher = mesh.spawn("publisher", Publisher, weights, 25 << 20)  # 100 MiB.
    for version in range(3):
        proc = psutil.Process(publisher.publish.call_one(version, version).get(PATIENCE))
    with_two = proc.memory_info().rss
    publisher.stop().get(PATIENCE)
    wait_for(lambda: with_two - proc.memory_info().rss > 90 << 20, "its spare copy to go")
    assert weights.pull({"w": torch.zeros(25 << 20)}, timeout=PATIENCE) == 2
    weights.publish({"w": torch.ones(1)}, 3)
    wait_for(lambda: with_two - proc.memory_info().rss > 190 << 20, "its last copy to go")
    mesh.stop().get(PATIENCE)


@pytest.mark.parametrize("order", [(1, 2), (2, 1)])
def test_shards_of_an_undone_history_are_not_mixed_in(order):
    """Publisher 2 succeeds 0, and 1 goes back to the checkpoint with it."""
    versions = Versions()
    halves = [Manifest(0, 1, {"w": Entry((2,), ([n], [1]), "int8", 0)}, None) for n in (0, 1, 0)]
    for number, publisher in [(10, 0), (10, 1), (11, 1), (12, 1)]:
        versions.publish(number, publisher, halves[publisher], now=0)
    versions.end(0)
    for publisher in order:
        versions.publish(7, publisher, halves[publisher], now=0)
    assert versions.describe() == "version 7 is whole"
    versions.publish(11, 2, halves[2], now=0)
    assert versions.describe() == "version 7 is whole, version 11 lacks part of w"
