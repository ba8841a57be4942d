"""Groups of `roost.torchft` in threads of the test's own process."""

import concurrent.futures
from datetime import timedelta

import torch

from roost import torchft
from roost.torchft.coordination import LighthouseServer
from support import PATIENCE

LONG = timedelta(seconds=PATIENCE)


def together(*functions):
    pool = concurrent.futures.ThreadPoolExecutor(len(functions))
    try:
        futures = [pool.submit(function) for function in functions]
        for future in concurrent.futures.as_completed(futures, PATIENCE):
            future.result()
        return [future.result() for future in futures]
    finally:
        pool.shutdown(wait=False)


def each(function, *columns):
    return together(*(lambda row=row: function(*row) for row in zip(*columns, strict=True)))


class Cluster:
    def __init__(self, stack, min_replicas, **options):
        self._stack = stack
        options = {"heartbeat_timeout_ms": 60_000, **options}
        self.lighthouse = LighthouseServer("127.0.0.1:0", min_replicas, **options)
        self.address = self.lighthouse.address()
        stack.callback(self.lighthouse.shutdown)

    def manager(self, name, state=None, min_replica_size=1, **options):
        """`state` is a dict or a module."""
        load, save = None, None
        if isinstance(state, dict):
            load, save = state.update, state.copy
        elif state is not None:
            load, save = state.load_state_dict, state.state_dict
        options = {"lighthouse_addr": self.address, "quorum_timeout": LONG, **options}
        return torchft.Manager(None, load, save, min_replica_size, replica_id=name, **options)

    def managers(self, names, states=None, **options):
        made = [self.manager(n, states and states[i], **options) for i, n in enumerate(names)]
        self._stack.callback(each, torchft.Manager.shutdown, made)
        return made


def step(manager, value=1.0):
    """The mean of the groups' values, or None if the step is not committed."""
    manager.start_quorum()
    tensor = torch.tensor(float(value))
    manager.allreduce(tensor).wait()
    return tensor.item() if manager.should_commit() else None
