"""Keeps track of the processes of one launch of a job, for the supervision tree."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass
class Process:
    """The newest process that has had a role, such as that of one rank of one replica."""

    host: str
    pid: int
    restarts: int
    is_alive: bool = True


class Processes:
    def __init__(self) -> None:
        self.hosts: dict[str, Process] = {}
        self.lighthouse: Process | None = None
        self.trainers: dict[int, dict[int, Process]] = defaultdict(dict)  # By replica and rank.

    def on_started(self, event: Mapping[str, Any], replica: int | None) -> None:
        host, pid = str(event["host"]), int(event["pid"])

        def successor_of(earlier: Process | None) -> Process:
            return Process(host, pid, 0 if earlier is None else earlier.restarts + 1)

        if event["role"] == "lighthouse":
            self.lighthouse = successor_of(self.lighthouse)
        elif event["role"] == "host":
            # One machine may have several agents, which only their pids tell apart.
            self.hosts[f"{host} {pid}"] = Process(host, pid, 0)
        elif replica is not None:
            rank = int(event["rank"])
            self.trainers[replica][rank] = successor_of(self.trainers[replica].get(rank))

    def on_fault(self, fault: Mapping[str, Any], replica: int | None) -> None:
        victims = [] if replica is None else list(self.trainers[replica].values())
        if fault.get("role") == "host":
            victims += [agent for agent in self.hosts.values() if agent.host == fault.get("host")]
        elif fault.get("role") == "lighthouse" and self.lighthouse is not None:
            victims.append(self.lighthouse)
        for victim in victims:
            victim.is_alive = False
