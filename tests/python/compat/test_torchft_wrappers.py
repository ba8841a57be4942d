"""What `roost.torchft` builds on its Manager: DDP, LocalSGD, DiLoCo and process groups."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from roost import torchft
from roost._launch.torchrun import open_store
from roost.torchft.local_sgd import DiLoCo, LocalSGD
from torchft_groups import LONG, each, step, together

pytestmark = pytest.mark.usefixtures("torchft_settings")


def test_the_sampler_gives_every_rank_of_every_group_its_own_part():
    parts = [
        list(torchft.DistributedSampler(range(12), group, 3, rank, 2, shuffle=False))
        for group in range(3)
        for rank in range(2)
    ]
    assert parts == [[first, first + 6] for first in range(6)]


@pytest.mark.parametrize("has_views", [False, True])
def test_ddp_gives_all_groups_the_gradient_that_only_one_has(cluster, has_views):
    class Branches(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = torch.nn.ParameterList(torch.ones(1) for _ in range(3))

        def forward(self, index):
            return self.weights[index] * 2

    def run(manager, model, index):
        optimizer = torchft.Optimizer(manager, torch.optim.SGD(model.parameters(), lr=4))
        torch.optim.lr_scheduler.ConstantLR(optimizer, 0.5)
        ddp = torchft.DistributedDataParallel(manager, model, gradient_as_bucket_view=has_views)
        optimizer.zero_grad()
        ddp(index).sum().backward()
        optimizer.step()
        return [weight.item() for weight in model.weights], model.weights[2].grad

    models = [Branches(), Branches()]
    assert each(run, cluster(2).managers("ab", models), models, [0, 1]) == [([-1, -1, 1], None)] * 2


def scalars(count):
    return torch.nn.ModuleList(torch.nn.ParameterList([torch.ones(1)]) for _ in range(count))


def descend(model, optimizer, gradient, steps):
    for _ in range(steps):
        for weight in model.parameters():
            weight.grad = torch.full((1,), float(gradient))
        optimizer.step()
    return [weight.item() for weight in model.parameters()]


def test_local_sgd_averages_at_its_period_and_keeps_its_weights_on_failure(cluster):
    def run(manager, gradient):
        model = scalars(1)
        sgd = torch.optim.SGD(model.parameters(), lr=1)
        with LocalSGD(manager, model, sgd, sync_every=2):
            seen = [descend(model, sgd, gradient, 1) for _ in range(3)]
        return seen, descend(model, sgd, gradient, 2)

    results = each(run, cluster(2).managers("ab"), [1, 3])
    assert results == [([[0], [-3], [-4]], [-6]), ([[-2], [-3], [-6]], [-12])]
    (lonely,) = cluster(1).managers("a", min_replica_size=2)
    assert run(lonely, 1) == ([[0], [-1], [-2]], [-4])


def run_diloco(manager, gradient, *, periods=5, momentum=0, is_shared=False, **options):
    model = scalars(2)
    inner = torch.optim.SGD(model.parameters(), lr=1)
    parts = [model] if is_shared else model
    outers = [torch.optim.SGD(part.parameters(), lr=2, momentum=momentum) for part in parts]
    with DiLoCo(manager, list(model), inner, outers[0] if is_shared else outers, 6, **options):
        return [descend(model, inner, gradient, 3) for _ in range(periods)]


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize(
    ("delay", "expected"),
    [
        (0, [[-11, -5], [-17, -23], [-35, -29], [-41, -47], [-59, -53]]),
        (1, [[-7, -5], [-13, -19], [-27, -25], [-33, -39], [-47, -45]]),
    ],
)
def test_diloco_gives_the_reference_values(cluster, delay, expected, is_shared):
    managers = cluster(2).managers("ab", use_async_quorum=False)
    results = each(
        lambda m: run_diloco(m, 2, fragment_sync_delay=delay, is_shared=is_shared), managers
    )
    assert results == [expected] * 2
    assert managers[0].current_step() == 5


def test_diloco_with_unequal_gradients_momentum_and_alpha(cluster):
    managers = cluster(2).managers("ab", use_async_quorum=False)
    options = {"periods": 3, "momentum": 0.5, "fragment_update_alpha": 0.5}
    results = each(lambda m, gradient: run_diloco(m, gradient, **options), managers, [1, 3])
    # The first fragment: mean drifts of 6 and 9, so global weights of -11 and -35.
    assert [[row[0] for row in rows] for rows in results] == [
        [-6.5, -9.5, -23.75],
        [-9.5, -18.5, -31.25],
    ]


def test_diloco_goes_back_to_the_global_weights_on_failure(cluster):
    (manager,) = cluster(1).managers("a", use_async_quorum=False, min_replica_size=2)
    assert run_diloco(manager, 2, periods=2) == [[1, -5], [1, -11]]


def test_a_process_group_works_by_itself_once_configured():
    store, port = open_store()

    def run(rank):
        group, sums = torchft.ProcessGroupGloo(LONG), []
        with pytest.raises(RuntimeError, match="empty until"):
            group.barrier()
        for prefix in ("first", "second"):
            group.configure(f"127.0.0.1:{port}/{prefix}", "name", rank, 2)
            sums.append(torch.tensor(rank + 1))
            dist.all_reduce(sums[-1], group=group)
        assert (group.rank(), group.size(), group.errored()) == (rank, 2, None)
        with pytest.raises(RuntimeError, match="reduce_scatter"):
            group.reduce_scatter([], [])
        group.abort()
        assert group.errored() is not None
        return sums

    assert each(run, [0, 1]) == [[3, 3]] * 2
    assert store.num_keys() > 1


def test_a_managed_group_serves_torchs_own_collectives(cluster):
    from torch.distributed import _functional_collectives as functional

    own, other = cluster(2).managers("ab")
    group = torchft.process_group.ManagedProcessGroup(own)

    def through_torch():
        own.start_quorum()
        mean = torch.tensor(1.0)
        dist.all_reduce(mean, ReduceOp.AVG, group)
        assert own.should_commit()
        total = functional.all_reduce(torch.tensor(1), "sum", group)
        return mean.item(), total.item(), group.size()

    def directly():
        step(other, 2)
        other.allreduce(torch.tensor(4), reduce_op=ReduceOp.SUM).wait()

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert group.register("between_groups") is group
        assert together(through_torch, directly)[0] == (1.5, 5, 2)
    finally:
        dist.destroy_process_group()
