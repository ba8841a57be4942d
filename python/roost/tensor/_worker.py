"""The actor that holds a controller's tensors on one proc. It passes work on, and never waits."""

from __future__ import annotations

import functools
import pickle
import threading
from collections.abc import Callable
from typing import Any

from roost.actor import Actor, Port, ProcMesh, context, endpoint
from roost.actor._runtime import process
from roost.tensor._commands import EndStream
from roost.tensor._lane import Command, Lane, Store
from roost.tensor._parcels import Courier
from roost.tensor._post import Slot, post_of
from roost.tensor._team import Crew, Peer


class Worker(Actor):
    def __init__(self, controller: ProcMesh) -> None:
        instance, rank = context().actor_instance, process().core.rank
        crew = Crew(instance.proc_mesh._procs, instance._mailbox)
        self._post = post_of(crew.mailbox)
        self._courier = Courier(Peer(crew, rank), self._post)
        self._store = Store(
            self._courier, self._post, f"rank {rank} of {instance.proc_mesh._name!r}"
        )
        self._lanes: dict[int, Lane] = {}
        self._early_watches: list[tuple[Port[None], int]] = []
        controller._run(functools.partial(_greet, crew, rank))

    @endpoint
    def run(self, first_number: int, batch: bytes) -> None:
        if self._post.first is None:
            for parcel in self._post.begin_at(first_number):
                parcel.receipt()
            while self._early_watches:
                self._judge_watch(*self._early_watches.pop())
        for stream, commands in pickle.loads(batch):
            (lane := self._lane(stream)).queue.put(commands)
            if type(commands[-1]) is EndStream:
                lane.queue.put(None)
                del self._lanes[stream]

    @endpoint(explicit_response_port=True)
    def answer(self, port: Port[Any], stream: int, command: bytes) -> None:
        self._lane(stream).queue.put([_Answer(port, pickle.loads(command))])

    @endpoint(explicit_response_port=True)
    def drain(self, port: Port[None]) -> None:
        lanes, lock = set(self._lanes.values()), threading.Lock()

        def reached(lane: Lane) -> None:
            with lock:
                lanes.discard(lane)
                if not lanes:
                    port.send(None)

        for lane in list(lanes) or [self._lane(0)]:
            lane.queue.put([_Then(reached)])

    @endpoint
    def deliver(self, slot: Slot, content: Any) -> None:
        self._courier.accept(slot, content, None)

    @endpoint
    def cancel(self, key: int) -> None:
        self._post.put((key, "cancelled"), None)

    @endpoint(explicit_response_port=True)
    def lend(self, port: Port[None], slot: Slot, content: Any) -> None:
        self._courier.accept(slot, content, port)

    @endpoint(explicit_response_port=True)
    def watch(self, port: Port[None], number: int) -> None:
        """Answers only if this worker has missed that command. Its death answers too."""
        self._judge_watch(port, number)

    def _judge_watch(self, port: Port[None], number: int) -> None:
        if self._post.first is None:
            self._early_watches.append((port, number))
        elif number < self._post.first:
            port.send(None)

    def _lane(self, stream: int) -> Lane:
        if stream not in self._lanes:
            self._lanes[stream] = Lane(self._store, is_main=stream == 0)
        return self._lanes[stream]

    def __cleanup__(self, exception: BaseException | None) -> None:
        for lane in self._lanes.values():
            lane.queue.put(None)
        self._courier.close()
        self._store.values.clear()


def _greet(crew: Crew, rank: int) -> None:
    from roost.tensor._places import greet  # In the controller, which spawns workers.

    greet(crew, rank)


class _Then(Command):
    def __init__(self, action: Callable[[Lane], None]) -> None:
        self._action = action

    def run(self, lane: Lane) -> None:
        self._action(lane)


class _Answer(Command):
    def __init__(self, port: Port[Any], command: Command) -> None:
        self._port = port
        self._command = command

    def run(self, lane: Lane) -> None:
        try:
            self._port.send(self._command.run(lane))
        except BaseException as error:
            self._port.send(lane.explain(self._command, error))
