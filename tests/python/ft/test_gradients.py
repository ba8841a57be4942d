"""The ways in which gradients get into the sum, against a naive twin."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from roost.ft import Replica


def tree_sum(leaves):
    if len(leaves) == 1:
        return leaves[0]
    half = 1 << (len(leaves) - 1).bit_length() - 1
    return tree_sum(leaves[:half]) + tree_sum(leaves[half:])


def bits_of(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8).tolist()


def loss_of(model, seed):
    """Some parameters have no gradient, and some gradients have negative zeros."""
    dice, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    used = [each for each in model if dice.random() < 0.7] or [model[0]]
    factors = [torch.randn(each.shape, generator=generator) for each in used]
    pairs = zip(used, factors, strict=True)
    return sum(
        (each * (factor * (factor > -1)).to(each.dtype)).sum().float() for each, factor in pairs
    )


@pytest.mark.parametrize("seed", range(24))
def test_the_gradient_has_the_bits_of_the_tree_whatever_the_parameters_are_like(seed):
    dice = random.Random(seed)
    types = dice.choice(
        [[torch.float32], [torch.float32, torch.float64], [torch.bfloat16, torch.float32]]
    )
    shapes = [(), (0,), (3,), (5, 1), (33, 7), (2, 3, 4, 5), (300, 301)]
    model = nn.ParameterList()
    for _ in range(dice.randint(2, 24)):
        values = torch.ones(dice.choice(shapes), dtype=dice.choice(types))
        model.append(values.transpose(0, -1) if dice.random() < 0.3 and values.dim() else values)
    twin, shares = copy.deepcopy(model), dice.choice([1, 1, 2, 3, 4, 7])

    for step in Replica(model, shares=shares).steps(3):
        of_shares = []
        for share in step.shares():
            share.backward(loss_of(model, share.number))
            loss = loss_of(twin, share.number)
            of_shares.append(torch.autograd.grad(loss, list(twin), allow_unused=True))
        for parameter, gradients in zip(model, zip(*of_shares, strict=True), strict=True):
            if all(each is None for each in gradients):
                assert parameter.grad is None
                continue
            zero = torch.zeros(
                parameter.shape, dtype=torch.promote_types(parameter.dtype, torch.float32)
            )
            total = tree_sum([zero if each is None else each.to(zero.dtype) for each in gradients])
            assert bits_of(parameter.grad) == bits_of((total / shares).to(parameter.dtype))


@pytest.mark.parametrize(
    "edit", [lambda grad: setattr(grad, "data", grad * 2), torch.Tensor.t_], ids=["data", "t_"]
)
def test_what_a_script_does_to_a_gradient_does_not_reach_the_next_step(edit):
    model = nn.Linear(2, 2, bias=False)
    for step in Replica(model, shares=1).steps(3):
        wanted = torch.arange(4.0).view(2, 2) * step.number
        for share in step.shares():
            share.backward((model.weight * wanted).sum())
        assert torch.equal(model.weight.grad, wanted)
        edit(model.weight.grad)


def test_an_earlier_backward_pass_of_the_script_itself_counts_in_a_large_model():
    model = nn.ParameterList(torch.ones(1 << 18) for _ in range(4))
    for share in next(Replica(model, shares=1).steps()).shares():
        sum(each.sum() for each in model).backward()
        share.backward(sum(each.sum() for each in reversed(model)) * 2)
    assert [each.grad.unique().tolist() for each in model] == [[3]] * 4


@pytest.mark.parametrize(("count", "size"), [(600, 1000), (9, 100_000)])
def test_clipping_after_a_last_pass_is_refused_in_every_share_of_a_large_model(count, size):
    model = nn.ParameterList(torch.ones(size) for _ in range(count))
    for share in next(Replica(model, shares=3).steps()).shares():
        share.backward(sum(each.sum() for each in model))
        with pytest.raises(RuntimeError, match="pass last=False"):
            nn.utils.clip_grad_norm_(model.parameters(), 1)
    assert all(each.grad.eq(1).all() for each in model)


def test_no_single_gradient_of_a_large_model_can_be_edited_or_dropped_after_a_last_pass():
    model = nn.ParameterList(torch.ones(3000) for _ in range(100))
    shares = next(Replica(model, shares=2).steps()).shares()
    next(shares).backward(sum(each.sum() for each in model))
    for each in model:
        with pytest.raises(RuntimeError, match="pass last=False"):
            nn.utils.clip_grad_norm_([each], 1)
    model.zero_grad()
    next(shares).backward(sum(each.sum() for each in model))
    model[3].grad = None
    with pytest.raises(RuntimeError, match=r"the \.grad of 3 was set after"):
        next(shares)


def test_a_gradient_that_is_a_negated_view_keeps_its_sign():
    model = nn.ParameterList([torch.ones(1), torch.ones(1)])

    def loss():
        return (torch.complex(*model).conj() * (2 + 3j)).real.sum()

    for share in next(Replica(model, shares=1).steps()).shares():
        share.backward(loss())
    wanted = torch.autograd.grad(loss(), list(model))
    assert [each.grad.item() for each in model] == [each.item() for each in wanted]


def test_a_late_change_of_a_tensor_that_has_been_replaced_is_refused():
    model, notes = nn.Linear(2, 2), {"average": torch.zeros(100_000)}

    def train():
        for step in Replica(model, {"notes": notes}, shares=1).steps(20):
            for share in step.shares():
                share.backward(model.weight.sum())
                if step.number == 15:
                    notes["average"].add_(1)
            notes["average"] = notes["average"] * 0.9

    with pytest.raises(RuntimeError, match="changed before the step was committed"):
        train()


def test_a_gradient_that_grows_after_it_has_been_sent_is_refused():
    model, inputs = nn.Linear(1024, 1024), torch.ones(1024, requires_grad=True)

    def step():
        for share in next(Replica(model, shares=1).steps()).shares():
            hidden = checkpoint(model, inputs, use_reentrant=True)
            share.backward(checkpoint(model, hidden, use_reentrant=True).sum())

    with pytest.raises(RuntimeError, match=r"second gradient .* use_reentrant=False"):
        step()


def test_a_late_change_of_a_weight_inside_the_shares_is_refused():
    model = nn.Linear(64, 64)

    def train():
        for step in Replica(model, shares=1).steps(20):
            for share in step.shares():
                share.backward(model.weight.sum())
                if step.number == 15:
                    model.weight.detach().add_(1)

    with pytest.raises(RuntimeError, match="weight changed before the step was committed"):
        train()
