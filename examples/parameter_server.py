"""Async actors: workers meet at a concurrent endpoint, which averages their gradients."""

import asyncio

from roost.actor import Actor, concurrent_endpoint, current_rank, endpoint, this_host, this_proc

WORKERS = 4


class Server(Actor):
    def __init__(self) -> None:
        self.slope = 0.0
        self.gradients: list[float] = []
        self.updated = asyncio.Event()

    @concurrent_endpoint
    async def exchange(self, gradient: float) -> float:
        """Returns the new slope once every worker has called."""
        self.gradients.append(gradient)
        if len(self.gradients) < WORKERS:
            await self.updated.wait()
        else:
            self.slope -= 0.05 * sum(self.gradients) / WORKERS
            self.updated.set()
            self.gradients, self.updated = [], asyncio.Event()
        return self.slope


class Worker(Actor):
    @endpoint
    async def fit(self, server: Server, steps: int) -> float:
        x, slope = current_rank().rank + 1, 0.0
        for _ in range(steps):
            slope = await server.exchange.call_one(2 * x * (slope * x - 3 * x))
        return slope


async def main() -> None:
    server = this_proc().spawn("server", Server)
    async with this_host().spawn_procs({"workers": WORKERS}) as procs:
        slopes = await procs.spawn("workers", Worker).fit.call(server, steps=50)
    print("learned slope:", round(slopes.item(workers=0), 3))


asyncio.run(main())
