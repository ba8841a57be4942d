import asyncio
import os
import random
import signal
import sys
import threading

import psutil
import pytest

from actors import Worker
from roost.actor import (
    Actor,
    ActorError,
    Channel,
    SupervisionError,
    current_rank,
    current_size,
    endpoint,
    this_host,
    this_proc,
)
from roost.config import configured
from support import wait_for

pytestmark = pytest.mark.usefixtures("unowned")


def test_a_call_gathers_every_rank_in_order(workers):
    values = workers.run.call(lambda: (current_rank().rank, os.getpid())).get()
    assert [rank for rank, _ in values.values()] == list(range(6))
    assert len({pid for _, pid in values.values()} - {os.getpid()}) == 6
    assert values.item(rows=1, columns=0)[0] == 3
    assert str(list(values)[5][0]) == "{'rows': 1/2, 'columns': 2/3}"
    assert [rank for rank, _ in values.slice(columns=1).values()] == [1, 4]
    with pytest.raises(KeyError):
        values.item(rows=1)


def test_a_slice_reaches_only_its_ranks_and_numbers_them_anew(workers):
    part = workers.slice(rows=1, columns=slice(0, None, 2))
    assert part.sizes == {"columns": 2}
    assert list(part.add.call(5).get().values()) == [15, 15]
    assert list(workers.add.call(0).get().values()) == [10, 10, 10, 15, 10, 15]
    positions = part.run.call(lambda: (dict(current_rank()), current_size())).get()
    assert positions.get(1) == ({"columns": 1}, {"columns": 2})


def test_messages_keep_their_order_across_adverbs_and_slices(workers):
    one = workers.slice(rows=0, columns=0)
    for value in range(600):
        [workers.add.broadcast, one.add.call_one, workers.slice(rows=0).add.call][value % 3](value)
    assert one.history.call_one().get() == [10, *range(600)]


def test_mistakes_are_raised_in_the_caller(workers, spawn_procs):
    class Mixed(Worker):
        @endpoint
        async def other(self):
            pass

    class Clash(Actor):
        @endpoint
        def slice(self):
            pass

    procs = spawn_procs({"n": 2})
    for error, text, action in [
        (ValueError, "exactly 1", lambda: workers.add.call_one(1)),
        (TypeError, "missing a required argument", lambda: workers.add.call()),
        (TypeError, "pickle", lambda: workers.add.call(threading.Lock())),
        (TypeError, "call_one", lambda: workers.add(1)),
        (AttributeError, "no @endpoint", lambda: workers.seen),
        (TypeError, "no dimension", lambda: workers.slice(gpus=0)),
        (IndexError, "outside", lambda: workers.slice(rows=-1)),
        (ValueError, "timeout", lambda: workers.add.call(0).get(-1)),
        (ValueError, "subclass", lambda: procs.spawn("x", dict)),
        (ValueError, "mixes both", lambda: procs.spawn("x", Mixed)),
        (ValueError, "named like", lambda: procs.spawn("x", Clash)),
        (TypeError, "unexpected keyword", lambda: procs.spawn("x", Worker, other=1)),
        (ValueError, "slice", lambda: procs.slice(n=0).stop()),
        (TypeError, "labelled", lambda: this_host().spawn_procs(2)),
        (ValueError, "size 0", lambda: this_host().spawn_procs({"n": 0})),
    ]:
        with pytest.raises(error, match=text):
            action()
    assert workers.add.call(0).get().get(0) == 10


def test_an_exception_reaches_the_caller_and_the_actor_lives(workers):
    with pytest.raises(ActorError, match=r"(?s)workers\.run failed.*ZeroDivisionError") as raised:
        workers.run.call(lambda: 1 / (current_rank().rank - 2)).get()
    assert isinstance(raised.value.exception, ZeroDivisionError)
    assert "1 / (current_rank().rank - 2)" in str(raised.value)
    with pytest.raises(ActorError, match="pickle"):
        workers.run.call(threading.Lock).get()
    assert len(workers.add.call(1).get()) == 6


def test_a_timeout_cancels_nothing():
    port, receiver = Channel.open()
    future = receiver.recv()
    with pytest.raises(TimeoutError):
        future.get(0)
    port.send(1)
    assert future.get() == future.get() == 1


def test_references_work_in_other_procs_before_their_mesh_has_started(workers, spawn_procs):
    late = spawn_procs(env={"FORCES_A_NEW_TEMPLATE": "1"}).spawn("late", Worker)
    workers.run.call(lambda: late.add.call_one(1).get()).get()
    assert late.add.call_one(0).get() == 6


def test_this_proc_holds_actors_too(workers):
    local = this_proc().spawn("local", Worker)
    assert local.run.call_one(os.getpid).get() == os.getpid()

    def same_process():
        return this_proc().spawn("inner", Worker).run.call_one(os.getpid).get() == os.getpid()

    assert all(workers.run.call(same_process).get().values())
    local.stop("done").get()
    with pytest.raises(SupervisionError, match="stopped: done"):
        local.add.call_one(1).get()


def test_async_actors_await_each_other_one_message_at_a_time(workers, spawn_procs):
    class Relay(Actor):
        inside = False

        @endpoint
        async def total(self, others):
            assert not self.inside
            self.inside = True
            values = await others.add.call(0)
            self.inside = False
            return sum(values.values())

    relay = spawn_procs().spawn("relay", Relay)

    async def main():
        return await asyncio.gather(*(relay.total.call_one(workers) for _ in range(5)))

    assert asyncio.run(main()) == [60] * 5


def test_a_fast_sender_waits_for_a_slow_actor(spawn_procs):
    worker = spawn_procs().spawn("slow", Worker)
    pid = worker.run.call_one(os.getpid).get()
    os.kill(pid, signal.SIGSTOP)
    wait_for(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    sent = []

    def send(count):
        for _ in range(count):
            worker.run.broadcast(lambda data=bytes(1 << 20): None)
            sent.append(1)

    with configured(mailbox_timeout="1ms"), pytest.raises(TimeoutError, match="full mailbox"):
        send(40)
    assert len(sent) == 16
    sender = threading.Thread(target=send, args=[24])
    sender.start()
    wait_for(lambda: psutil.Process(sender.native_id).status() == psutil.STATUS_SLEEPING)
    assert len(sent) == 16
    os.kill(pid, signal.SIGCONT)
    sender.join()
    assert len(sent) == 40


def test_a_message_larger_than_the_mailbox_passes(spawn_procs):
    data = random.randbytes(40 << 20)
    assert spawn_procs().spawn("big", Worker).run.call_one(lambda: data).get() == data


def test_forks_of_a_template_have_its_modules_and_their_own_random_numbers(spawn_procs):
    def inspect():
        return os.environ["FLAVOUR"], sys.modules["numpy.random"].random(), random.random()

    procs = spawn_procs({"n": 3}, preload=["numpy.random"], env={"FLAVOUR": "mint"})
    results = procs.spawn("w", Worker).run.call(inspect).get().values()
    flavours, from_numpy, from_python = map(set, zip(*results, strict=True))
    assert (flavours, len(from_numpy), len(from_python)) == ({"mint"}, 3, 3)


@pytest.mark.parametrize(("threads", "forked"), [(0, True), (1, False)])
def test_a_template_is_forked_only_if_it_has_no_threads(
    spawn_procs, tmp_path, monkeypatch, threads, forked
):
    (tmp_path / "preloaded.py").write_text(
        "import os, threading\nimporter = os.getpid()\n"
        + "threading.Thread(target=threading.Event().wait, daemon=True).start()\n" * threads
    )
    monkeypatch.syspath_prepend(tmp_path)
    workers = spawn_procs({"n": 2}, preload=["preloaded"]).spawn("w", Worker)
    answers = workers.run.call(lambda: sys.modules["preloaded"].importer != os.getpid()).get()
    assert list(answers.values()) == [forked, forked]
