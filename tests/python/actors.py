"""Actors that several test files use."""

import inspect

from roost.actor import Actor, endpoint


class Worker(Actor):
    def __init__(self, start=0):
        self.seen = [start]

    @endpoint
    def add(self, value):
        self.seen.append(value)
        return sum(self.seen)

    @endpoint
    def history(self):
        return self.seen

    @endpoint
    def run(self, function, *args):
        return function(*args)


class AsyncWorker(Actor):
    @endpoint
    async def run(self, function, *args):
        result = function(*args)
        return await result if inspect.isawaitable(result) else result


def throw(error):
    raise error
