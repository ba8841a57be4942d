import asyncio
import os
import queue
import random
import signal
import sys
import threading

import pytest

import roost.actor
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
from support import PATIENCE, is_running, wait_for


class Worker(Actor):
    def __init__(self, start=0):
        self.seen = [start]

    @endpoint
    def add(self, value):
        self.seen.append(value)
        return sum(self.seen)

    @endpoint
    def history(self):
        return self.seen

    @endpoint
    def run(self, function):
        return function()


class Owner(Actor):
    def __init__(self, port, verdict=True):
        self.port, self.verdict = port, verdict
        self.children = this_host().spawn_procs({"n": 2}).spawn("children", Worker)

    @endpoint
    def child_pids(self):
        return list(self.children.run.call(os.getpid).get().values())

    @endpoint
    def wait_forever(self):
        self.port.send("waiting")
        Channel.open()[1].recv().get()

    def __supervise__(self, failure):
        self.port.send(failure)
        return self.verdict


@pytest.fixture(autouse=True)
def unowned(monkeypatch):
    failures = queue.Queue()
    monkeypatch.setattr(roost.actor, "unhandled_fault_hook", failures.put)
    yield failures
    assert failures.empty(), failures.get()


@pytest.fixture
def spawn_procs():
    meshes = []

    def spawn(*args, **kwargs):
        meshes.append(this_host().spawn_procs(*args, **kwargs))
        return meshes[-1]

    yield spawn
    for mesh in meshes:
        mesh.stop(timeout=0).get(PATIENCE)


@pytest.fixture
def workers(spawn_procs):
    return spawn_procs({"rows": 2, "columns": 3}).spawn("workers", Worker, start=10)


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
    places = part.run.call(lambda: (dict(current_rank()), current_size())).get()
    assert places.get(1) == ({"columns": 1}, {"columns": 2})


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
    sent = []

    def flood():
        for _ in range(40):
            worker.run.broadcast(lambda data=bytes(1 << 20): None)
            sent.append(1)

    def waits_for_credit():
        return sys._current_frames()[sender.ident].f_code.co_name == "wait_for_credit"

    sender = threading.Thread(target=flood)
    sender.start()
    wait_for(lambda: len(sent) == 16 and waits_for_credit())
    os.kill(pid, signal.SIGCONT)
    sender.join()
    assert len(sent) == 40


def test_a_message_larger_than_the_mailbox_passes(spawn_procs):
    data = random.randbytes(40 << 20)
    assert spawn_procs().spawn("big", Worker).run.call_one(lambda: data).get() == data


def test_a_dead_rank_fails_a_call_at_once_and_spares_other_slices(workers, unowned):
    def die_or_wait():
        if current_rank().rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        threading.Event().wait()

    with pytest.raises(SupervisionError, match=r"descendants have failed.*SIGKILL"):
        workers.slice(rows=0).run.call(die_or_wait).get()
    failure = unowned.get(timeout=PATIENCE)
    assert (failure.mesh_name, failure.rank, failure.proc_died) == ("workers", 1, True)
    assert len(workers.slice(rows=1).add.call(1).get()) == 3


def test_an_exception_under_broadcast_fails_the_actor_and_not_its_proc(spawn_procs, unowned):
    procs = spawn_procs()
    victim, neighbour = procs.spawn("victim", Worker), procs.spawn("neighbour", Worker)
    victim.run.broadcast(lambda: {}["missing"])
    assert "KeyError: 'missing'" in unowned.get(timeout=PATIENCE).report()
    with pytest.raises(SupervisionError, match="KeyError"):
        victim.add.call_one(1).get()
    assert neighbour.add.call_one(1).get() == 1


def test_a_failed_start_shows_its_exception(spawn_procs, unowned):
    class Broken(Worker):
        def __init__(self):
            raise OSError("no disk")

    for mesh, text in [
        (spawn_procs().spawn("a", Broken), "OSError: no disk"),
        (spawn_procs(bootstrap=lambda: 1 / 0).spawn("b", Worker), "ZeroDivisionError"),
        (spawn_procs(preload=["no_such_module"]).spawn("c", Worker), "no_such_module"),
    ]:
        with pytest.raises(SupervisionError, match=text):
            mesh.add.call_one(1).get()
        assert "Traceback" in unowned.get(timeout=PATIENCE).cause
    with pytest.raises(ActorError, match="ZeroDivisionError"):
        spawn_procs(bootstrap=lambda: 1 / 0).initialized.get()


def test_an_owner_supervises_while_its_endpoint_waits(spawn_procs):
    port, inbox = Channel.open()
    owner = spawn_procs().spawn("owner", Owner, port)
    pids = owner.child_pids.call_one().get()
    owner.wait_forever.call_one()
    assert inbox.recv().get() == "waiting"
    for rank in (1, 0):
        os.kill(pids[rank], signal.SIGKILL)
        failure = inbox.recv().get()
        assert (failure.mesh_name, failure.rank) == ("children", rank)


def test_an_unhandled_failure_climbs_and_ends_the_owners_meshes(spawn_procs, unowned):
    port, _inbox = Channel.open()
    owner = spawn_procs().spawn("owner", Owner, port, verdict=False)
    pids = owner.child_pids.call_one().get()
    waiting = owner.wait_forever.call_one()
    os.kill(pids[0], signal.SIGKILL)
    failure = unowned.get(timeout=PATIENCE)
    assert failure.mesh_name == "owner"
    assert "'children' has failed" in failure.cause
    with pytest.raises(SupervisionError):
        waiting.get()
    wait_for(lambda: not is_running(pids[1]))


def test_an_async_owner_supervises(spawn_procs):
    class AsyncOwner(Actor):
        def __init__(self):
            self.failed = asyncio.get_running_loop().create_future()

        @endpoint
        async def provoke(self):
            this_host().spawn_procs().spawn("child", Worker).run.broadcast(lambda: os._exit(7))
            return await self.failed

        async def __supervise__(self, failure):
            self.failed.set_result(failure.cause)
            return True

    assert "status 7" in spawn_procs().spawn("owner", AsyncOwner).provoke.call_one().get()


def test_stopping_procs_lets_their_actors_finish():
    procs = this_host().spawn_procs()
    worker = procs.spawn("worker", Worker)
    pid, last = worker.run.call_one(os.getpid), worker.add.call_one(1)
    procs.stop().get()
    assert last.get() == 1
    assert not is_running(pid.get())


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
