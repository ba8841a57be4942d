"""Keeps Roost's own classes in each place of a checkpoint that holds a pickle."""

import sys

import torch

import roost.ft


class Stream:
    def __init__(self, key):
        self.state = {"key": key}

    def __iter__(self):
        while True:
            yield self.state["key"].slots

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


model, kept = torch.nn.Linear(1, 1), {}
checkpoints = roost.ft.Checkpoints("checkpoints", every=1, keep=1, any_platform=True)
replica = roost.ft.Replica(model, {"kept": kept}, shares=1, streams=Stream, checkpoints=checkpoints)
print(replica.completed, replica.once(lambda: roost.ft.LocalSGD(int(sys.argv[1]))).every)
for step in replica.steps(int(sys.argv[1])):
    for share in step.shares():
        share.backward(model(torch.ones(1)).sum() * share.batch)
    kept[step.number] = [roost.ft.DiLoCo(every=step.number), checkpoints, share.key]
print(*(type(each).__name__ for each in kept[1]))
