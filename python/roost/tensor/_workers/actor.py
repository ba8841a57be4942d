"""The actor that holds a controller's tensors on one proc. It passes work on, and never waits."""

from __future__ import annotations

import functools
import pickle
import threading
from collections.abc import Callable
from typing import Any

from roost.actor import Actor, Port, ProcMesh, context, endpoint
from roost.actor._runtime import process
from roost.tensor._groups import Peer, WorkerPool
from roost.tensor._workers.commands import EndStream
from roost.tensor._workers.executor import Command, Executor, Store
from roost.tensor._workers.rendezvous import Slot, rendezvous_of
from roost.tensor._workers.transport import Transport


class Worker(Actor):
    def __init__(self, controller: ProcMesh, on_start: Callable[[WorkerPool, int], None]) -> None:
        instance, rank = context().actor_instance, process().core.rank
        pool = WorkerPool(instance.proc_mesh._procs, instance._mailbox)
        self._rendezvous = rendezvous_of(pool.mailbox)
        self._transport = Transport(Peer(pool, rank), self._rendezvous)
        self._store = Store(
            self._transport, self._rendezvous, f"rank {rank} of {instance.proc_mesh._name!r}"
        )
        self._executors: dict[int, Executor] = {}
        self._early_watches: list[tuple[Port[None], int]] = []
        controller._run(functools.partial(on_start, pool, rank))

    @endpoint
    def run(self, first_number: int, batch: bytes) -> None:
        """Queues a batch of commands, each for its stream."""
        if self._rendezvous.first is None:
            for payload in self._rendezvous.begin_at(first_number):
                payload.acknowledge()
            while self._early_watches:
                self._answer_watch(*self._early_watches.pop())
        for stream, commands in pickle.loads(batch):
            (executor := self._executor(stream)).queue.put(commands)
            if type(commands[-1]) is EndStream:
                executor.queue.put(None)
                del self._executors[stream]

    @endpoint(explicit_response_port=True)
    def answer(self, port: Port[Any], stream: int, command: bytes) -> None:
        """Runs one command in its turn, and replies with what that gives."""
        asked: Command = pickle.loads(command)

        def reply(executor: Executor) -> None:
            try:
                port.send(asked.run(executor))
            except BaseException as error:
                port.send(executor.explain(asked, error))

        self._executor(stream).queue.put([_Callback(reply)])

    @endpoint(explicit_response_port=True)
    def drain(self, port: Port[None]) -> None:
        """Replies once every stream has run all that it has been given so far."""
        executors, lock = set(self._executors.values()), threading.Lock()

        def reached(executor: Executor) -> None:
            with lock:
                executors.discard(executor)
                if not executors:
                    port.send(None)

        for executor in list(executors) or [self._executor(0)]:
            executor.queue.put([_Callback(reached)])

    @endpoint
    def deliver(self, slot: Slot, content: Any) -> None:
        self._transport.accept(slot, content, None)

    @endpoint
    def cancel(self, key: int) -> None:
        self._rendezvous.put((key, "cancelled"), None)

    @endpoint(explicit_response_port=True)
    def deliver_buffer(self, port: Port[None], slot: Slot, content: Any) -> None:
        self._transport.accept(slot, content, port)

    @endpoint(explicit_response_port=True)
    def watch(self, port: Port[None], number: int) -> None:
        """Replies only if this worker has missed that command. Its death ends the call too."""
        self._answer_watch(port, number)

    def _answer_watch(self, port: Port[None], number: int) -> None:
        if self._rendezvous.first is None:
            self._early_watches.append((port, number))
        elif number < self._rendezvous.first:
            port.send(None)

    def _executor(self, stream: int) -> Executor:
        if stream not in self._executors:
            self._executors[stream] = Executor(self._store, is_main=stream == 0)
        return self._executors[stream]

    def __cleanup__(self, exception: BaseException | None) -> None:
        for executor in self._executors.values():
            executor.queue.put(None)
        self._transport.close()
        self._store.values.clear()


class _Callback(Command):
    def __init__(self, action: Callable[[Executor], None]) -> None:
        self._action = action

    def run(self, executor: Executor) -> None:
        self._action(executor)
