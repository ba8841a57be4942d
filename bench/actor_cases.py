"""Measures one actor runtime. bench/actors.py runs it for each.

Every runtime gets the same cases, each through its own usual interface.
"""

from __future__ import annotations

import asyncio
import importlib
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from figures import Figure, hand_over, timed

now = time.perf_counter

PIPELINED = 5000
TENSOR_BYTES = 64 << 20


class Methods:
    """What the actors do."""

    def echo(self, value: Any) -> Any:
        return value

    def touch(self, tensor: Any) -> int:
        return int(tensor[::4096].sum())  # A byte of each page, so that all must have arrived.

    def pid(self) -> int:
        return os.getpid()

    def hold(self, size: int) -> None:
        self.ballast = b"x" * size

    def nap(self) -> None:
        time.sleep(600)


class AsyncMethods:
    async def echo(self, value: Any) -> Any:
        return value


class Runtime(Protocol):
    def spawn(self, count: int, methods: type = Methods) -> Any: ...
    def member(self, group: Any, rank: int) -> Any: ...
    def method(self, actor: Any, name: str) -> Callable[..., Any]: ...
    def get(self, future: Any) -> Any: ...
    def get_all(self, futures: list[Any]) -> Any: ...
    def call_all(self, group: Any, name: str, *args: Any) -> list[Any]: ...


class Meshes:
    """Roost, or Monarch."""

    def __init__(self, package: str) -> None:
        self.api: Any = importlib.import_module(f"{package}.actor")
        vars(self.api)["unhandled_fault_hook"] = lambda failure: None
        self.api.this_host()

    def actor_class(self, methods: type = Methods) -> type:
        public = {name: each for name, each in vars(methods).items() if name[0] != "_"}
        endpoints = {name: self.api.endpoint(each) for name, each in public.items()}
        return type("Subject", (self.api.Actor,), endpoints)

    def spawn(self, count: int, methods: type = Methods) -> Any:
        procs = self.api.this_host().spawn_procs({"n": count})
        return procs.spawn("subject", self.actor_class(methods))

    def member(self, group: Any, rank: int) -> Any:
        return group.slice(n=rank)

    def method(self, actor: Any, name: str) -> Callable[..., Any]:
        return getattr(actor, name).call_one  # type: ignore[no-any-return]

    def get(self, future: Any) -> Any:
        return future.get()

    def get_all(self, futures: list[Any]) -> Any:
        return [future.get() for future in futures]

    def call_all(self, group: Any, name: str, *args: Any) -> list[Any]:
        return list(getattr(group, name).call(*args).get().values())


class Ray:
    def __init__(self) -> None:
        self.ray: Any = importlib.import_module("ray")
        self.ray.init(include_dashboard=False, _node_ip_address="127.0.0.1", log_to_driver=False)

    def spawn(self, count: int, methods: type = Methods) -> Any:
        cls = self.ray.remote(num_cpus=0)(methods)
        return [cls.remote() for _ in range(count)]

    def member(self, group: Any, rank: int) -> Any:
        return group[rank]

    def method(self, actor: Any, name: str) -> Callable[..., Any]:
        return getattr(actor, name).remote  # type: ignore[no-any-return]

    def get(self, future: Any) -> Any:
        return self.ray.get(future)

    get_all = get

    def call_all(self, group: Any, name: str, *args: Any) -> list[Any]:
        return list(self.ray.get([getattr(actor, name).remote(*args) for actor in group]))


def proportional_mib(pid: int) -> float:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return int(next(line for line in lines if line.startswith("Pss:")).split()[1]) / 1024


def cpu_seconds(pid: int) -> float:
    tasks = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9


def seconds_to_notice_kill(runtime: Runtime, ballast: int) -> float:
    actor = runtime.member(runtime.spawn(1), 0)
    pid = runtime.get(runtime.method(actor, "pid")())
    runtime.get(runtime.method(actor, "hold")(ballast))
    pending = runtime.method(actor, "nap")()
    time.sleep(0.5)
    start = now()
    os.kill(pid, signal.SIGKILL)
    try:
        runtime.get(pending)
    except Exception:
        return now() - start
    raise AssertionError("the call returned")


async def timed_awaits(send: Callable[..., Any], rounds: int) -> Figure:
    times = []
    for _ in range(rounds):
        start = now()
        await send(1)
        times.append(now() - start)
    return Figure(times)


def small_arrays(torch: Any) -> dict[str, Any]:
    many = {f"layer.{index}": torch.ones(256) for index in range(300)}
    return {
        "small_tensor": torch.ones(1024),
        "small_array": torch.ones(1024).numpy(),
        "many_tensors": many,
        "many_arrays": {name: each.numpy() for name, each in many.items()},
    }


def measure(runtime: Runtime, only_spawn: bool) -> dict[str, Figure]:
    figures = {}
    # First, so that nothing is warm.
    start = now()
    group = runtime.spawn(16)
    pids = runtime.call_all(group, "pid")
    figures["spawn"] = Figure([now() - start])
    if only_spawn:
        return figures
    time.sleep(3)
    before = sum(map(cpu_seconds, pids))
    time.sleep(3)
    figures["idle_cpu"] = Figure([(sum(map(cpu_seconds, pids)) - before) / 3 / 16])
    figures["idle_memory"] = Figure(map(proportional_mib, pids))
    figures["call_16"] = timed(lambda: runtime.call_all(group, "echo", 1), 500)

    one = runtime.member(group, 0)
    echo, touch, get = runtime.method(one, "echo"), runtime.method(one, "touch"), runtime.get
    figures["round_trip"] = timed(lambda: get(echo(1)), 5000)
    async_echo = runtime.method(runtime.member(runtime.spawn(1, AsyncMethods), 0), "echo")
    figures["awaited"] = asyncio.run(timed_awaits(async_echo, 2000))
    batch = timed(lambda: runtime.get_all([echo(1) for _ in range(PIPELINED)]), 3)
    figures["pipelined"] = batch.per(PIPELINED)

    # Both forms, because Ray shares arrays and copies tensors.
    torch = importlib.import_module("torch")
    tensor = torch.ones(TENSOR_BYTES, dtype=torch.uint8)
    arrays = small_arrays(torch)
    for name, value in arrays.items():
        figures[name] = timed(lambda: get(echo(value)), 200)  # noqa: B023
    many = arrays["many_tensors"]
    figures["clones"] = timed(lambda: [each.clone().clone() for each in many.values()], 200)
    figures["tensor"] = timed(lambda: get(touch(tensor)), 9)
    figures["array"] = timed(lambda: get(touch(tensor.numpy())), 9)
    for name, ballast in (("kill_idle", 0), ("kill_large", 1 << 30)):
        figures[name] = Figure(seconds_to_notice_kill(runtime, ballast) for _ in range(5))
    return figures


if __name__ == "__main__":
    name, *options = sys.argv[1:]
    hand_over(measure(Ray() if name == "ray" else Meshes(name), "--only-spawn" in options))
