"""A pool of workers that replaces itself when one of them dies.

python examples/supervised_workers.py
"""

import os

from roost.actor import (
    Actor,
    MeshFailure,
    SupervisionError,
    current_rank,
    endpoint,
    this_host,
    this_proc,
)


class Worker(Actor):
    @endpoint
    def square(self) -> int:
        return current_rank().rank ** 2

    @endpoint
    def crash(self) -> None:
        os._exit(1)


class Pool(Actor):
    def __init__(self) -> None:
        self.start()

    def start(self) -> None:
        self.procs = this_host().spawn_procs({"workers": 4})
        self.workers = self.procs.spawn("workers", Worker)

    @endpoint
    def squares(self) -> list[int]:
        return list(self.workers.square.call().get().values())

    @endpoint
    def break_one(self) -> None:
        try:
            self.workers.slice(workers=2).crash.call_one().get()
        except SupervisionError:
            return

    def __supervise__(self, failure: MeshFailure) -> bool:
        print(failure.report())
        self.procs.stop()
        self.start()
        return True


pool = this_proc().spawn("pool", Pool)
print(pool.squares.call_one().get())
pool.break_one.call_one().get()
print(pool.squares.call_one().get())
