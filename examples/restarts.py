"""A restart policy: the rank that dies comes back, and the old reference reaches it."""

import os

from roost.actor import Actor, Restart, SupervisionError, endpoint, this_host


class Stepper(Actor):
    def __init__(self) -> None:
        self.steps = 0

    @endpoint
    def step(self) -> int:
        self.steps += 1
        return self.steps

    @endpoint
    def crash(self) -> None:
        os._exit(1)


procs = this_host().spawn_procs({"workers": 3}, restart=Restart("rank", budget=5))
steppers = procs.spawn("steppers", Stepper)
steppers.step.call().get()
steppers.step.call().get()
try:
    steppers.slice(workers=1).crash.call_one().get()
except SupervisionError as error:
    print(error)

# This call waits for the restart. Rank 1 begins from its constructor again.
print("steps taken by each rank:", list(steppers.step.call().get().values()))
