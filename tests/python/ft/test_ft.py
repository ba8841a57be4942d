"""The training loop, with one replica in this process."""

import copy
import itertools
import math
import operator
import os
import threading
import time

import pytest
import torch
from torch import nn

from roost.ft import Checkpoints, Replica
from support import end_process_of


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
    assert (step.committed, step.leader, step.skipped) == (list(range(7)), True, False)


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


def test_two_loops_with_one_total_are_refused_but_single_steps_are_no_loops():
    model = nn.Linear(1, 1)
    replica = Replica(model, shares=1)
    for count in (1, 1, 2):
        for step in itertools.islice(replica.steps(), count):
            for share in step.shares():
                share.backward(model.weight.sum())
    with pytest.raises(RuntimeError, match=r"second loop goes through steps\(None\)"):
        next(replica.steps())


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="shares must be"):
        Replica(Model(), shares=0)
    with pytest.raises(ValueError, match="'exact'"):
        Replica(Model(), shares=1, batch="plastic")
    with pytest.raises(ValueError, match="no parameter"):
        Replica(nn.ReLU(), shares=1)
    with pytest.raises(TypeError, match="state_dict"):
        Replica(Model(), {"count": 1}, shares=1)
    with pytest.raises(TypeError, match=r"state\['log'\] must be picklable"):
        Replica(Model(), {"log": {"lock": threading.Lock()}}, shares=1)
    with pytest.raises(ValueError, match="weight is lazy"):
        Replica(nn.LazyLinear(1), shares=1)
    with pytest.raises(ValueError, match="either data or streams"):
        Replica(Model(), shares=1, data=load, streams=iter)
    with pytest.raises(ValueError, match="needs data"):
        Replica(Model(), shares=1, workers=1)


class Tallying(nn.BatchNorm1d):
    def __init__(self, size=1, persistent=True):
        super().__init__(2)
        self.register_buffer("seen", torch.zeros(size), persistent)
        self.register_buffer("odd", torch.tensor(False))
        self.register_buffer("row", torch.zeros(2))
        self.register_buffer("column", torch.zeros(3))
        self.register_buffer("grid", torch.zeros(3, 2).t())

    def forward(self, inputs):
        self.seen += len(inputs)
        self.odd.data = ~self.odd
        self.row, self.column = inputs[0], inputs[:3, 0]
        self.grid += inputs[:3].t()
        return super().forward(inputs)


@pytest.mark.parametrize("options", [{}, {"size": 20_000}, {"persistent": False}])
def test_each_share_finds_the_steps_buffers_and_the_first_ones_changes_stay(options):
    model, plain = Tallying(**options), Tallying(**options)
    for step in Replica(model, shares=3).steps(3):
        batches = []
        for share in step.shares():
            torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
            batches.append(torch.randn(4 + share.number, 2))
            share.backward(model(given := batches[-1].clone()).sum())
            batches.append(given)
        assert all(map(torch.equal, batches[::2], batches[1::2]))
        plain(batches[0])
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert (model.num_batches_tracked, model.seen[-1], model.odd) == (3, 4 + 7 + 10, True)


def test_a_skipped_step_leaves_the_buffers_alone():
    model = nn.BatchNorm1d(2)
    model.register_buffer("grown", torch.zeros(1))
    step = next(Replica(model, shares=1).steps())
    for share in step.shares():
        model.grown.resize_(3).fill_(7)
        share.backward(model(torch.full((4, 2), math.nan)).sum())
    assert step.skipped
    assert (model.running_mean.tolist(), model.grown.tolist()) == ([0, 0], [0])


class Irregular(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = nn.BatchNorm1d(20_000)
        for name in ("queue", "late"):
            self.register_buffer(name, torch.zeros(20_000))
        self.register_buffer("grown", torch.zeros(0))
        self.register_buffer("first", None)
        self.is_filled = False

    def forward(self, inputs, step):
        self.queue.data[7] += inputs[0, 0]
        if step > 3:
            self.late[step] += inputs[0, 0]
        self.grown = torch.cat([self.grown, inputs[0, :1]])
        if not self.is_filled:
            self.first, self.is_filled = inputs[0].clone(), True
        return self.wide(inputs - self.first).square().mean()


def test_buffers_of_any_size_and_shape_follow_the_first_share():
    model, plain = Irregular(), Irregular()
    for step in Replica(model, shares=2).steps(5):
        batches = []
        for share in step.shares():
            torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
            batches.append(torch.randn(2, 20_000))
            share.backward(model(batches[-1], step.number))
        plain(batches[0], step.number)
    assert len(model.grown) == 5


@pytest.mark.parametrize("key", [int, torch.tensor])
def test_a_cache_is_left_to_the_model(key):
    model = nn.Linear(1, 1)
    model.register_buffer("table", torch.zeros(9), persistent=False)
    model.length = key(0)
    for step in Replica(model, shares=2).steps(3):
        for share in step.shares():
            assert model.table.sum() == model.length == share.number
            model.table[share.number], model.length = 1, key(share.number + 1)
            share.backward(model.weight.sum())


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_model_keeps_the_first_shares_statistics():
    model = torch.jit.script(nn.Sequential(nn.BatchNorm1d(2)))
    for step in Replica(model, shares=3).steps(2):
        for share in step.shares():
            share.backward(model(torch.randn(4, 2)).sum())
    assert model.state_dict()["0.num_batches_tracked"] == 2


def test_a_gradient_lies_in_memory_as_its_parameter_does():
    model = nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last)
    plain, inputs = copy.deepcopy(model), torch.randn(2, 4, 5, 5)
    for share in next(Replica(model, shares=1).steps()).shares():
        share.backward(model(inputs).square().mean())
    plain(inputs).square().mean().backward()
    torch.testing.assert_close(model.weight.grad, plain.weight.grad, check_stride=True)


def batches_of(replica, model, steps, count=None):
    batches = []
    for step in replica.steps(steps):
        for share in step.shares(count):
            batches.append((share.number, share.batch, torch.rand(1).item()))
            share.backward(model.weight.sum())
    return batches


def test_prefetching_changes_no_batch_and_no_random_number():
    model = nn.Linear(1, 1)

    def data(key):
        return torch.rand(1).item(), os.getpid()

    plain, ahead = (
        batches_of(Replica(model, shares=3, data=data, workers=workers), model, 4)
        for workers in (0, 2)
    )
    assert [(n, b[0], r) for n, b, r in plain] == [(n, b[0], r) for n, b, r in ahead]
    assert os.getpid() not in {batch[1] for _, batch, _ in ahead}


def test_a_stream_without_a_state_is_read_up_to_its_cursor_and_may_not_end(tmp_path):
    def start():
        return Replica(
            model,
            shares=2,
            streams=lambda key: range(key.slot, 6, key.slots),
            checkpoints=Checkpoints(tmp_path),
        )

    model = nn.Linear(1, 1)
    replica = start()
    assert [batch for _, batch, _ in batches_of(replica, model, 1)] == [0, 1]
    end_process_of(replica)
    replica = start()
    assert [batch for _, batch, _ in batches_of(replica, model, 3)] == [2, 3, 4, 5]
    with pytest.raises(RuntimeError, match="slot 0 ended after 3 batches"):
        batches_of(replica, model, 4)


def test_a_step_may_have_fewer_shares_and_none_is_passed_over():
    model = nn.Linear(1, 1)
    replica = Replica(model, shares=8)
    batches = batches_of(replica, model, 2, count=3) + batches_of(replica, model, 3)
    assert [number for number, _, _ in batches] == list(range(14))
    with pytest.raises(ValueError, match="count must be from 1 to 8"):
        batches_of(replica, model, 4, count=9)


def test_stop_ends_this_loop_and_all_later_ones():
    model = nn.Linear(1, 1)
    replica, results = Replica(model, shares=1), []
    for total in (3, 9, None):
        for step in replica.steps(total):
            for share in step.shares():
                share.backward(model.weight.sum())
                with pytest.raises(RuntimeError, match="inside a share"):
                    replica.once(int)
            if replica.once(lambda step=step: step.number) == 3:
                replica.stop()
        results.append(replica.once(lambda: replica.completed))
    assert results == [3, 3, 3]


@pytest.mark.parametrize("loss_size", [1e-8, 1e4])
def test_fp16_gradients_neither_vanish_nor_overflow(loss_size):
    model = nn.Linear(4, 1, bias=False)
    for step in itertools.islice(Replica(model, shares=2, scale_loss=True).steps(), 40):
        for share in step.shares():
            with torch.autocast("cpu", torch.float16):
                output = model(torch.ones(1, 4))
            share.backward(output.float().sum() * loss_size, weight=100)
    assert not step.skipped
    torch.testing.assert_close(model.weight.grad, torch.full((1, 4), loss_size), rtol=2e-3, atol=0)


def test_gradients_leave_in_buckets_during_the_backward_pass():
    model = nn.Sequential(*(nn.Linear(600, 600) for _ in range(3)))
    plain, inputs, held = copy.deepcopy(model), torch.randn(2, 600), []
    for share in next(Replica(model, shares=3).steps()).shares():
        hidden = model[0](inputs)
        hidden.register_hook(lambda _: held.append(model[2].weight.grad))
        share.backward(model[1:](hidden).square().mean())
    plain(inputs).square().mean().backward()
    assert held == [None] * 3
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


def test_an_exception_in_once_ends_the_replica_in_good_order():
    replica = Replica(nn.Linear(1, 1), shares=1)
    with pytest.raises(ZeroDivisionError):
        replica.once(lambda: 1 / 0)
    with pytest.raises(RuntimeError, match="once has not returned"):
        next(replica.steps())


def test_once_keeps_the_mode():
    model = nn.Linear(1, 1)
    replica = Replica(model, shares=1)
    assert replica.once(lambda: model.eval().training) is False
    assert model.training


class Warmed(nn.Module):
    """A model and a state with many places that a warm-up could leave a trace in."""

    class Stateful:
        def __init__(self, state_dict):
            self.state_dict, self.load_state_dict = state_dict, lambda state: None

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout())
        self.table = nn.Embedding(1000, 8, max_norm=0.1)
        self.teacher = nn.Linear(2, 2).requires_grad_(False)
        self.register_buffer("queue", torch.zeros(1 << 20))
        self.register_buffer("replaced", torch.zeros(3))
        self.register_buffer("expanded", torch.full([1], math.nan).expand(5))
        self.register_buffer("unset", None)
        self.is_filled, self.extra = False, [0]
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        optimizer.step()
        self.state = {
            "optimizer": optimizer,
            "schedule": torch.optim.lr_scheduler.StepLR(optimizer, 100),
            "counts": {"calls": 0, "average": torch.zeros(5000)},
            "layers": self.layers,
            "critic": nn.Dropout(),
            "clock": self.Stateful(lambda: {"now": time.monotonic_ns()}),
            "generator": self.Stateful(lambda: {"state": torch.get_rng_state()}),
        }

    def get_extra_state(self):
        return list(self.extra)

    def set_extra_state(self, extra):
        self.extra = extra

    def warm_up(self, statement):
        def loss_of(batch):
            loss = self.layers(torch.randn(4, 2)).square().sum()
            exec(statement, {"torch": torch, "model": self, "loss": loss, **self.state})
            return loss

        Replica(self, self.state, shares=1, warm_up=loss_of)


@pytest.mark.parametrize(
    "statement",
    [
        "model.eval(), critic.eval()",
        "model.queue.data[-1] = 1",
        "model.replaced = torch.ones(7)",
        "model.replaced.resize_(9).fill_(1)",
        "model.queue += 1; model.is_filled = True",
        "model.unset = torch.ones(1)",
    ],
)
def test_a_warm_up_leaves_no_trace(statement):
    model = Warmed()
    before, buffers = copy.deepcopy(model.state_dict()), list(model.buffers())
    model.warm_up(statement)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)
    assert all(map(operator.is_, model.buffers(), buffers))
    assert all(module.training for module in (*model.modules(), model.state["critic"]))
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not model.is_filled


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("loss.backward()", "has called backward"),
        ("loss.detach_()", "not tensor"),
        ("model.teacher.bias.data += 1", "teacher.bias"),
        ("model.table(torch.tensor([3]))", "table.weight"),
        (
            "layers[0].bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())",
            "layers.0",
        ),
        ("model.register_buffer('new', torch.ones(1))", "changed new"),
        ("model.extra[0] += 1", "_extra_state"),
        ("counts['calls'] += 1", "state..counts"),
        ("counts['average'].data[7] = 1", "state..counts"),
        ("schedule.last_epoch += 1", "state..schedule"),
    ],
)
def test_a_warm_up_that_cannot_be_undone_is_refused(statement, words):
    with pytest.raises((RuntimeError, TypeError), match=words):
        Warmed().warm_up(statement)


def test_a_state_dict_that_touches_the_weights_hides_no_change_to_them():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model = Warmed()
    optimizer = model.state["optimizer"]  # It has no state, so each call takes a step of zero.
    model.state = {"wrapper": model.Stateful(lambda: get_optimizer_state_dict(model, optimizer))}
    with pytest.raises(RuntimeError, match=r"layers\.0\.bias"):
        model.warm_up("model.layers[0].bias.data += 1")
