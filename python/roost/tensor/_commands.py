"""The commands that involve one worker alone. An operator is a tuple, and a drop is a number."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from roost.actor._pickling import unpack
from roost.tensor._errors import Site
from roost.tensor._lane import Command, Lane
from roost.tensor._team import Team


class Idle(Command):
    def run(self, lane: Lane) -> None:
        pass


class EndStream(Idle):
    pass


@dataclass
class Making(Command):
    site: Site
    made: int

    def makes(self) -> Sequence[int]:
        return (self.made,)


@dataclass
class Alias(Making):
    original: int

    def run(self, lane: Lane) -> None:
        lane.values[self.made] = lane.get(self.original).detach()


@dataclass
class Upload(Making):
    packed: bytes
    device: torch.device

    def run(self, lane: Lane) -> None:
        # A copy, whose storage can be resized and is aligned.
        lane.values[self.made] = unpack(self.packed).to(lane.device_for(self.device), copy=True)


@dataclass
class Coordinate(Making):
    team: Team
    labels: tuple[str, ...]

    def run(self, lane: Lane) -> None:
        position, value = self.team.position(lane.index_in(self.team)), 0
        for label in self.labels:
            value = value * self.team.sizes[self.team.axis(label)] + position[label]
        lane.values[self.made] = torch.tensor(value)


@dataclass
class Fetch(Command):
    numbers: list[int]

    def run(self, lane: Lane) -> list[torch.Tensor]:
        return [lane.get(number) for number in self.numbers]


@dataclass
class Signal(Command):
    """Lets another stream of this worker go on."""

    key: int
    is_on_gpu: bool

    def run(self, lane: Lane) -> None:
        try:
            if self.is_on_gpu:
                torch.cuda.current_stream(lane.device_for(torch.device("cuda"))).synchronize()
        finally:
            lane.post.put((self.key, "signal"), None)


@dataclass
class AwaitSignal(Command):
    key: int
    is_on_gpu: bool

    def run(self, lane: Lane) -> None:
        lane.post.take((self.key, "signal")).get()
        if self.is_on_gpu:
            lane.device_for(torch.device("cuda"))
