"""A cast to 8, 32 and 128 host agents over TCP, against bare sockets, and the controller's memory.

Every agent and proc runs on this machine, so they take turns on its cores.
"""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil
from figures import timed

from roost import _core
from roost._common.tokens import read_token, write_token
from roost.actor import Actor, attach_to_workers, endpoint
from roost.actor._runtime import process
from roost.actor._workers import listen

_ROUNDS = 200


class Echo(Actor):
    @endpoint
    def echo(self, value: int) -> int:
        return value


@contextlib.contextmanager
def workers(count: int, token_file: Path) -> Iterator[list[str]]:
    token = _core.Token(read_token(token_file))
    agents = [listen("tcp://127.0.0.1:0", token) for _ in range(count)]
    try:
        yield [agent.address for agent in agents]
    finally:
        for agent in agents:
            agent.stop()


def bare_round(count: int) -> float:
    """One byte to each of as many processes over TCP, and back."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        children, links = [], []
        for _ in range(count):
            links.append(socket.create_connection(server.getsockname()))
            with server.accept()[0] as far:
                actions = [(os.POSIX_SPAWN_DUP2, far.fileno(), stream) for stream in (0, 1)]
                children.append(os.posix_spawnp("cat", ["cat"], {}, file_actions=actions))

    def exchange() -> None:
        for link in links:
            link.send(b"x")
        for link in links:
            link.recv(1)

    seconds = timed(exchange, _ROUNDS)
    for link, child in zip(links, children, strict=True):
        link.close()
        os.waitpid(child, 0)
    return seconds


def measure(count: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        write_token(token_file := Path(folder, "token"))
        with workers(count, token_file) as addresses:
            hosts = attach_to_workers(workers=addresses, token_file=token_file)
            group = hosts.spawn_procs().spawn("echo", Echo)
            group.echo.call(0).get()
            seconds = timed(lambda: group.echo.call(1).get(), _ROUNDS)
            agent = process().agent
            assert agent is not None
            sizes = [psutil.Process(pid).memory_info().rss / 2**20 for pid in (None, agent.pid)]
            floor = bare_round(count)
            hosts.stop().get()
    return (
        f"| {count} | {seconds.shown('ms')} | {seconds / count * 1e6:.0f} µs | "
        f"{seconds / floor:.1f} | {sizes[0]:.1f} MiB | {sizes[1]:.1f} MiB |"
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        print(measure(int(sys.argv[1])), flush=True)
    else:
        print("| hosts | a call to all | per host | times bare sockets | controller | its agent |")
        print("|---|---|---|---|---|---|", flush=True)
        for size in (8, 32, 128):  # Each in a controller of its own, for the memory.
            os.spawnv(os.P_WAIT, sys.executable, [sys.executable, __file__, str(size)])
