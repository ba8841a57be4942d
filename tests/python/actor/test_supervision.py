"""The table of failures, the supervision tree, and the ends of actors."""

import asyncio
import ctypes
import gc
import os
import signal
import sys
import threading

import pytest

from actors import AsyncWorker, Worker, throw
from roost.actor import (
    Actor,
    ActorError,
    Channel,
    SupervisionError,
    context,
    current_rank,
    endpoint,
    this_host,
    this_proc,
)
from roost.config import configured
from support import PATIENCE, is_running, printing, wait_for

pytestmark = pytest.mark.usefixtures("unowned")


class Owner(Actor):
    def __init__(self, port, handles=True):
        self.port, self.handles = port, handles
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
        return self.handles


class Tidy(Worker):
    def __init__(self, port, name, on_cleanup=None, depth=0):
        super().__init__()
        self.port, self.name, self.on_cleanup = port, name, on_cleanup
        if depth:
            procs = this_host().spawn_procs() if depth == 2 else this_proc()
            procs.spawn("child", Tidy, port, name + "'s child", depth=depth - 1).initialized.get()

    def __cleanup__(self, error):
        self.port.send((self.name, error))
        if self.on_cleanup:
            self.on_cleanup()


class AsyncTidy(AsyncWorker):
    def __init__(self, port, name, on_cleanup=None):
        self.port, self.name, self.on_cleanup = port, name, on_cleanup

    async def __cleanup__(self, error):
        await asyncio.sleep(0)
        Tidy.__cleanup__(self, error)


@pytest.mark.parametrize("cls", [Worker, AsyncWorker])
@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (lambda: throw(BaseException("grave")), "BaseException: grave"),
        (lambda: throw(asyncio.CancelledError()), "CancelledError"),
        (lambda: sys.exit(3), "SystemExit: 3"),
        (lambda: context().actor_instance.abort("enough"), "aborted itself: enough"),
        (lambda: os._exit(0), "exited with status 0"),
        (lambda: ctypes.string_at(0), "SIGSEGV"),
    ],
)
def test_a_grave_fault_fails_the_call_and_the_actor(spawn_procs, unowned, cls, action, cause):
    victim = spawn_procs().spawn("victim", cls)
    for call in (action, os.getpid):
        with pytest.raises(SupervisionError, match=f"(?s)victim and all its desc.*{cause}") as info:
            victim.run.call_one(call).get()
        assert info.value.endpoint == "victim.run()"
    assert cause in str(unowned.get(timeout=PATIENCE))


def test_an_exception_that_escapes_an_explicit_port_endpoint_is_grave(spawn_procs, unowned):
    class Careless(Actor):
        @endpoint(explicit_response_port=True)
        def ask(self, port, fail):
            if fail:
                raise OSError("escaped")

    careless = spawn_procs().spawn("careless", Careless)
    for future in [careless.ask.call_one(False), careless.ask.call_one(True)]:
        with pytest.raises(SupervisionError, match="escaped"):
            future.get()
    assert "MeshFailure" in str(unowned.get(timeout=PATIENCE))


def test_an_undeliverable_message_fails_its_sender_unless_that_handles_it(spawn_procs, unowned):
    class Tolerant(Worker):
        def _handle_undeliverable_message(self, message):
            notes.send((message.dest(), message.error_msg()))
            return True

    notes, inbox = Channel.open()
    closed = Channel.open()[0]
    gc.collect()
    procs, gone = spawn_procs(), spawn_procs()
    stopped, dead = procs.spawn("stopped", Worker), gone.spawn("dead", Worker)
    stopped.stop("done").get()
    gone.stop().get()

    tolerant = procs.spawn("tolerant", Tolerant)
    for action, note in [
        (lambda: stopped.add.broadcast(1), ("add", "it was stopped: done")),
        (lambda: dead.add.broadcast(1), ("add", "its process was stopped")),
        (lambda: dead.history.broadcast(), ("history", "its process was stopped")),
        (lambda: closed.send(1), ("port.send", "the port's receiver is gone")),
    ]:
        tolerant.run.call_one(action).get()
        assert inbox.recv().get() == note

    strict = procs.spawn("strict", Worker)
    closed.return_undeliverable = False
    strict.run.call_one(closed.send, 1).get()
    strict.run.broadcast(lambda: stopped.add.broadcast(1))
    assert "undeliverable message to add" in unowned.get(timeout=PATIENCE).cause


def test_a_supervisor_that_raises_fails(spawn_procs, unowned):
    class Clumsy(Worker):
        def __supervise__(self, failure):
            raise OSError("clumsy")

    clumsy = spawn_procs().spawn("clumsy", Clumsy)
    clumsy.run.broadcast(lambda: this_proc().spawn("child", Worker).run.broadcast(sys.exit))
    cause = unowned.get(timeout=PATIENCE).cause
    assert cause.index("SystemExit") < cause.index("OSError: clumsy")


def test_a_stop_drains_and_cleans_up_from_the_leaves(spawn_procs, tmp_path):
    class Notes:  # A port keeps the order of each sender only.
        def send(self, note):
            with (tmp_path / "notes").open("a") as file:
                print(note, file=file)

    parent = spawn_procs().spawn("parent", Tidy, Notes(), "parent", depth=2)
    last = parent.add.call_one(1)
    parent.stop().get()
    assert last.get() == 1
    names = ["parent's child's child", "parent's child", "parent"]
    assert (tmp_path / "notes").read_text().splitlines() == [str((name, None)) for name in names]


@pytest.mark.parametrize("cls", [Tidy, AsyncTidy])
def test_cleanup_gets_the_exception_and_can_fail_itself(spawn_procs, unowned, cls):
    port, inbox = Channel.open()
    patient = spawn_procs()
    with configured(cleanup_timeout="1s"):
        hasty = spawn_procs()
    patient.spawn("a", cls, port, "failed").run.broadcast(throw, OSError("why"))
    assert repr(inbox.recv().get()) == "('failed', OSError('why'))"
    assert "why" in unowned.get(timeout=PATIENCE).cause
    for procs, on_cleanup, cause in [
        (patient, lambda: 1 / 0, "its __cleanup__ raised"),
        (hasty, lambda: threading.Event().wait(), "longer than the limit of 1 s"),
    ]:
        procs.spawn("b", cls, port, "stopped", on_cleanup).stop().get()
        assert inbox.recv().get() == ("stopped", None)
        assert cause in unowned.get(timeout=PATIENCE).cause


@pytest.mark.parametrize("cls", [Tidy, AsyncTidy])
def test_a_cleanup_that_is_late_may_still_finish(spawn_procs, unowned, cls):
    def wait_for_a_word():
        answer, answers = Channel.open()
        port.send(answer)
        port.send(answers.recv().get())

    port, inbox = Channel.open()
    with configured(cleanup_timeout="100ms"):
        procs = spawn_procs()
    procs.spawn("late", cls, port, "late", wait_for_a_word).stop().get()
    assert "longer than the limit" in unowned.get(timeout=PATIENCE).cause
    assert inbox.recv().get(PATIENCE) == ("late", None)
    inbox.recv().get(PATIENCE).send("done")
    assert inbox.recv().get(PATIENCE) == "done"


def test_cleanup_is_skipped_if_the_constructor_fails(spawn_procs, unowned):
    class Broken(Tidy):
        def __init__(self, port):
            super().__init__(port, "broken")
            raise OSError

    port, inbox = Channel.open()
    procs = spawn_procs()
    procs.spawn("broken", Broken, port)
    assert unowned.get(timeout=PATIENCE).mesh_name == "broken"
    whole = procs.spawn("whole", Tidy, port, "whole")
    whole.run.call_one(lambda: context().actor_instance.stop("my own choice")).get()
    assert inbox.recv().get() == ("whole", None)
    with pytest.raises(SupervisionError, match="my own choice"):
        whole.add.call_one(1).get()


def test_async_with_stops_procs():
    port, inbox = Channel.open()

    async def main():
        async with this_host().spawn_procs() as procs:
            return await procs.spawn("tidy", AsyncTidy, port, "tidy").run.call_one(os.getpid)

    assert not is_running(asyncio.run(main()))
    assert inbox.recv().get() == ("tidy", None)


def test_actors_and_procs_end_with_an_owner_that_is_killed(spawn_procs, unowned):
    port, inbox = Channel.open()
    elsewhere = spawn_procs()

    def spawn_both():
        elsewhere.spawn("remote", Tidy, port, "remote").initialized.get()
        return this_host().spawn_procs().spawn("own", Worker).run.call_one(os.getpid).get()

    owner = spawn_procs().spawn("owner", Worker)
    pid = owner.run.call_one(spawn_both).get()
    owner.run.broadcast(os._exit, 1)
    assert unowned.get(timeout=PATIENCE).mesh_name == "owner"
    assert inbox.recv().get() == ("remote", None)
    wait_for(lambda: not is_running(pid))


def test_spawning_on_dead_procs_fails_at_once(spawn_procs, unowned):
    procs = spawn_procs({"n": 2})
    procs.slice(n=1).spawn("first", Worker).run.broadcast(os._exit, 4)
    assert unowned.get(timeout=PATIENCE).mesh_name == "first"
    second = procs.spawn("second", Worker)
    with pytest.raises(SupervisionError, match="status 4"):
        second.add.call(1).get()
    assert unowned.get(timeout=PATIENCE).rank == 1
    assert second.slice(n=0).history.call_one().get() == [0]


@pytest.mark.parametrize("cls", [Worker, AsyncWorker])
def test_actors_that_wait_for_each_other_are_named(spawn_procs, cls):
    procs = spawn_procs({"n": 2})
    left, right = procs.slice(n=0).spawn("left", cls), procs.slice(n=1).spawn("right", cls)
    wait = (lambda future: future.get()) if cls is Worker else (lambda future: future)
    with printing("deadlock", "left[0] -> right[0]"):
        left.run.broadcast(lambda: wait(right.run.call_one(lambda: wait(left.run.call_one(int)))))


def test_senders_that_wait_for_each_others_mailboxes_get_an_error(spawn_procs):
    pair = spawn_procs({"n": 2}).spawn("pair", Worker)

    def flood():
        other = pair.slice(n=1 - current_rank().rank)
        for _ in range(40):
            other.run.broadcast(len, bytes(1 << 20))

    with pytest.raises(ActorError, match=r"pair\[\d\] -> pair\[\d\] -> pair\[\d\]"):
        pair.run.call(flood).get()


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
    owner = spawn_procs().spawn("owner", Owner, port, handles=False)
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


def test_a_cause_of_any_length_arrives(spawn_procs, unowned):
    victim = spawn_procs().spawn("victim", Worker)
    victim.run.broadcast(lambda: throw(ValueError("é" * 10_000_000 + " the end")))
    assert unowned.get(timeout=PATIENCE).cause.endswith("é the end")
    with pytest.raises(SupervisionError, match="the end"):
        victim.add.call_one(1).get()


def test_a_forked_child_does_not_speak_for_the_actor(spawn_procs):
    def fork(in_child):
        if (pid := os.fork()) == 0:
            return in_child()
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    worker = spawn_procs().spawn("worker", Worker)
    assert [worker.run.call_one(fork, end).get() for end in (lambda: sys.exit(3), str)] == [3, 0]


def test_the_fault_hook_can_use_the_runtime(spawn_procs, monkeypatch):
    port, inbox = Channel.open()

    def hook(failure):
        port.send(this_proc().spawn("helper", Worker).add.call_one(1).get())

    monkeypatch.setattr("roost.actor.unhandled_fault_hook", hook)
    spawn_procs().spawn("victim", Worker).run.broadcast(sys.exit)
    assert inbox.recv().get(PATIENCE) == 1


@pytest.mark.parametrize("cls", [Worker, AsyncWorker])
def test_a_supervisor_that_exits_fails_with_both_causes(spawn_procs, unowned, cls):
    class Quitter(cls):
        def __supervise__(self, failure):
            sys.exit(5)

    def fail_a_child():
        this_proc().spawn("child", Worker).run.broadcast(throw, OSError("first"))

    spawn_procs().spawn("quitter", Quitter).run.broadcast(fail_a_child)
    cause = unowned.get(timeout=PATIENCE).cause
    assert cause.index("OSError: first") < cause.index("SystemExit: 5")


def test_a_proc_with_an_unhashable_class_runs_its_finalizers(tmp_path):
    def leave_a_file_open():
        class Comparable(type):
            def __eq__(cls, other):
                return cls is other

        sys.kept = Comparable("Odd", (), {})(), (tmp_path / "out").open("w")
        sys.kept[1].write("flushed")

    procs = this_host().spawn_procs()
    procs.spawn("worker", Worker).run.call_one(leave_a_file_open).get()
    procs.stop().get()
    assert (tmp_path / "out").read_text() == "flushed"
