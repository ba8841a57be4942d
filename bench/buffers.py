"""A read of 256 MiB from another process, against the machine's floors and Monarch's RDMABuffer.

Usage: buffers.py PEERS_PYTHON. Run it on a machine that does nothing else, in a network namespace.
"""

from __future__ import annotations

import ctypes
import importlib
import os
import socket
import sys
import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from figures import Figure, hand_over, in_turns, measured_by, packed, unpacked

SIZE = 256 << 20
ROUNDS = 15


def touched() -> bytearray:
    return bytearray(b"x") * SIZE


def address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def time_reads(package: str, ways: list[str]) -> dict[str, Figure]:
    """All ways take turns on the same two memories, since their pages' layout sways the time."""
    api: Any = importlib.import_module(f"{package}.actor")

    class Side(api.Actor):  # type: ignore[misc]
        def __init__(self) -> None:
            warnings.simplefilter("ignore")
            self.memory = memoryview(touched())

        @api.endpoint  # type: ignore[untyped-decorator]
        def share(self) -> Any:
            self.memory[-1] = 7
            server = socket.create_server(("127.0.0.1", 0))

            def serve() -> None:
                link = server.accept()[0]
                while link.recv(1):
                    link.sendall(self.memory)

            threading.Thread(target=serve, daemon=True).start()
            buffer = importlib.import_module(f"{package}.rdma").RDMABuffer(self.memory)
            return buffer, os.getpid(), address_of(self.memory), server.getsockname()

        @api.endpoint  # type: ignore[untyped-decorator]
        def read(self, buffer: Any, pid: int, address: int, port: Any) -> dict[str, list[float]]:
            link, one = socket.create_connection(port), ctypes.c_ulong(1)
            here, there = (
                (ctypes.c_size_t * 2)(at, SIZE) for at in (address_of(self.memory), address)
            )
            read_directly = ctypes.CDLL(None).process_vm_readv
            actions: dict[str, Callable[[], object]] = {
                "buffer": lambda: buffer.read_into(self.memory).get(),
                "same host": lambda: read_directly(pid, here, one, there, one, ctypes.c_ulong(0)),
                "TCP": lambda: (
                    link.send(b"?") and link.recv_into(self.memory, 0, socket.MSG_WAITALL)
                ),
            }

            def checked(way: str) -> None:
                self.memory[-1] = 0
                actions[way]()
                assert self.memory[-1] == 7

            return packed(in_turns({way: partial(checked, way) for way in ways}, ROUNDS))

    sides = api.this_host().spawn_procs({"n": 2}).spawn("sides", Side)
    shared = sides.slice(n=0).share.call_one().get()
    return unpacked(sides.slice(n=1).read.call_one(*shared).get())


def measure(python: str, package: str, *floors: str, **variables: str) -> dict[str, Figure]:
    return measured_by(python, __file__, "--case", package, "buffer", *floors, **variables)


def main(peers_python: str) -> None:
    monarch = measure(peers_python, "monarch")["buffer"]
    print("| path | Roost | floor | floor / Roost | Monarch | Monarch / Roost |")
    print("|---|---|---|---|---|---|")
    for path, shares in (("same host", "1"), ("TCP", "0")):
        took = measure(sys.executable, "roost", path, ROOST_SHARED_MEMORY=shares, ROOST_NIC="off")
        ours, floor = took["buffer"], took[path]
        print(
            f"| {path} | {ours.shown('ms')} | {floor.shown('ms')} | {floor / ours:.0%} | "
            f"{monarch.shown('ms')} | {monarch / ours:.1f} |"
        )


if __name__ == "__main__":
    if sys.argv[1] == "--case":
        hand_over(time_reads(sys.argv[2], sys.argv[3:]))
    else:
        main(sys.argv[1])
