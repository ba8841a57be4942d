"""Each rank of one replica of two tries ways to be parallel, and prints what came of each."""

import copy
import gc
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.nn.functional import all_reduce, all_to_all_single
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import roost.ft

dist.init_process_group("gloo")
RANK, MESH = dist.get_rank(), init_device_mesh("cpu", (2,))
ALONE = [dist.new_group([rank]) for rank in range(2)][RANK]


def batch(rank):
    return torch.randn(4, 4, generator=torch.Generator().manual_seed(rank))


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))


def assert_gradients(model, loss_of, expected, data_group=MESH):
    """`expected` has, for each parameter, one with the gradient of the whole."""
    replica = roost.ft.Replica(model, shares=1, data_group=data_group)
    for share in next(replica.steps()).shares():
        share.backward(loss_of(batch(share.key.data_rank)))
    for ours, theirs in zip(model.parameters(), expected, strict=True):
        gradient = ours.grad.full_tensor() if isinstance(ours, DTensor) else ours.grad
        torch.testing.assert_close(gradient, theirs.grad)


def fsdp1():
    model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"))
    roost.ft.Replica(model, shares=1, data_group=MESH)


def tensor_parallel(data_group):
    plain = copy.deepcopy(model := network())
    parallelize_module(model, MESH, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    plain(batch(0)).square().mean().backward()
    assert_gradients(model, lambda x: model(x).square().mean(), plain.parameters(), data_group)


def experts(marked_by):
    trunk, both = nn.Linear(4, 4), nn.Parameter(torch.randn(2, 4, 4))
    plain = copy.deepcopy(trunk)
    for rank in range(2):
        (plain(batch(rank)).view(2, 2, 4) @ both).square().mean().div(2).backward()
    own = nn.Parameter(both[RANK].detach().clone())
    expected = own.detach()
    expected.grad = both.grad[RANK]
    if marked_by == "mesh":
        own, expected = nn.Parameter(distribute_tensor(both.detach(), MESH, [Shard(0)])), both
    model = nn.ModuleDict({"trunk": trunk})
    model.register_parameter(f"expert{RANK}" if marked_by == "name" else "expert", own)
    if marked_by == "list":
        model._ddp_params_and_buffers_to_ignore = ["expert"]
    if marked_by == "attribute":
        own.allreduce = False

    def loss_of(inputs):
        rows = all_to_all_single(torch.empty(4, 4), trunk(inputs))
        rows = rows @ (own.to_local()[0] if marked_by == "mesh" else own)
        return all_to_all_single(torch.empty(4, 4), rows).square().mean()

    assert_gradients(model, loss_of, [expected, *plain.parameters()])


def shards_by_hand():
    model = nn.ParameterDict({"shard": torch.randn(2, 4, 4)[RANK]})
    assert_gradients(model, lambda inputs: all_reduce(inputs @ model.shard).sum(), [])


def seeded_differently():
    plain = network().double()
    for rank in range(2):
        plain(batch(rank).double()).square().mean().div(2).backward()
    torch.manual_seed(RANK)
    model = network().double()
    assert_gradients(model, lambda x: model(x.double()).square().mean(), plain.parameters())


def zero():
    def train(folder, total):
        torch.manual_seed(0)
        optimizer = ZeroRedundancyOptimizer((model := network()).parameters(), torch.optim.Adam)
        options = {"data_group": MESH, "checkpoints": roost.ft.Checkpoints(folder)}
        replica = roost.ft.Replica(model, {"optimizer": optimizer}, shares=1, **options)
        for step in replica.steps(total):
            for share in step.shares():
                share.backward(model(batch(RANK)).square().mean())
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 2
        replica._loop._loader._checkpointer.finish()  # As the end of the process would.
        replica._loop._loader._checkpointer.release()
        dist.barrier()
        return model.state_dict()

    train("broken", 2)
    torch.testing.assert_close(train("broken", 4), train("whole", 4), rtol=0, atol=0)


for statement in sys.argv[1:]:
    torch.manual_seed(0)
    try:
        exec(statement)
        outcome = "right"
    except Exception as error:
        outcome = str(error).replace("\n", " ")
    print(f"{statement}: {outcome}")
    gc.collect()
    dist.barrier()
dist.destroy_process_group()
