"""Restart policies."""

import asyncio
import logging
import os
import random
import signal
import sys
import threading
import weakref

import pytest

from actors import AsyncWorker, Worker, throw
from roost.actor import Channel, Restart, SupervisionError, context, current_rank, this_host
from roost.spmd import setup_torch_elastic_env
from support import PATIENCE, is_running, wait_for

pytestmark = pytest.mark.usefixtures("unowned")


def values(future):
    return list(future.get(PATIENCE).values())


def fails(future, text):
    with pytest.raises(SupervisionError, match=text):
        future.get(PATIENCE)


def rank_and_variable():
    return context().actor_instance.rank.rank, os.environ["BOOTED"]


def test_a_dead_proc_returns_with_its_actor_and_old_references_work(spawn_procs):
    procs = spawn_procs({"n": 3}, lambda: os.environ.update(BOOTED="yes"), restart=Restart())
    workers = procs.spawn("workers", Worker, 10)
    holder = spawn_procs().spawn("holder", Worker)

    def add_elsewhere():
        return holder.run.call_one(lambda: workers.slice(n=1).add.call_one(1).get()).get()

    assert (add_elsewhere(), values(workers.add.call(1))) == (11, [11, 12, 11])
    before = values(workers.run.call(os.getpid))
    fails(workers.slice(n=1).run.call_one(os._exit, 1), "status 1")
    assert values(workers.add.call(1)) == [12, 11, 12]
    assert add_elsewhere() == 12
    after = values(workers.run.call(os.getpid))
    assert [old == new for old, new in zip(before, after, strict=True)] == [True, False, True]
    assert workers.run.call(rank_and_variable).get().get(1) == (1, "yes")


@pytest.mark.parametrize("cls", [Worker, AsyncWorker])
def test_a_failed_actor_returns_on_its_proc_and_keeps_its_mailbox(spawn_procs, cls):
    actor = spawn_procs().with_restart(Restart()).spawn("actor", cls)
    pid = actor.run.call_one(os.getpid).get()
    doomed, queued = actor.run.call_one(throw, SystemExit()), actor.run.call_one(os.getpid)
    fails(doomed, "SystemExit")
    assert queued.get() == pid


def test_a_whole_mesh_of_procs_restarts_even_if_its_other_ranks_hang(spawn_procs):
    workers = spawn_procs({"n": 3}, restart=Restart("mesh")).spawn("workers", Worker)
    before = values(workers.run.call(os.getpid))
    workers.add.broadcast(5)
    port, inbox = Channel.open()
    hung = workers.slice(n=0).run.call_one(lambda: port.send(1) or threading.Event().wait())
    inbox.recv().get()
    os.kill(before[2], signal.SIGKILL)
    fails(hung, "restarting with its mesh")
    wait_for(lambda: not any(map(is_running, before)))
    assert values(workers.add.call(0)) == [0, 0, 0]


def test_a_whole_mesh_of_actors_restarts_even_if_its_other_ranks_hang(spawn_procs):
    workers = spawn_procs({"n": 3}).with_restart(Restart("mesh")).spawn("workers", Worker)
    workers.add.call(5).get()
    port, inbox = Channel.open()
    hung = workers.slice(n=0).run.call_one(lambda: port.send(1) or threading.Event().wait())
    inbox.recv().get()
    workers.slice(n=1).run.broadcast(throw, OSError())
    fails(hung, "whose rank 1 has failed")
    assert values(workers.add.call(0)) == [0, 0, 0]


def test_past_the_budget_the_failure_goes_to_the_owner(spawn_procs, unowned):
    class Broken(Worker):
        def __init__(self, port):
            port.send("started")
            os._exit(5)

    port, starts = Channel.open()
    broken = spawn_procs(restart=Restart(budget=2, backoff=0.01)).spawn("broken", Broken, port)
    failure = unowned.get(timeout=PATIENCE)
    assert (failure.mesh_name, "restarted 2 times" in failure.cause) == ("broken", True)
    fails(broken.add.call_one(1), "status 5")
    assert [starts.recv().get() for _ in range(3)] == ["started"] * 3
    with pytest.raises(TimeoutError):
        starts.recv().get(0)


def test_an_actor_without_a_policy_stays_dead_on_a_proc_that_returns(spawn_procs, unowned):
    procs = spawn_procs(restart=Restart())
    mortal, phoenix = (
        procs.with_restart(None).spawn("mortal", Worker),
        procs.spawn("phoenix", Worker),
    )
    fails(phoenix.run.call_one(os._exit, 1), "status 1")
    assert unowned.get(timeout=PATIENCE).mesh_name == "mortal"
    assert phoenix.add.call_one(1).get() == 1
    fails(mortal.add.call_one(1), "status 1")


def test_stopping_calls_off_a_restart():
    procs = this_host().spawn_procs(restart=Restart(backoff=60, max_backoff=60))
    worker = procs.spawn("worker", Worker)
    fails(worker.run.call_one(os._exit, 1), "status 1")
    waiting = worker.add.call_one(1)
    procs.stop().get(30)
    fails(waiting, "stopped")


@pytest.mark.parametrize("scope", ["rank", "mesh"])
def test_every_call_ends_while_procs_are_killed_at_random(spawn_procs, scope):
    restart = Restart(scope, budget=10_000, backoff=0)
    workers = spawn_procs({"n": 4}, restart=restart).spawn("workers", Worker)
    dice = random.Random(scope)

    def ask_neighbour():
        return workers.slice(n=(current_rank().rank + 1) % 4).add.call_one(0) and None

    for _ in range(60):
        one = workers.slice(n=dice.randrange(4))
        futures = [workers.run.call(ask_neighbour), one.add.call_one(1), *workers.add.stream(1)]
        futures.insert(dice.randrange(3), one.run.call_one(dice.choice([os._exit, exit]), 1))
        futures += [workers.add.call(0), workers.add.choose(0)]
        errors = [future.exception(PATIENCE) for future in futures]
        assert {type(error) for error in errors} <= {SupervisionError, type(None)}
    wait_for(lambda: workers.add.call(0).exception(PATIENCE) is None)


def test_a_policy_is_checked():
    for bad in [{"scope": "all"}, {"budget": -1}, {"backoff": float("nan")}, {"max_backoff": 1e9}]:
        with pytest.raises(ValueError, match=next(iter(bad))):
            Restart(**bad)
    with pytest.raises(TypeError, match="Restart"):
        this_host().spawn_procs(restart=True)


def test_the_first_call_after_a_whole_mesh_has_failed_waits_for_its_return(spawn_procs):
    workers = spawn_procs({"n": 4}, restart=Restart("mesh", 10, backoff=0)).spawn("w", Worker)
    for _ in range(5):
        assert values(workers.add.call(1)) == [1] * 4
        fails(workers.slice(n=1).run.call_one(os._exit, 1), "status 1")


def test_a_restarted_sender_is_not_mistaken_for_its_predecessor(spawn_procs):
    pair = spawn_procs({"n": 2}, restart=Restart(backoff=0)).spawn("pair", Worker)
    sender, receiver = pair.slice(n=0), pair.slice(n=1)
    targets = pair.slice(n=slice(1, 2))

    def send_across_the_receivers_death():
        pid = receiver.run.call_one(os.getpid).get()
        for count in range(3000):
            if count == 50:
                os.kill(pid, signal.SIGKILL)
            pair.add.broadcast(0)

    sender.run.call_one(send_across_the_receivers_death).get()
    fails(sender.run.call_one(os._exit, 1), "status 1")
    sender.run.call_one(lambda: [targets.add.broadcast(1) for _ in range(3000)]).get()
    assert sender.run.call_one(lambda: receiver.add.call_one(0).get()).get(PATIENCE) == 3000


def test_an_actor_that_was_stopped_stays_so(spawn_procs, unowned):
    class Untidy(Worker):
        def __cleanup__(self, error):
            raise OSError("untidy")

    procs = spawn_procs(restart=Restart())
    stopped, other = procs.spawn("stopped", Untidy), procs.spawn("other", Worker)
    stopped.stop().get()
    assert "untidy" in unowned.get(timeout=PATIENCE).cause
    for _ in range(3):
        with pytest.raises(SupervisionError, match="untidy"):
            stopped.add.call_one(1).get(30)
        fails(other.run.call_one(os._exit, 1), "status 1")


def test_a_successor_finds_its_predecessors_memory_freed(spawn_procs):
    class Model(Worker):
        def __init__(self):
            earlier = getattr(sys, "earlier_model", lambda: None)
            self.seen = [earlier() is None]
            sys.earlier_model = weakref.ref(self)

    model = spawn_procs().with_restart(Restart(backoff=0)).spawn("model", Model)
    model.run.broadcast(throw, MemoryError())
    assert model.history.call_one().get() == [True]


def test_a_successor_has_the_variables_and_logging_that_were_set_up(spawn_procs):
    procs = spawn_procs({"n": 3}, restart=Restart())
    setup_torch_elastic_env(procs.slice(n=slice(1, 3)))
    asyncio.run(procs.logging_option(True, level=logging.DEBUG))
    workers = procs.spawn("workers", Worker)
    fails(workers.slice(n=2).run.call_one(os._exit, 1), "status 1")
    seen = values(workers.run.call(lambda: (os.getenv("RANK"), logging.getLogger().level)))
    assert seen == [(None, 10), ("0", 10), ("1", 10)]
