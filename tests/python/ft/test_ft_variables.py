"""A script's own variables do not decide its result unless a restart would bring them back."""

import runpy
import textwrap

import pytest

from support import Job

pytestmark = pytest.mark.usefixtures("signals_as_they_were")

SCRIPT = """
import itertools, random, weakref
import numpy, torch, roost.ft
from torch.utils.data import DataLoader

rows = torch.randn(400, 4)

class Cursor:
    def __init__(self):
        self.position = 0

    def next_batch(self):
        self.position += 2
        return rows[self.position : self.position + 2]

    def batch_at(self, number):
        self.position = number
        return rows[number : number + 2]

class Noam:
    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, 0

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = 0.01 * self.count

def set_rate(optimizer, number):
    for group in optimizer.param_groups:
        group["lr"] = 0.1 / (1 + number)

def logged(loss, number):
    print(number)
    return loss

def rate_at(number):
    return 1 / (1 + number)

def batches():
    for first in range(400):
        yield rows[first : first + 2]

def draw(generator):
    return torch.randn(2, 4, generator=generator)

def main():
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(3, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    state, options = dict(optimizer=optimizer), dict(data=lambda key: draw(None))
    copy = lambda: {{name: each.detach().clone() for name, each in model.named_parameters()}}
{before}
    replica = roost.ft.Replica(model, state, shares=2, **options)
{then}
    for {head}:
        for {shares}:
            inputs, factor = share.batch, 1
{in_share}
            share.backward(model(inputs).square().mean() * factor)
{update}
{after}
    return replica.completed

completed = main()
"""


def write(folder, head="step in replica.steps(6)", shares="share in step.shares()", **parts):
    depths = {"before": 1, "then": 1, "in_share": 3, "update": 2, "after": 1}
    parts = dict.fromkeys(depths, "") | {"update": "optimizer.step()"} | parts
    indented = {name: textwrap.indent(text, "    " * depths[name]) for name, text in parts.items()}
    (path := folder / "script.py").write_text(SCRIPT.format(head=head, shares=shares, **indented))
    return path


def case(before="", update="", **parts):
    return dict(before=before, update=f"optimizer.step()\n{update}", **parts)


SEEDED = "source = torch.Generator().manual_seed(0)\n"
EACH = "for name, each in model.named_parameters(): "
AVERAGE = f"{EACH}ema[name] = 0.9 * ema[name] + 0.1 * each.detach()"
PLATEAU = "plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer); total = 0"


def from_data(source, batch):
    return case(f"{source}\noptions['data'] = lambda key: {batch}")


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        (case("it = 0", "it += 1\nset_rate(optimizer, it)"), "`it` goes on"),
        (
            case("it, n = 0, 1", "it = it + n", in_share="factor = min(1, it / 9)"),
            "`it` goes on",
        ),
        (
            case("rate = 1 / len(rows)", "rate *= 0.9\noptimizer.param_groups[0]['lr'] = rate"),
            "`rate` goes on",
        ),
        (case("at = 0", in_share="inputs = rows[at : at + 2]; at += 2"), "`at` goes on"),
        (case("it = 0", "it += 1\nif it % 3 == 0: optimizer.step()"), "`it` goes on"),
        (case("rate = 0.1", f"rate *= 0.9\n{EACH}each.data -= rate * each.grad"), "`rate` goes"),
        (
            case(PLATEAU, "total += step.metrics['loss']", after="plateau.step(total)"),
            "`total` goes",
        ),
        (case("it = 0", "it += 1", in_share="factor = rate_at(it)"), "`it` goes on"),
        (case(head="i, step in enumerate(replica.steps(6))", in_share="factor = i"), "`i` goes on"),
        (case(head="step, x in zip(replica.steps(6), rows)", in_share="inputs = x"), "`x` goes on"),
        (
            case("self = Noam(optimizer)", "self.count += 1\nset_rate(optimizer, self.count)"),
            "`self.count` goes",
        ),
        (
            case("feed = iter(DataLoader(rows))", shares="_, share in zip(feed, step.shares())"),
            "from `feed`",
        ),
        (
            case(
                "swa = torch.optim.swa_utils.AveragedModel(model)",
                after="swa.update_parameters(model)\nnext(replica.steps())",
            ),
            "`swa` changes in the loop",
        ),
        (case("noam = Noam(optimizer)", "noam.step()"), "`noam` changes in the loop"),
        (case("ema = copy()", AVERAGE), "`ema` changes in the loop"),
        (
            case("ema = copy()", f"if step.number == 5:\n    {EACH}ema[name].data += each.data"),
            "`ema` changes in the loop",
        ),
        (
            case("speed = {}", f"{EACH}speed[name] = 0.9 * speed.get(name, 0) + each.grad"),
            "`speed` changes in the loop",
        ),
        (case(SEEDED, in_share="inputs = draw(source)"), "draw from `source`"),
        (case("rng = numpy.random.default_rng(0)", in_share="factor = rng.random()"), "from `rng`"),
        (case("loader = Cursor()", in_share="inputs = loader.next_batch()"), "from `loader`"),
        (
            case("feed = batches()", in_share="inputs = next(feed)[share.number % 2]"),
            "draw from `feed`",
        ),
        (
            case("feed = itertools.cycle(DataLoader(rows, 2))", in_share="inputs = next(feed)"),
            "draw from `feed`",
        ),
        (from_data(SEEDED, "draw(source)"), "data draws from `source`"),
        (from_data("rng = random.Random(0)", "rows[rng.sample(range(99), 2)]"), "from `rng`"),
        (from_data("loader = Cursor()", "loader.next_batch()"), "data draws from `loader`"),
        (from_data("feed = iter(DataLoader(rows, 2))", "next(feed)"), "data draws from `feed`"),
    ],
)
def test_what_a_restart_would_lose_is_refused_by_name(tmp_path, parts, words):
    with pytest.raises(RuntimeError, match=words):
        runpy.run_path(str(write(tmp_path, **parts)))


@pytest.mark.parametrize(
    "parts",
    [
        case("it = 0", "it += 1\nif it % 2: print(it); model.train()"),
        case("total = 0", "total += 1\nfactor = total / 2\nprint(factor)"),
        case(then="it = replica.completed", update="it += 1\nset_rate(optimizer, it)"),
        case("it = 0", "it = step.number\nit += 1\nset_rate(optimizer, it)"),
        case(
            "it = torch.zeros(()); state['n'] = dict(it=it)", "it += 1", in_share="factor = it + 1"
        ),
        case("it = 0", "it += 1", in_share="factor = logged(2, it)"),
        case("n = 0", in_share="n += 2; factor = n; n = 0"),
        case(
            head="i, step in enumerate(replica.steps(6), replica.completed)", in_share="factor = i"
        ),
        case(
            "self = Noam(optimizer); state['mine'] = dict(first=self)",
            "self.count += 1\nset_rate(optimizer, self.count)",
        ),
        case("noam = Noam(optimizer); state['mine'] = dict(first=noam)", "noam.step()"),
        case("sizes = copy()", f"{EACH}sizes[name] = each.grad.abs()"),
        case("unused = list(torch.nn.LazyLinear(3).parameters())"),
        case("ema = state['ema'] = copy()", AVERAGE),
        case("ema = copy(); state['more'] = dict(averages=[ema])", AVERAGE),
        case("first, aliases = copy(), model.state_dict()"),
        case("last = copy()", f"{EACH}last[name] = each.detach().half()"),
        {
            "before": "last = copy()",
            "update": f"{EACH}last[name].copy_(each.data)\noptimizer.step()",
        },
        case("seen = copy()", f"{EACH}seen[name] = each.grad.mul_(0.5).clone()\nmodel.zero_grad()"),
        case("first = copy()", "moved = [each.data * 2 for each in model.parameters()]"),
        case("", "moments = [optimizer.state[each]['exp_avg'] for each in model.parameters()]"),
        case(SEEDED, in_share="inputs = draw(source.manual_seed(share.number))"),
        case(SEEDED, "print(draw(source))"),
        case("rng = numpy.random.RandomState()", in_share="rng.seed(share.number); rng.rand()"),
        case("rng, other = numpy.random.default_rng(), random.Random()", in_share="rng.random()"),
        case("loader = Cursor()", in_share="inputs = loader.batch_at(share.number)"),
        from_data(SEEDED, "draw(source.manual_seed(key.number))"),
        from_data("rng = random.Random()", "rng.seed(key.seed) or rows[rng.sample(range(99), 2)]"),
        from_data("loader = Cursor()", "loader.batch_at(key.number)"),
        case(  # A look at the variables keeps none alive.
            "gone = []",
            "big = rows + 1; gone.append(weakref.ref(big))",
            after="del big; assert not any(each() is not None for each in gone)",
        ),
    ],
)
def test_what_a_restart_would_bring_back_or_not_miss_is_accepted(tmp_path, parts):
    assert runpy.run_path(str(write(tmp_path, **parts)))["completed"] == 6


def test_workers_notice_a_generator_too(tmp_path):
    parts = from_data(f"{SEEDED}options['workers'] = 2", "draw(source)")
    with Job(tmp_path, "run", "--replicas", 2, write(tmp_path, **parts)) as job:
        assert "data draws from `source`" in job.finish(1).stderr
