"""A read of 256 MiB from another process, against the machine's floors and Monarch's RDMABuffer.

Usage: buffers.py PEERS_PYTHON. Run it on a machine that does nothing else, in a network namespace.
"""

from __future__ import annotations

import ctypes
import importlib
import os
import signal
import socket
import subprocess
import sys
import warnings
from typing import Any

from actor_cases import median_seconds

SIZE = 256 << 20
ROUNDS = 15


def touched() -> bytearray:
    return bytearray(b"x") * SIZE


def bare_same_host() -> float:
    source, target = touched(), touched()
    here, there = (
        (ctypes.c_size_t * 2)(ctypes.addressof(ctypes.c_char.from_buffer(each)), SIZE)
        for each in (target, source)
    )
    if (child := os.fork()) == 0:
        signal.pause()
    read = ctypes.CDLL(None).process_vm_readv
    one = ctypes.c_ulong(1)

    def copy() -> None:
        assert read(child, here, one, there, one, ctypes.c_ulong(0)) == SIZE

    try:
        return median_seconds(copy, ROUNDS)
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def bare_socket() -> float:
    with socket.create_server(("127.0.0.1", 0)) as server:
        if (child := os.fork()) == 0:
            source, link = touched(), server.accept()[0]
            while link.recv(1):
                link.sendall(source)
            os._exit(0)
        target, link = touched(), socket.create_connection(server.getsockname())

    def copy() -> None:
        link.send(b"?")
        assert link.recv_into(target, SIZE, socket.MSG_WAITALL) == SIZE

    with link:
        seconds = median_seconds(copy, ROUNDS)
    os.waitpid(child, 0)
    return seconds


def with_buffers(package: str) -> float:
    api: Any = importlib.import_module(f"{package}.actor")

    class Side(api.Actor):  # type: ignore[misc]
        def __init__(self) -> None:
            warnings.simplefilter("ignore")
            self.memory = memoryview(touched())

        @api.endpoint  # type: ignore[untyped-decorator]
        def share(self) -> Any:
            self.memory[-1] = 7
            return importlib.import_module(f"{package}.rdma").RDMABuffer(self.memory)

        @api.endpoint  # type: ignore[untyped-decorator]
        def read(self, buffer: Any) -> int:
            buffer.read_into(self.memory).get()
            return self.memory[-1]

    sides = api.this_host().spawn_procs({"n": 2}).spawn("sides", Side)
    buffer, reader = sides.slice(n=0).share.call_one().get(), sides.slice(n=1)
    assert reader.read.call_one(buffer).get() == 7
    return median_seconds(lambda: reader.read.call_one(buffer).get(), ROUNDS)


def measure(python: str, package: str, **variables: str) -> float:
    command = [python, __file__, "--case", package]
    output = subprocess.check_output(command, env=os.environ | variables, text=True)
    return float(next(line for line in output.splitlines() if line.startswith("took "))[5:])


def main(peers_python: str) -> None:
    monarch = measure(peers_python, "monarch", OTEL_SDK_DISABLED="true")
    print("| path | Roost | floor | floor / Roost | Monarch | Monarch / Roost |")
    print("|---|---|---|---|---|---|")
    for name, shares, bare in (("same host", "1", bare_same_host), ("TCP", "0", bare_socket)):
        ours = measure(sys.executable, "roost", ROOST_SHARED_MEMORY=shares, ROOST_NIC="off")
        floor = bare()
        print(
            f"| {name} | {ours * 1e3:.1f} ms | {floor * 1e3:.1f} ms | {floor / ours:.0%} | "
            f"{monarch * 1e3:.0f} ms | {monarch / ours:.1f} |"
        )


if __name__ == "__main__":
    if sys.argv[1] == "--case":
        print("took", with_buffers(sys.argv[2]), flush=True)
    else:
        main(sys.argv[1])
