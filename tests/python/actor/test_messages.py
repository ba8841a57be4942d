"""What can be in a message, how large it may be, and how it travels."""

import collections
import contextlib
import errno
import gc
import mmap
import os
import pickle
import random
import resource
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from actors import Worker
from roost import RoostError
from roost.actor import ActorError, Channel, SupervisionError, this_proc
from roost.config import configured
from support import PATIENCE, wait_for


def same(value):
    return value


def shared_messages():
    """The inodes of those that this process has mapped or open."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    inodes = {int(line.split()[4]) for line in lines if "memfd:roost-message" in line}
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # Another thread has closed it.
            if "memfd:roost-message" in str(entry.readlink()):
                inodes.add(entry.stat().st_ino)
    return inodes


@pytest.fixture
def worker(spawn_procs):
    return spawn_procs().spawn("worker", Worker)


@pytest.mark.parametrize("size", [0, 100, 40_000, 70_000, 1 << 20, 20_000_003])
def test_buffers_of_any_size_arrive_whole_and_writable(worker, size):
    data = random.Random(size).randbytes(size)
    array = np.frombuffer(data, np.uint8).copy()
    sent = {"bytes": data, "text": "é" * size, "arrays": [array, array[::2], array[1:]]}
    back = worker.run.call_one(same, sent).get()
    assert (back["bytes"], back["text"]) == (data, sent["text"])
    for got, expected in zip(back["arrays"], sent["arrays"], strict=True):
        assert np.array_equal(got, expected)
        got += 1


def test_a_large_array_is_shared_on_one_host_and_each_rank_has_its_own_view(workers):
    def mutate(array):
        array[:10] += 1
        return int(array.sum()), len(shared_messages())

    earlier = shared_messages()  # Other tests may have kept what they received.
    array = np.ones(1 << 20, np.int64)
    future = workers.run.call(mutate, array)
    array[:] = 0  # The message is a snapshot.
    assert list(future.get().values()) == [((1 << 20) + 10, 1)] * 6
    wait_for(lambda: not any(workers.run.call(shared_messages).get().values()))
    gc.collect()
    wait_for(lambda: shared_messages() <= earlier)


def test_arrays_that_a_receiver_keeps_are_not_overwritten_by_later_ones(spawn_procs):
    port, receiver = Channel.open()
    sender = spawn_procs().spawn("sender", Worker)
    kept = []
    for number in range(30):
        sender.run.call_one(lambda n: port.send(np.full(1 << 18, n)), number).get()
        array = receiver.recv().get()
        if number % 3 == 0:
            kept.append(array)
    assert [set(array.tolist()) for array in kept] == [{n} for n in range(0, 30, 3)]


def test_tensors_keep_their_type_layout_and_values(spawn_procs):
    import torch

    big = torch.randn(2, 8, 160, 160)
    tensors = [
        big,
        big.to(memory_format=torch.channels_last),
        big.bfloat16().transpose(0, 3),
        big.to(torch.float8_e4m3fn),
        big[:, 1:3, ::2],
        big > 0,
        torch.ones(3).expand(4, 3),
        torch.tensor(1 + 2j).conj(),
        torch.empty(0, 3),
        torch.ones(2, requires_grad=True) * 2,
        torch.nn.Parameter(big),
        torch.eye(3).to_sparse(),
    ]
    worker = spawn_procs(preload=["torch"]).spawn("worker", Worker)
    back = worker.run.call_one(same, [*tensors, big]).get()
    assert back.pop() is back[0]
    for got, sent in zip(back, tensors, strict=True):
        assert (type(got), got.dtype, got.requires_grad) == (
            type(sent),
            sent.dtype,
            sent.requires_grad,
        )
        assert torch.equal(got.to_dense().to(torch.cfloat), sent.to_dense().to(torch.cfloat))
    assert [got.stride() for got in back[:3]] == [sent.stride() for sent in tensors[:3]]
    model = torch.nn.Linear(300, 300)
    trained = worker.run.call_one(
        lambda m: m(torch.ones(300)).sum().backward() or m.bias.grad, model
    )
    assert trained.get().tolist() == [1] * 300


@pytest.mark.parametrize("wrap", [list, collections.deque], ids=["plain", "in another class"])
def test_small_tensors_and_arrays_arrive_whole_and_apart(spawn_procs, wrap):
    import torch

    numbers = np.arange(-6, 6).reshape(3, 4)
    tensors = [torch.tensor(numbers).to(kind) for kind in (torch.bfloat16, torch.int8, torch.bool)]
    tensors += [torch.tensor(2.5), torch.ones(16_383), torch.arange(9.0)[3:], tensors[0].T]
    tensors += [torch.ones(2, requires_grad=True), torch.tensor([1 + 2j]).conj().imag]
    tensors += [torch.ones(4, 3, 1, 1).to(memory_format=torch.channels_last)]
    arrays = [numbers.astype(kind) for kind in ("f2", ">i4", "?", "c8", "M8[s]", "U2", "O")]
    arrays += [np.asarray(3), np.empty((0, 2)), numbers.T, np.frombuffer(b"ab", np.uint8)]
    worker = spawn_procs(preload=["torch"]).spawn("worker", Worker)

    def echo(value):
        return worker.run.call_one(same, wrap([value])).get()[0]

    for sent in tensors:
        got = echo({"a": (1, sent), "b": [sent.clone(), "text"]})["a"][1]
        assert (got.dtype, got.requires_grad) == (sent.dtype, sent.requires_grad)
        assert torch.equal(got, sent)
    assert echo(tensors[-1]).stride() == tensors[-1].stride()
    for sent in arrays:
        got = echo(sent)
        assert (got.dtype, got.flags.writeable) == (sent.dtype, sent.flags.writeable)
        assert np.array_equal(got, sent)
    assert echo(tensors[0]).resize_(100).numel() == 100
    shared = [tensors[0]]
    first, second, third, large = echo([shared, shared, tensors[0], torch.ones(1 << 16)])
    assert first is second
    assert first[0] is third
    assert large.sum() == 1 << 16


def test_actors_of_one_proc_unpickle_their_first_tensors_at_once(spawn_procs):
    import torch

    procs = spawn_procs()
    values = [torch.ones(3), torch.nn.Linear(1, 3), torch.nn.Parameter(torch.ones(1)), torch.int8]
    actors = [procs.spawn("actor", Worker) for _ in values * 2]
    for actor in actors:
        actor.initialized.get()
    calls = [a.run.call_one(type, value) for a, value in zip(actors, values * 2, strict=True)]
    assert [call.get() for call in calls] == [type(value) for value in values * 2]


def test_a_missing_module_shows_as_its_own_exception(spawn_procs, tmp_path, monkeypatch, unowned):
    procs = spawn_procs()
    (tmp_path / "only_here.py").write_text("from actors import Worker\nclass Local(Worker): pass")
    monkeypatch.syspath_prepend(tmp_path)
    from only_here import Local

    with pytest.raises(SupervisionError, match="No module named 'only_here'"):
        procs.spawn("local", Local).initialized.get()
    assert "Traceback" in unowned.get(timeout=PATIENCE).cause
    worker = procs.spawn("worker", Worker)
    with pytest.raises(ActorError, match="No module named 'only_here'"):
        worker.run.call_one(same, Local).get()
    # A reference does not need the class.
    local = this_proc().spawn("local", Local)
    assert worker.run.call_one(lambda: local.add.call_one(2).get()).get() == 2


@pytest.mark.slow
@pytest.mark.skipif(psutil.virtual_memory().available < 13 << 30, reason="needs 13 GiB of memory")
def test_a_message_of_10_gib_passes(worker):
    array = np.zeros(10 << 30, np.uint8)  # Untouched pages take no memory.
    array[[0, 5 << 30, -1]] = 1, 2, 3
    ends = worker.run.call_one(lambda a: (len(a), a[[0, 5 << 30, -1]].tolist()), array)
    assert ends.get() == (10 << 30, [1, 2, 3])


def test_messages_past_the_limits_are_refused_and_harm_nobody(worker):
    def too_large():
        no_reserve = 0x4000
        return pickle.PickleBuffer(mmap.mmap(-1, 17 << 30, mmap.MAP_PRIVATE | no_reserve))

    def too_deep():
        nested = []
        for _ in range(100_000):
            nested = [nested]
        return nested

    for make, error, text in [
        (too_large, RoostError, "passes the limit"),
        (too_deep, pickle.PicklingError, "nested too deeply"),
    ]:
        with pytest.raises(error, match=text):
            worker.run.call_one(same, make())
        with pytest.raises(ActorError, match=text):
            worker.run.call_one(make).get()
    assert worker.add.call_one(1).get() == 1


def test_a_full_mailbox_times_out_and_blocks_neither_replies_nor_failures(spawn_procs, unowned):
    procs = spawn_procs()
    stuck, other = procs.spawn("stuck", Worker), procs.spawn("other", Worker)
    waiting = stuck.run.call_one(lambda: Channel.open()[1].recv().get())
    stuck.run.call_one(len, bytes(20 << 20))
    with configured(mailbox_timeout="50ms"), pytest.raises(TimeoutError, match="full mailbox"):
        stuck.add.broadcast(1)
    assert other.add.call_one(1).get() == 1
    other.run.broadcast(os._exit, 1)
    with pytest.raises(SupervisionError):
        waiting.get()
    assert {unowned.get(timeout=PATIENCE).mesh_name for _ in range(2)} == {"stuck", "other"}


def test_running_out_of_descriptors_for_a_while_harms_only_large_messages(spawn_procs):
    def hoard():
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
        )
        sys.hoard = []
        with contextlib.suppress(OSError):
            while True:
                sys.hoard.append(os.dup(1))

    workers = spawn_procs({"n": 2}).spawn("workers", Worker)
    workers.run.call(hoard).get()
    one = workers.slice(n=0)
    assert [one.add.call_one(1).get() for _ in range(3)] == [1, 2, 3]
    assert one.run.call_one(len, bytes(2 << 20)).exception().exception.errno == errno.EMFILE
    one.run.call_one(lambda: [os.close(each) for each in sys.hoard]).get()
    assert one.run.call_one(len, bytes(2 << 20)).get() == 2 << 20
