"""roost.rdma. tests/unit/rdma_test.cpp holds each path to the same rules."""

import array
import asyncio
import ctypes
import os
import re
import signal
import sys
import weakref

import numpy as np
import pytest

from actors import Worker
from roost import RoostError, _core
from roost.actor import Channel
from roost.config import configured
from roost.job import ProcessJob
from roost.rdma import (
    RDMAAction,
    RDMABuffer,
    RDMATcpFallbackWarning,
    get_rdma_backend,
    is_ibverbs_available,
)
from support import PATIENCE, REPOSITORY, Command, python_path_for, wait_for

pytestmark = pytest.mark.filterwarnings("ignore::roost.rdma.RDMATcpFallbackWarning")


@pytest.fixture(params=["1", "0"], ids=["same host", "between hosts"])
def owner(request, spawn_procs):
    return spawn_procs(env={"ROOST_SHARED_MEMORY": request.param}).spawn("owner", Worker)


def test_memory_is_read_and_written_while_its_owner_holds_the_gil(owner):
    port, inbox = Channel.open()

    def wait_for_a_write():
        memory = bytearray(b"abc" * 1_000_000 + bytes(4))
        port.send(RDMABuffer(memory))
        # The C library spins on the last word, without ever letting the GIL go.
        lock = ctypes.byref(ctypes.c_char.from_buffer(memory), 3_000_000)
        library = ctypes.PyDLL(None)
        library.pthread_spin_init(lock, 1)
        port.send(bytes(memory[-4:]))
        library.pthread_spin_lock(lock)
        port.send("locked")
        library.pthread_spin_lock(lock)
        return bytes(memory[:8])

    result = owner.run.call_one(wait_for_a_write)
    buffer, unlocked, _ = (inbox.recv().get(PATIENCE) for _ in range(3))
    assert (buffer.size(), buffer.backend) == (3_000_004, get_rdma_backend())
    assert buffer.owner.startswith("owner[0]")
    copy = bytearray(b"#" * 3_000_005)
    buffer.read_into(copy).get()
    assert copy[:3_000_000] == b"abc" * 1_000_000
    assert copy[-1:] == b"#"
    buffer.write_from(b"12").get()
    buffer.write_from(b"34", offset=4).get()
    buffer.read_into(part := bytearray(3), offset=3).get()
    assert part == b"a34"
    buffer.write_from(unlocked, offset=3_000_000).get()
    assert result.get(PATIENCE) == b"12ca34ab"


def test_an_action_spans_owners_and_runs_again(spawn_procs):
    workers = spawn_procs({"n": 3}).spawn("workers", Worker)
    buffers = list(workers.run.call(lambda: RDMABuffer(array.array("i", [0] * 4))).get().values())
    values, seen = np.zeros((3, 4), np.int32), np.zeros((3, 4), np.int32)
    scatter, gather = RDMAAction(), RDMAAction()
    for buffer, row, copy in zip(buffers, values, seen, strict=True):
        scatter.write_remote(buffer, row)
        gather.read_remote(copy, buffer)

    async def exchange():
        await scatter.submit()
        await gather.submit(timeout=PATIENCE)

    for start in (0, 100):
        values.flat = range(start, start + 12)
        asyncio.run(exchange())
        assert (seen == values).all()
    RDMAAction().submit().get()
    with pytest.raises(NotImplementedError):
        RDMAAction().fetch_add(values[0], buffers[0], 1)


def test_a_dropped_buffer_is_let_go_and_a_lost_owner_is_an_error(owner, unowned):
    memory = np.ones(8, np.uint8)
    ours, alive = RDMABuffer(memory), weakref.ref(memory)
    del memory
    assert owner.run.call_one(lambda: ours.read_into(b := bytearray(8)).get() or sum(b)).get() == 8
    assert alive() is not None
    owner.run.call_one(lambda: ours.drop().get()).get()
    wait_for(lambda: alive() is None, "the memory was let go")
    with pytest.raises(RoostError, match="it has been dropped"):
        ours.write_from(b"1").get()
    ours.drop().get()

    theirs, pid = owner.run.call_one(lambda: (RDMABuffer(bytearray(8)), os.getpid())).get()
    theirs.read_into(bytearray(8)).get()
    with pytest.raises(TimeoutError, match="the timeout has passed"):
        theirs.read_into(bytearray(8), timeout=0).get()
    os.kill(pid, signal.SIGKILL)
    unowned.get(timeout=PATIENCE)
    wait_for(lambda: "has ended" in str(theirs.read_into(bytearray(8)).exception()))


def test_tensors_are_shared_without_a_copy_and_cannot_slip_away():
    import torch

    weights = torch.arange(12, dtype=torch.bfloat16).requires_grad_()
    buffer, copy = RDMABuffer(weights[4:8]), torch.zeros(4, dtype=torch.bfloat16)
    action = RDMAAction().read_remote(copy, buffer)
    buffer.write_from(torch.ones(2, dtype=torch.bfloat16)).get()
    action.submit().get()
    assert copy.tolist() == weights[4:8].tolist() == [1, 1, 6, 7]
    with pytest.raises(RuntimeError, match="not resizable"):
        weights.untyped_storage().resize_(0)
    copy.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has been freed"):
        action.submit()
    plain = torch.ones(4)
    unfit = [plain[::2], plain.view(2, 2), plain[0], plain[:0], plain[:1].expand(4)]
    for tensor in [*unfit, plain.to_sparse(), plain.to("meta"), plain.to(torch.cfloat).conj()]:
        with pytest.raises(ValueError, match=r"tensor|empty"):
            RDMABuffer(tensor)


def test_bad_arguments_are_refused_at_the_call():
    memory = bytearray(b"12345678")
    buffer, fixed = RDMABuffer(memoryview(memory)[2:6]), RDMABuffer(b"abcd")
    for error, problem, call in [
        (ValueError, "empty", lambda: RDMABuffer(b"")),
        (TypeError, "not a list", lambda: RDMABuffer([1])),
        (ValueError, "contiguous", lambda: RDMABuffer(memoryview(memory)[::2])),
        (ValueError, "Python objects", lambda: RDMABuffer(np.array([None]))),
        (ValueError, "has 3 bytes, and the buffer 4", lambda: buffer.read_into(bytearray(3))),
        (ValueError, "do not fit", lambda: buffer.write_from(b"abcde")),
        (ValueError, "do not fit", lambda: buffer.write_from(b"ab", offset=3)),
        (ValueError, "do not fit", lambda: buffer.read_into(bytearray(1), offset=-1)),
        (TypeError, "integer", lambda: buffer.read_into(bytearray(1), offset=0.5)),
        (ValueError, "destination is read-only", lambda: buffer.read_into(b"abcd")),
        (ValueError, "buffer is read-only", lambda: fixed.write_from(b"x")),
        (ValueError, "finite", lambda: buffer.write_from(b"x", timeout=float("nan"))),
        (TypeError, "RDMABuffer belongs", lambda: RDMAAction().read_remote(buffer, memory)),
        (BufferError, "re-sized", lambda: memory.extend(b"9")),
    ]:
        with pytest.raises(error, match=problem):
            call()
    assert memory == b"12345678"


def test_settings_choose_the_backend():
    with configured(rdma_disable_ibverbs=True):
        assert (get_rdma_backend(), RDMABuffer(b"a").backend) == ("tcp", "tcp")
        with configured(rdma_allow_tcp_fallback=False):
            assert get_rdma_backend() == "none"
            with pytest.raises(RuntimeError, match="rdma_allow_tcp_fallback is off"):
                RDMABuffer(b"a")
    with configured(rdma_ibverbs_target="nic:nowhere"):
        assert not is_ibverbs_available()
        with pytest.raises(RoostError):
            RDMABuffer(b"a")
    if not is_ibverbs_available():
        with pytest.warns(
            RDMATcpFallbackWarning, match=re.escape(_core.Paths.usual("").why_no_nic)
        ):
            RDMABuffer(b"a")


def test_buffers_pass_between_workers_and_their_controller(spawn_procs):
    def read(buffer):
        buffer.read_into(copy := bytearray(buffer.size())).get()
        return bytes(copy)

    job = ProcessJob({"hosts": 2}, env={"PYTHONPATH": python_path_for(__file__)})
    try:
        far = job.state(cached_path=None).hosts.spawn_procs().spawn("far", Worker)
        near = spawn_procs().spawn("near", Worker)
        ours, theirs = RDMABuffer(b"ours"), far.run.call(RDMABuffer, b"theirs").get().get(0)
        assert set(far.run.call(read, theirs).get().values()) == {read(theirs)} == {b"theirs"}
        assert set(far.run.call(read, ours).get().values()) == {b"ours"}
        assert near.run.call_one(read, ours).get() == b"ours"
        assert "another token" in str(near.run.call_one(read, theirs).exception())
    finally:
        job.kill()


def test_the_example_in_the_docs_runs_as_a_monarch_program(tmp_path):
    page = (REPOSITORY / "docs/actors/rdma.md").read_text()
    example = re.search("```python\n(.*?)```", page, re.S)[1]
    (tmp_path / "example.py").write_text(example.replace("roost.", "monarch.") + "print('done')")
    with Command(tmp_path, "-m", "roost", "compat", "--", sys.executable, "example.py") as run:
        assert run.finish().stdout == "done\n"
