"""What a script defines and imports works in its actors, although no proc runs the script."""

import pytest

from support import Command

LIBRARY = """
import threading
MISSING, settings, client, late = object(), {"rate": 1}, {"lock": threading.Lock()}, None
class _Renamed: pass
Renamed = _Renamed
del _Renamed
def owns(*values): return [a is b for a, b in zip(values, (MISSING, client, Renamed))]
"""
IMPORTS = """
import dataclasses, functools, pickle, threading, typing
from os import environ
from random import random
import numpy, safetensors.numpy
from numpy.random import rand
from safetensors import safe_open
import library
from library import MISSING, Renamed, client as alias, owns, settings
from roost.actor import Actor, endpoint, this_host

@functools.cache
def fibonacci(n): return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

@dataclasses.dataclass
class Config:
    size: typing.NewType("Size", int)
    @functools.cached_property
    def area(self): return self.size ** 2

class Runner(Actor):
    @endpoint
    def run(self, function): return function()

runners = this_host().spawn_procs({"n": 2}, env={"WHERE": "proc"}).spawn("runners", Runner)
def run(function): return runners.run.call(function).get().values()

safetensors.numpy.save_file({"bias": numpy.ones(3)}, "model")
assert run(lambda: safe_open("model", "numpy").keys()) == [["bias"]] * 2
settings["rate"] = 2
assert run(lambda: (owns(MISSING, alias, Renamed), settings)) == [([True] * 3, {"rate": 2})] * 2
assert run(lambda: environ.get("WHERE")) == ["proc"] * 2
assert len({*run(lambda: random()), *run(lambda: rand())}) == 4
assert run(lambda: (fibonacci(80), Config(3).area)) == [(fibonacci(80), 9)] * 2
assert pickle.loads(run(lambda: pickle.dumps(Config(3)))[0]) == Config(3)

own, library.late = threading.Lock(), threading.Lock()
from library import late
for function in (lambda: own, lambda: late):
    try:
        run(function)
    except Exception as error:
        print(str(error).splitlines()[-1])
"""


def test_imports_that_cannot_be_copied_travel_by_name(tmp_path):
    (tmp_path / "library.py").write_text(LIBRARY)
    (tmp_path / "script.py").write_text(IMPORTS)
    with Command(tmp_path, "script.py") as command:
        own, late = command.finish().stdout.splitlines()
    assert "<lambda> uses the global 'own'; make that in the actor" in own
    assert "to import library does not make that lock" in late


POOLS = """
import concurrent.futures, dataclasses, multiprocessing, sys, threading
from roost.actor import Actor, endpoint, this_host

OFFSET, LOCK = 0, None
context = multiprocessing.get_context(sys.argv[1])

@dataclasses.dataclass
class Box:
    value: int
    scale = 1

def prepare(offset):
    global OFFSET
    OFFSET, Box.scale = offset, 10

def shift(box): return Box(box.value * box.scale + OFFSET)
def locked(): return LOCK.locked()

class Worker(Actor):
    def __init__(self):
        self.pool = context.Pool(1)

    @endpoint
    def shifted(self):
        with concurrent.futures.ProcessPoolExecutor(1, context, prepare, (5,)) as pool:
            boxes = list(pool.map(shift, [Box(1), Box(2)]))
        return boxes, Box.scale, OFFSET

    @endpoint
    def apply(self, function):
        return self.pool.apply(function)

    @endpoint
    def inherit(self):
        global LOCK
        LOCK = threading.Lock()
        with context.Pool(1) as pool:
            return pool.apply(locked)

worker = this_host().spawn_procs().spawn("worker", Worker)
assert worker.shifted.call_one().get() == ([Box(15), Box(25)], 1, 0)
for OFFSET in (1, 2):  # These come after the pool's start.
    assert worker.apply.call_one(lambda: Box(OFFSET)).get() == Box(OFFSET)
if sys.argv[1] == "fork":
    assert this_host().spawn_procs().spawn("heir", Worker).inherit.call_one().get() is False
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_process_pools_take_the_functions_and_classes_of_the_script(tmp_path, method):
    (tmp_path / "script.py").write_text(POOLS)
    with Command(tmp_path, "script.py", method) as command:
        assert command.finish().stderr == ""
