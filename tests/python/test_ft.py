"""The training loop, with one replica in this process."""

import copy
import math

import pytest
import torch
from torch import nn

from roost.ft import Replica
from roost.ft._state import Snapshot, restore


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied = nn.Linear(40, 40), nn.Linear(40, 40)
        self.tied.weight = self.first.weight
        self.frozen = nn.Linear(40, 1).requires_grad_(False)
        self.sometimes = nn.Parameter(torch.ones(40))
        self.never = nn.Parameter(torch.ones(3))

    def forward(self, inputs, extra=False):
        hidden = self.tied(self.first(inputs).tanh())
        return self.frozen(hidden * self.sometimes if extra else hidden).square()


def load(key):
    return torch.randn(1 + key.number % 5, 40)


def test_the_gradient_is_that_of_the_whole_batch_in_plain_torch():
    model = Model()
    plain = copy.deepcopy(model)
    step, losses = next(Replica(model, shares=7, data=load).steps()), []
    for share in step.shares():
        assert all(parameter.grad is None for parameter in model.parameters())
        extra = share.number == 3
        share.backward(model(share.batch, extra).mean(), weight=len(share.batch), rows=extra)
        losses.append(plain(share.batch, extra))
    expected = torch.cat(losses).mean()
    expected.backward()

    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
    assert model.never.grad is None
    assert model.sometimes.grad is not None
    assert step.metrics == pytest.approx({"loss": expected.item(), "rows": 4 / 18})
    assert (step.committed, step.leader, step.skipped) == (range(7), True, False)


def test_several_backwards_add_up_and_a_weight_of_zero_counts_for_nothing():
    model = nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    for share in next(Replica(model, shares=2).steps()).shares():
        if share.number == 0:
            share.backward(model.weight.sum() * 2, weight=1, last=False)
            share.backward(model.weight.sum() * 6, weight=3)
        else:
            share.backward(model.weight.sum() * math.nan, weight=0)
    assert model.weight.grad.dtype == torch.bfloat16
    assert model.weight.grad.item() == 5


def test_random_numbers_depend_on_the_seed_and_the_share_alone():
    def draws(seed, shares, steps):
        model, drawn = nn.Linear(1, 1), []
        for step in Replica(model, shares=shares, seed=seed).steps(steps):
            for share in step.shares():
                drawn.append(torch.rand(1).item())
                share.backward(model.weight.sum())
        return drawn

    assert draws(0, 2, 3) == draws(0, 3, 2)
    assert len({*draws(0, 2, 3), *draws(1, 2, 3)}) == 12


def test_a_gradient_that_is_not_finite_is_skipped_and_many_stop_the_job():
    model = nn.Linear(1, 1)
    replica = Replica(model, shares=2)

    def train():
        for step in replica.steps():
            for share in step.shares():
                bad = step.number != 10 and share.number % 2
                share.backward(model.weight.sum() * (math.inf if bad else 1))
            assert step.skipped == (model.weight.grad is None) == (step.number != 10)

    with pytest.raises(FloatingPointError, match="20 steps in a row"):
        train()
    assert replica.completed == 30


def test_steps_go_on_where_they_stopped():
    model = nn.Linear(1, 1)
    replica, numbers = Replica(model, shares=1), []
    for total in (2, 2, 3):
        for step in replica.steps(total):
            for share in step.shares():
                share.backward(model.weight.sum())
            numbers.append(step.number)
    assert numbers == [1, 2, 3]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda model, step, share: model.first.weight.sum().backward(), "without share.backward"),
        (
            lambda model, step, share: [share.backward(model.never.sum()) for _ in "12"],
            "last=False",
        ),
        (lambda model, step, share: share.backward(model.never.sum(), weight=-1), "negative"),
        (lambda model, step, share: step.metrics, "not committed"),
        (lambda model, step, share: step.shares(), "only once"),
        (lambda model, step, share: model.first.weight.detach().zero_(), "changed before"),
        (lambda model, step, share: model.frozen.requires_grad_(), "unfrozen"),
    ],
)
def test_a_mistake_in_the_loop_is_named(mistake, message):
    model = Model()
    step = next(Replica(model, shares=2).steps())
    with pytest.raises((RuntimeError, ValueError), match=message):
        list(mistake(model, step, share) for share in step.shares())  # noqa: C400


def test_leaving_the_shares_early_is_an_error():
    steps = Replica(Model(), shares=2).steps()
    next(next(steps).shares())
    with pytest.raises(RuntimeError, match="step 1 is not committed"):
        next(steps)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="shares must be"):
        Replica(Model(), shares=0)
    with pytest.raises(ValueError, match="'exact'"):
        Replica(Model(), shares=1, batch="elastic")
    with pytest.raises(ValueError, match="no parameter"):
        Replica(nn.ReLU(), shares=1)
    with pytest.raises(TypeError, match="state_dict"):
        Replica(Model(), {"count": 1}, shares=1)
    with pytest.raises(TypeError, match="picklable"):
        next(Replica(Model(), {"hooks": {"f": lambda: 1}}, shares=1).steps())


def test_batch_norm_gets_a_warning():
    model = nn.BatchNorm1d(2)
    shares = next(Replica(model, shares=1).steps()).shares()
    next(shares).backward(model(torch.randn(4, 2)).sum())
    with pytest.warns(UserWarning, match="changes the buffer"):
        list(shares)


def test_a_snapshot_restores_every_kind_of_tensor():
    model, other = Model(), Model()
    values = {
        "scalar": torch.tensor(3),
        "empty": torch.empty(0, 2),
        "strided": torch.randn(80, 80).t()[::2],
        "column": torch.randn(5000, 2)[:, 0],
        "one": torch.randn(4, 4)[1, 1:2:3],
        "flags": torch.tensor([True, False]),
        "half": torch.randn(5, dtype=torch.bfloat16),
        "channels": torch.randn(8, 8, 8, 8).contiguous(memory_format=torch.channels_last),
        "nested": [{"number": 2.5, "tensor": torch.ones(2)}],
    }
    snapshot = Snapshot(model, {"values": values})
    values["scalar"] += 1  # Small tensors were copied.
    alias = torch.tensor(0)
    inner = {"tensor": torch.zeros(2)}
    restored = {"scalar": alias, "stale": 1, "nested": [inner]}
    restore(other, {"values": restored}, [part.clone() for part in snapshot.parts()])
    exactly = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(other.state_dict(), model.state_dict(), **exactly)
    torch.testing.assert_close(restored, {**values, "scalar": torch.tensor(3)}, **exactly)
    assert alias == 3
    assert restored["nested"][0] is inner
    assert restored["channels"].stride() == values["channels"].stride()


def test_a_gradient_lies_in_memory_as_its_parameter_does():
    model = nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last)
    plain, inputs = copy.deepcopy(model), torch.randn(2, 4, 5, 5)
    for share in next(Replica(model, shares=1).steps()).shares():
        share.backward(model(inputs).square().mean())
    plain(inputs).square().mean().backward()
    torch.testing.assert_close(model.weight.grad, plain.weight.grad, check_stride=True)
