"""The ways to call an actor, and futures and channels."""

import asyncio
import functools
import operator
import os
import sys
import threading

import pytest

from actors import AsyncWorker, Worker, throw
from roost.actor import (
    Accumulator,
    Actor,
    ActorError,
    Channel,
    Future,
    SupervisionError,
    as_endpoint,
    concurrent_endpoint,
    context,
    current_rank,
    endpoint,
    get_or_spawn_controller,
    returns_future,
    send,
    this_proc,
    traced,
)
from support import PATIENCE

pytestmark = pytest.mark.usefixtures("unowned")


def rank():
    return current_rank().rank


class Gate(Actor):
    def __init__(self):
        self.open = asyncio.Event()
        self.started = []

    @concurrent_endpoint
    async def pass_through(self, number):
        self.started.append(number)
        await self.open.wait()
        return number, current_rank().extent.nelements

    @concurrent_endpoint(explicit_response_port=True)
    async def answer_later(self, port, value):
        await self.open.wait()
        port.send(value)

    @endpoint
    async def release(self):
        self.open.set()
        return self.started


class Deferrer(Actor):
    @endpoint(explicit_response_port=True)
    def through(self, port, function):
        function(port)
        return "ignored"

    def plain(self, value):
        return value + 1

    def plain_with_port(self, port):
        port.send("by port")


def test_choose_calls_one_rank_each_time(workers):
    assert {workers.run.choose(rank).get() for _ in range(300)} == set(range(6))
    workers.add.choose(1).get()
    assert sum(workers.add.call(0).get().values()) == 61


def test_stream_gives_results_as_they_arrive(spawn_procs):
    gates = spawn_procs({"n": 3}).spawn("gates", Deferrer)
    port, waiting = Channel.open_ranked()
    arrivals = gates.through.stream(port.send)
    responses = dict(waiting.recv().get() for _ in range(3))
    for number in (2, 0, 1):
        responses[number].send(number)
        assert next(arrivals).get() == number
    assert next(arrivals, None) is None


def test_stream_and_accumulate_show_errors(workers):
    results = [f.exception() for f in workers.run.stream(lambda: 1 / rank())]
    assert [type(error) for error in results if error] == [ActorError]
    assert Accumulator(workers.run, 100, operator.add).accumulate(rank).get() == 115
    with pytest.raises(ActorError):
        Accumulator(workers.run, 0, max).accumulate(lambda: 1 / rank()).get()


def test_send_routes_results_and_errors_to_a_port(workers):
    port, receiver = Channel.open_ranked()
    send(workers.slice(rows=1).add, (), {"value": 1}, port)
    assert sorted(receiver.recv().get() for _ in range(3)) == [(0, 11), (1, 11), (2, 11)]
    send(workers.run, (lambda: 1 / 0,), {}, port, selection="choose")
    with pytest.raises(ActorError, match=r"workers\.run failed"):
        receiver.recv().get()
    send(workers.add, (1,), {})
    assert sum(workers.add.call(0).get().values()) == 69


def test_concurrent_endpoints_start_in_order_and_let_others_pass(spawn_procs):
    gates = spawn_procs({"n": 2}).spawn("gates", Gate)
    gate = gates.slice(n=0)
    first, second = gates.pass_through.call(1), gate.pass_through.call_one(2)
    later = gate.answer_later.call_one("later")
    assert gates.release.call().get().get(0) == [1, 2]
    assert (first.get().get(0), second.get(), later.get()) == ((1, 2), (2, 1), "later")


def test_a_stop_cancels_concurrent_endpoints(spawn_procs):
    gate = spawn_procs().spawn("gate", Gate)
    stuck = gate.pass_through.call_one(1)
    gate.stop().get()
    with pytest.raises(SupervisionError, match="stopped"):
        stuck.get()


def test_a_response_port_answers_from_any_thread_or_proc(spawn_procs, workers):
    deferrers = spawn_procs({"n": 2}).spawn("deferrers", Deferrer)
    helper = workers.slice(rows=0, columns=0)

    def answer(port):
        if rank() == 0:
            threading.Thread(target=port.send, args=("thread",)).start()
        else:
            helper.run.broadcast(port.send, "proc")

    assert list(deferrers.through.call(answer).get().values()) == ["thread", "proc"]
    with pytest.raises(KeyError):
        deferrers.through.call(lambda port: port.exception(KeyError())).get()
    deferrers.through.broadcast(lambda port: port.send("dropped"))
    with pytest.raises(TypeError, match="missing a required argument"):
        deferrers.through.call()


def test_as_endpoint_calls_a_plain_method(spawn_procs):
    actor = spawn_procs().spawn("actor", Deferrer)
    assert as_endpoint(actor.plain).call_one(1).get() == 2
    with_port = as_endpoint(actor.plain_with_port, explicit_response_port=True)
    assert with_port.call_one().get() == "by port"
    with pytest.raises(RuntimeError, match="not annotated as an endpoint"):
        actor.plain(1)
    with pytest.raises(ValueError, match="lacks @endpoint"):
        as_endpoint(actor.through)


def test_decorators_refuse_what_cannot_work(spawn_procs):
    async def method(self):
        pass

    class WrongCleanup(Worker):
        async def __cleanup__(self, error):
            pass

    for action in [
        lambda: concurrent_endpoint(lambda self: None),
        lambda: concurrent_endpoint(endpoint(method)),
        lambda: this_proc().spawn("wrong", WrongCleanup),
    ]:
        with pytest.raises(ValueError, match=r"sync|once"):
            action()


def test_endpoints_are_inherited_wrapped_and_sent(workers, spawn_procs):
    def with_bonus(method):
        return functools.wraps(method)(lambda self, value: method(self, value, 100))

    class Child(Worker):
        @endpoint(propagate=None, instrument=False)
        @traced
        @with_bonus
        def add(self, value, bonus):
            return super().add(value + bonus)

    child = spawn_procs().spawn("child", Child)
    assert workers.run.choose(lambda add: add.call_one(1).get(), child.add).get() == 101
    assert child.history.call_one().get() == [0, 101]


def test_futures(workers):
    future = workers.run.choose(list)
    assert future.get() is future.result()
    assert future.exception() is None
    with pytest.raises(TypeError):
        Future()
    with pytest.raises(RuntimeError, match="no running event loop"):
        future.as_asyncio()

    @returns_future
    async def twice(value):
        return 2 * await workers.run.choose(lambda: value)

    async def main():
        port, receiver = Channel.open()
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(receiver.recv(), 0.01)
        port.send("kept")
        with pytest.warns(UserWarning, match="blocks the running event loop"):
            workers.add.call(0).get()
        return await receiver.recv().as_asyncio(), await twice(4)

    assert asyncio.run(main()) == ("kept", 8)


def test_a_channel_serves_its_futures_in_order_and_raises_exceptions():
    port, receiver = Channel.open()
    first, second = receiver.recv(), receiver.recv()
    port.send(1)
    port.send(2)
    port.exception(KeyError("gone"))
    assert (second.get(), first.get()) == (2, 1)
    with pytest.raises(KeyError, match="gone"):
        receiver.recv().get()


def test_threads_share_a_receiver(workers):
    port, receiver = Channel.open()
    got = []

    def take():
        got.extend([receiver.recv().get(PATIENCE) for _ in range(200)])

    threads = [threading.Thread(target=take) for _ in range(3)]
    for thread in threads:
        thread.start()
    workers.run.broadcast(lambda: [port.send(100 * rank() + i) for i in range(100)])
    for thread in threads:
        thread.join()
    assert sorted(got) == list(range(600))


def test_a_once_channel_takes_one_message():
    port, receiver = Channel.open(once=True)
    port.send(1)
    assert receiver.recv().get() == 1
    with pytest.raises(RuntimeError, match="already used"):
        port.send(2)
    with pytest.raises(ValueError, match="already used"):
        receiver.recv()


def test_the_context_names_the_actor_and_its_position(workers):
    def look():
        me = context().actor_instance
        child = this_proc().spawn("child", Worker)
        creator = child.run.call_one(lambda: context().actor_instance.creator).get()
        positions = dict(context().message_rank), dict(me.rank), me.proc_mesh.sizes, me.proc.sizes
        return positions, me.name, creator == me.actor_id

    positions, name, is_creator = workers.slice(rows=1).run.call(look).get().get(2)
    assert positions == ({"columns": 2}, {"rows": 1, "columns": 2}, {"rows": 2, "columns": 3}, {})
    assert (name, is_creator) == ("workers", True)
    assert (context().actor_instance.name, dict(current_rank())) == ("root", {})


def test_thread_locals_persist_and_only_async_actors_see_a_loop(spawn_procs):
    procs = spawn_procs()
    for cls in (Worker, AsyncWorker):
        actor = procs.spawn("actor", cls)
        assert actor.run.call_one(threading.get_ident).get() == (
            actor.run.call_one(threading.get_ident).get()
        )
        has_loop = actor.run.call_one(lambda: asyncio._get_running_loop() is not None).get()
        assert has_loop is (cls is AsyncWorker)


def test_an_async_actor_can_use_sockets_timers_and_threads(spawn_procs):
    async def use():
        server = await asyncio.start_server(lambda _, writer: writer.write(b"hi"), "127.0.0.1")
        reader, _writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        await asyncio.sleep(0.01)
        return await reader.readexactly(2), await asyncio.to_thread(rank)

    assert spawn_procs().spawn("actor", AsyncWorker).run.call_one(use).get() == (b"hi", 0)


def test_a_controller_is_one_actor_for_the_whole_job(workers, unowned):
    def check():
        return get_or_spawn_controller("tally", Worker, 100).get().add.call_one(1).get()

    assert sorted(workers.run.call(check).get().values()) == list(range(101, 107))
    tally = get_or_spawn_controller("tally", Worker).get()
    assert tally.run.call_one(os.getpid).get() == os.getpid()
    tally.run.broadcast(throw, OSError("broken"))
    assert unowned.get(timeout=PATIENCE).mesh_name == "tally"
    with pytest.raises(ActorError, match="broken"):
        get_or_spawn_controller("tally", Worker).get()


@pytest.mark.parametrize("end", [lambda: os._exit(1), sys.exit])
def test_a_call_fails_if_whoever_holds_its_response_port_does(spawn_procs, unowned, end):
    deferrer, helper = spawn_procs().spawn("deferrer", Deferrer), spawn_procs().spawn("h", Worker)
    with pytest.raises(SupervisionError):
        deferrer.through.call_one(lambda port: helper.run.broadcast(lambda _: end(), port)).get(30)
    assert unowned.get(timeout=PATIENCE).mesh_name == "h"
    with pytest.raises(SupervisionError, match="pickle"):
        deferrer.through.call_one(lambda port: helper.run.call(port, threading.Lock())).get(30)
    assert unowned.get(timeout=PATIENCE).mesh_name == "deferrer"


def test_a_cancelled_recv_gives_its_value_back():
    async def main():
        port, receiver = Channel.open()
        first = receiver.recv().as_asyncio()
        await asyncio.sleep(0)
        port.send(1)
        port.send(2)
        first.cancel()
        return sorted([await receiver.recv(), await receiver.recv()])

    assert asyncio.run(main()) == [1, 2]


def test_a_cancelled_task_in_a_concurrent_endpoint_is_an_ordinary_error(spawn_procs):
    class Impatient(Gate):
        @concurrent_endpoint
        async def give_up(self):
            (task := asyncio.ensure_future(self.open.wait())).cancel()
            await task

    impatient = spawn_procs().spawn("impatient", Impatient)
    with pytest.raises(ActorError, match="CancelledError"):
        impatient.give_up.call_one().get()
    assert impatient.release.call_one().get() == []
