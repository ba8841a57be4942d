"""The commands that involve one worker alone.

The two most frequent have no class: an operator is a tuple, and freeing a value is its number.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from roost.actor._serialization.bodies import unpack
from roost.tensor._errors import CallSite
from roost.tensor._groups import WorkerGroup
from roost.tensor._workers.executor import Command, Executor


class Idle(Command):
    """Does nothing. It only makes a batch go to a worker."""

    def run(self, executor: Executor) -> None:
        pass


class EndStream(Idle):
    """Ends the stream's thread."""


@dataclass
class Producer(Command):
    """A command that makes one value."""

    call_site: CallSite
    made: int

    def makes(self) -> Sequence[int]:
        return (self.made,)


@dataclass
class Alias(Producer):
    original: int

    def run(self, executor: Executor) -> None:
        executor.values[self.made] = executor.get(self.original).detach()


@dataclass
class Upload(Producer):
    packed: bytes
    device: torch.device

    def run(self, executor: Executor) -> None:
        # A copy, whose storage can be resized and is aligned.
        executor.values[self.made] = unpack(self.packed).to(
            executor.device_for(self.device), copy=True
        )


@dataclass
class Coordinate(Producer):
    """Makes a scalar of this worker's position along some dimensions."""

    group: WorkerGroup
    labels: tuple[str, ...]

    def run(self, executor: Executor) -> None:
        position, value = self.group.position(executor.index_in(self.group)), 0
        for label in self.labels:
            value = value * self.group.sizes[self.group.axis(label)] + position[label]
        executor.values[self.made] = torch.tensor(value)


@dataclass
class Fetch(Command):
    numbers: list[int]

    def run(self, executor: Executor) -> list[torch.Tensor]:
        return [executor.get(number) for number in self.numbers]


@dataclass
class Signal(Command):
    """Lets another stream of this worker go on."""

    key: int
    is_on_gpu: bool

    def run(self, executor: Executor) -> None:
        try:
            if self.is_on_gpu:
                torch.cuda.current_stream(executor.device_for(torch.device("cuda"))).synchronize()
        finally:
            executor.rendezvous.put((self.key, "signal"), None)


@dataclass
class AwaitSignal(Command):
    key: int
    is_on_gpu: bool

    def run(self, executor: Executor) -> None:
        executor.rendezvous.take((self.key, "signal")).get()
        if self.is_on_gpu:
            executor.device_for(torch.device("cuda"))
