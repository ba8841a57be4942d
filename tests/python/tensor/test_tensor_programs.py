"""Random programs, on the workers and in plain torch. ROOST_TENSOR_SEEDS runs more of them."""

import functools
import itertools
import os
import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import roost
from roost.actor import Point, current_rank
from roost.tensor import Sharded, shard
from support import PATIENCE
from tensor_support import each_own, everywhere, others, procs  # noqa: F401

SEEDS = range(int(os.environ.get("ROOST_TENSOR_SEEDS", 25)))
FOLDS = {"sum": torch.add, "avg": torch.add, "product": torch.mul}
FOLDS |= {"min": torch.minimum, "max": torch.maximum}
BIT_FOLDS = {"band": torch.bitwise_and, "bor": torch.bitwise_or, "bxor": torch.bitwise_xor}

# Each takes two tensors of one shape, which may share their memory, and a number.
OPERATIONS = [
    lambda a, b, k: a + b * k,
    lambda a, b, k: (a - k).tanh(),
    lambda a, b, k: torch.where(a > b, a, torch.full_like(a, k)),
    lambda a, b, k: (a @ b.mT).clamp(-3, 3),
    lambda a, b, k: a.sum(0, keepdim=True) + torch.arange(a.shape[-1]),
    lambda a, b, k: torch.cat([a, b], k % 2)[:5, :400],
    lambda a, b, k: a.sort(dim=k % 2).values,
    lambda a, b, k: a.mT,
    lambda a, b, k: a[::2],
    lambda a, b, k: a.chunk(2, 1)[-1],
    lambda a, b, k: a.reshape(1, -1),
    lambda a, b, k: a.detach(),
    lambda a, b, k: a.detach().t_(),
    lambda a, b, k: a.add_(k),
    lambda a, b, k: a.copy_(b.flip(0)),
    lambda a, b, k: torch.maximum(a, b, out=a.new_empty(0)),
    lambda a, b, k: a * torch.tensor(0.5) + torch.tensor([[k]]),
    lambda a, b, k: torch.complex(a, b).conj().imag.clone(),
    lambda a, b, k: a.to(torch.bfloat16).float(),
]


def points(mesh):
    return [Point(rank, mesh.extent) for rank in range(len(mesh))]


def along_tree(fold, rows):
    if len(rows) == 1:
        return rows[0].clone()
    half = 1 << (len(rows) - 1).bit_length() - 1
    return fold(along_tree(fold, rows[:half]), along_tree(fold, rows[half:]))


def plain_reduce(mesh, values, dims, reduction, scatter):
    results = []
    for point in points(mesh):
        rest = [label for label in point if label not in dims]
        group = [p.rank for p in points(mesh) if all(p[each] == point[each] for each in rest)]
        rows = [
            values[rank][group.index(point.rank)] if scatter else values[rank] for rank in group
        ]
        if reduction == "stack":
            results.append(torch.stack(rows))
        else:
            total = along_tree((FOLDS | BIT_FOLDS)[reduction], rows)
            results.append(total / len(rows) if reduction == "avg" else total)
    return [each.contiguous() for each in results]


def plain_part(whole, point, dims):
    for label, dim in dims.items():
        size = -(-whole.shape[dim] // point.size(label))
        start = min(size * point[label], whole.shape[dim])
        whole = whole.narrow(dim, start, min(size, whole.shape[dim] - start))
    return whole


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_operations_reductions_and_copies(procs, others, seed):  # noqa: F811
    dice = random.Random(seed)
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    pool = []

    def add(mesh, values):
        pool.append((each_own(mesh, values), values))

    def operate(tensor, values):
        alike = [each for each in pool if each[0].shape == tensor.shape]
        alike = [(t, v) for t, v in alike if t.mesh.extent == tensor.mesh.extent]
        second, seconds = dice.choice([each for each in alike if each[0].mesh is tensor.mesh])
        operation, k = dice.choice(OPERATIONS), dice.randrange(4)
        with tensor.mesh.activate():
            result = operation(tensor, second, k)
        return result, [operation(a, b, k) for a, b in zip(values, seconds, strict=True)]

    def reduce(tensor, values):
        mesh, reduction = tensor.mesh, dice.choice([*FOLDS, "stack"])
        dims = dice.sample(mesh.extent.labels, 1 if reduction == "stack" else len(mesh.extent))
        dims = dims[: dice.randint(1, len(dims))]
        scatter = len(dims) == 1 and dice.random() < 0.4
        if scatter:
            spread = lambda each: torch.stack([each + n for n in range(mesh.size(dims))])  # noqa: E731
            tensor, values = spread(tensor), [spread(each) for each in values]
        expected = plain_reduce(mesh, values, dims, reduction, scatter)
        if expected[0].shape == tensor.shape and dice.random() < 0.5:
            result = tensor.reduce_(dims, reduction, scatter)
            expected = [old.copy_(new) for old, new in zip(values, expected, strict=True)]
        else:
            result = tensor.reduce(dims, reduction, scatter)
        return result.flatten(0, -2), [each.flatten(0, -2) for each in expected]

    def copy(tensor, values):
        fresh = lambda each: each.clone(memory_format=torch.contiguous_format)  # noqa: E731
        if tensor.mesh.extent == procs.extent:
            column = dice.randrange(3)
            return tensor.slice_mesh(tp=column).to_mesh(others), list(map(fresh, values[column::3]))
        with pytest.warns(UserWarning, match="broadcasts along"):
            moved = tensor.to_mesh(column_of_others).to_mesh(procs)
        return moved, [fresh(each) for each in values for _ in range(3)]

    column_of_others = others.rename(n="dp")
    # Some are large enough to travel by buffers.
    for shape in [(2, 3), (2, 3), (dice.randint(1, 5), 4), (dice.randint(90, 130), 201)]:
        add(procs, [torch.randn(shape) for _ in range(6)])
    for _ in range(60):
        pool.append(dice.choices([operate, reduce, copy], [6, 2, 1])[0](*dice.choice(pool)))
        if pool[-1][0].numel() > 100_000 or (len(pool) > 6 and dice.random() < 0.4):
            del pool[-1 if pool[-1][0].numel() > 100_000 else dice.randrange(len(pool))]
    for tensor, values in pool:
        assert_same(everywhere(tensor), values)


@pytest.mark.parametrize("length", [0, 5, 50_001])
def test_every_reduction_of_whole_numbers_and_halves(procs, length):  # noqa: F811
    values = [torch.randint(-9, 9, (3, length)) for _ in range(6)]
    tensor = each_own(procs, values)
    reductions = ["sum", "product", "min", "max", "stack", *BIT_FOLDS]
    for reduction, scatter in itertools.product(reductions, (False, True)):
        expected = plain_reduce(procs, values, ["tp"], reduction, scatter)
        assert_same(everywhere(tensor.reduce("tp", reduction, scatter)), expected)
    halves = [torch.randn(length).bfloat16() for _ in range(6)]
    exact = plain_reduce(procs, [each.float() for each in halves], ["dp", "tp"], "avg", False)
    out = each_own(procs, halves)
    assert each_own(procs, halves).reduce([], "avg", out=out) is out
    assert_same(everywhere(out), [each.bfloat16() for each in exact])


@pytest.mark.parametrize("seed", SEEDS)
def test_reshardings(procs, others, seed):  # noqa: F811
    dice = random.Random(seed)
    shapes = [(), (0, 3), (1,), (7, 5), (3, 4, 5), (301, 257), (9, 30_001), (5, 130, 101)]
    dtype = dice.choice([torch.float32, torch.bfloat16, torch.int64, torch.bool])
    whole = torch.randint(0, 2 if dtype is torch.bool else 250, shapes[seed % len(shapes)]).to(
        dtype
    )
    meshes = [procs, others, procs.flatten("all"), procs.slice(dp=1), procs.slice(dp=0, tp=2)]
    meshes.append(procs.slice(tp=slice(0, 3, 2)))

    def layout():
        mesh = dice.choice(meshes)
        labels = dice.sample(mesh.extent.labels, len(mesh.extent))
        labels = [each for each in labels if whole.dim() and dice.random() < 0.8]
        return mesh, {label: dice.randrange(-whole.dim(), whole.dim()) for label in labels}

    def double(part):
        part.tensor.add_(part.tensor)

    mesh, dims = layout()
    sharded = shard(whole, mesh, **dims)
    for _ in range(6):
        source, (mesh, dims) = sharded, layout()
        if dice.random() < 0.3:
            sharded = source.reshard(out=shard(torch.zeros_like(whole), mesh, **dims))
        else:
            sharded = source.reshard(mesh, **dims)
        roost.remote(double).broadcast(source)  # The readers must not see this.
        parts = roost.remote(lambda part: part.tensor).call(sharded).get(PATIENCE).values()
        assert_same(parts, [plain_part(whole, point, dims) for point in points(mesh)])
    assert_same(sharded.fetch().get(PATIENCE), whole)
    assert_same(everywhere(sharded.gather(others)), [whole] * 2)


def test_local_parts_are_joined_and_a_replicated_tensor_is_split(procs):  # noqa: F811
    with procs.activate():
        part = torch.ones(2, 1) * procs.rank_tensor(["dp", "tp"])
        joined = Sharded.from_local(part, dp=0, tp=1)
        assert (joined.shape, joined.dims) == ((4, 3), {"dp": 0, "tp": 1})
        split = shard(joined.gather(), tp=0)
        with pytest.raises(ValueError, match="differ in size"):
            _ = split.local
        starts = roost.remote(lambda each: (current_rank()["tp"], each.start)).call(split)
    expected = torch.tensor([[0.0, 1, 2]] * 2 + [[3, 4, 5]] * 2)
    assert_same(split.fetch().get(PATIENCE), expected)
    assert dict(starts.get(PATIENCE).values()) == {0: (0, 0), 1: (2, 0), 2: (4, 0)}


def train(make_optimizer, seed):
    seed(1)
    model = torch.nn.Sequential(
        torch.nn.Embedding(11, 8),
        torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        torch.nn.Conv1d(5, 4, 3),
        torch.nn.BatchNorm1d(4),
        torch.nn.Flatten(),
        torch.nn.Linear(24, 11),
    ).double()
    optimizer = make_optimizer(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
    for _ in range(3):
        tokens = torch.randint(11, (6, 5))
        torch.nn.functional.cross_entropy(model(tokens), tokens[:, 0]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    with torch.inference_mode(), torch.autocast("cpu"):
        return dict(model.state_dict()), model[2:].float().eval()(torch.ones(2, 5, 8))


@pytest.mark.parametrize(
    "make_optimizer",
    [
        functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
        torch.optim.AdamW,
        functools.partial(torch.optim.Adam, foreach=True),
        torch.optim.NAdam,
    ],
    ids=["SGD", "AdamW", "Adam foreach", "NAdam"],
)
def test_a_model_trains_as_in_one_process(others, make_optimizer):  # noqa: F811
    expected = train(make_optimizer, torch.manual_seed)
    with others.activate():
        result = train(make_optimizer, torch.manual_seed)
    torch.testing.assert_close(roost.inspect(result, n=1), expected)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpointed_lstm_with_dropout_has_the_same_gradients(others, is_reentrant):  # noqa: F811
    def gradients(seed):
        seed(2)
        lstm, x = torch.nn.LSTM(3, 4), torch.randn(5, 2, 3, requires_grad=True)
        lstm.load_state_dict(state)

        def forward(x):
            return lstm(torch.nn.functional.dropout(x))[0]

        for _ in range(2):
            checkpoint(forward, x, use_reentrant=is_reentrant).sum().backward()
        return x.grad, lstm.weight_hh_l0.grad, torch.rand(3)

    state = torch.nn.LSTM(3, 4).state_dict()
    expected = gradients(torch.manual_seed)
    with others.activate():
        result = gradients(roost.remote(torch.manual_seed).broadcast)
    torch.testing.assert_close(roost.inspect(result), expected)
