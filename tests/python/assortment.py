"""A seeded model of many parts, each with an optimizer, a type and a shape of its own."""

import random

import torch
from torch import nn, optim

TYPES = [torch.float32, torch.bfloat16, torch.float64, torch.complex64, torch.complex128]
SHAPES = [(), (1,), (7,), (3, 5), (0, 2), (40, 41), (2, 3, 4, 5)]


class Packed(torch.Tensor):
    """Eight bits for each element, in a tensor that seems to have 32."""

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    @classmethod
    def of(cls, values):
        scale = values.norm() / 100 + 1e-9
        return cls((values / scale).to(torch.int8), scale)

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments, keywords=None):
        assert operator is torch.ops.aten.detach.default, operator
        return cls(arguments[0].codes, arguments[0].scale)


class Homemade(optim.Optimizer):
    """Its state has other types than its parameters, and things that are no tensors."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            own, gradient = self.state[parameter], parameter.grad.float()
            if own:
                assert own["kind"] == "momentum"
                gradient += 0.9 * own["velocity"].codes * own["velocity"].scale
            own.update(kind="momentum", velocity=Packed.of(gradient))
            master = own.setdefault("master", parameter.to(torch.float64, copy=True))
            parameter.copy_(master.sub_(gradient, alpha=self.defaults["lr"]))


OPTIMIZERS = [Homemade, Homemade] + [
    kind
    for _, kind in sorted(vars(optim).items())
    if isinstance(kind, type) and kind is not optim.Optimizer
]


class Assortment(nn.Module):
    def __init__(self, seed, parts):
        super().__init__()
        choose, self.weights, self.state = random.Random(seed).choice, nn.ParameterList(), {}
        generator = torch.Generator().manual_seed(seed)
        for index in range(parts):
            kind = OPTIMIZERS[(seed * parts + index) % len(OPTIMIZERS)]
            needs_rows = kind.__name__ in ("SparseAdam", "Muon")
            is_real = needs_rows or kind.__name__ in ("Homemade", "Adafactor")
            dtype = choose(TYPES[:3] if is_real else TYPES)
            shape = choose([(3, 5), (40, 41)] if needs_rows else SHAPES)
            if kind.__name__ in ("LBFGS", "Adafactor") and 0 in shape:
                shape = (2,)
            values = torch.randn(shape, dtype=dtype, generator=generator)
            if len(shape) == 4:
                values = values.contiguous(memory_format=torch.channels_last)
            self.weights.append(values.contiguous() if kind is optim.LBFGS else values)
            options = {optim.SGD: {"momentum": 0.9}, optim.LBFGS: {"max_iter": 1}}.get(kind, {})
            self.state[f"{kind.__name__} {index}"] = kind([self.weights[-1]], lr=0.01, **options)

    def forward(self, inputs):
        loss = 0
        for weight, optimizer in zip(self.weights, self.state.values(), strict=True):
            if isinstance(optimizer, optim.SparseAdam):
                rows = (inputs.flatten() * 9).long() % len(weight)
                weight = nn.functional.embedding(rows, weight, sparse=True)
            loss = loss + (weight - inputs.sum().item()).abs().square().sum().float()
        return loss

    def update(self, number):
        for optimizer in self.state.values():
            optimizer.step(*[lambda: 0.0] * isinstance(optimizer, optim.LBFGS))
