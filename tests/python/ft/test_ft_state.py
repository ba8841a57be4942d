"""Whatever a program trains is averaged and resumed with the same bits, or else refused."""

import collections
import copy
import dataclasses
import random
import sys
import time
from types import SimpleNamespace
from unittest import mock

import numpy
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler
from tqdm import tqdm

from assortment import Assortment, Packed
from roost.ft import Checkpoints, LocalSGD, MismatchError, Replica
from roost.ft._checkpoints import checkpointer
from support import end_process_of

pytestmark = pytest.mark.usefixtures("signals_as_they_were")

STEPS = 6


class Program:
    """A test's subclass overrides what it is about. Each instance is like a new process."""

    def __init__(self, **settings):
        vars(self).update(options={}, **settings)
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Dropout(0.0), nn.Linear(4, 1))
        self.optimizer = optim.Adam(self.model.parameters(), 0.1)
        self.state = {"optimizer": self.optimizer}
        self.build()

    def build(self):
        pass

    def begin(self):
        pass

    def loss(self, inputs):
        return (self.model(inputs) - inputs[:, :1]).square().mean()

    def update(self, number):
        self.optimizer.step()

    def result(self):
        return self.model.state_dict()

    def train(self, folder=None, until=STEPS):
        """A loop that is cut short leaves the checkpoint of that step."""
        checkpoints = folder and Checkpoints(folder, every=until)
        self.replica = Replica(
            self.model, self.state, shares=2, data=batch, checkpoints=checkpoints, **self.options
        )
        try:
            self.begin()
            for step in self.replica.steps(STEPS):
                if step.number > until:
                    return None
                for share in step.shares():
                    share.backward(self.loss(share.batch))
                self.update(step.number)
        finally:
            end_process_of(self.replica)
        return self.result()

    def train_without_roost(self):
        self.begin()
        for number in range(1, STEPS + 1):
            for parameter in self.everything():
                parameter.grad = None
            for share in (2 * number - 2, 2 * number - 1):
                (self.loss(batch(SimpleNamespace(number=share))) / 2).backward()
            self.update(number)
        return self.result()

    def everything(self):
        return self.model.parameters()


def batch(key):
    return torch.randn(3, 4, generator=torch.Generator().manual_seed(key.number))


def edited():
    return mock.patch.object(sys, "argv", [*sys.argv, "--other"])


def assert_same(ours, theirs, within=0.0):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=within)


class Outside(Program):
    def build(self):
        self.in_optimizer, self.by_hand = nn.Parameter(torch.ones(())), torch.ones(1)
        self.critic, self.copy = nn.Linear(1, 1), copy.deepcopy(self.model)
        self.optimizer.add_param_group({"params": [self.in_optimizer, *self.critic.parameters()]})
        # Its name is that of a part of the model.
        self.state |= {"0": self.critic, "copy": self.copy}
        self.state["more"] = {"gain": self.by_hand.requires_grad_()}

    def loss(self, inputs):
        return self.critic(self.model(inputs) * self.in_optimizer * self.by_hand).square().mean()

    def update(self, number):
        self.optimizer.step()
        self.by_hand.data -= 0.1 * self.by_hand.grad

    def everything(self):
        return [
            *self.model.parameters(),
            *self.critic.parameters(),
            self.in_optimizer,
            self.by_hand,
        ]

    def result(self):
        return self.everything()


class Unregistered(Program):
    def build(self):
        self.state = {}
        parts = [lr_scheduler.LinearLR(self.optimizer, 0.1), lr_scheduler.StepLR(self.optimizer, 2)]
        self.schedules = [lr_scheduler.SequentialLR(self.optimizer, parts, [2])]
        self.schedules += [lr_scheduler.ExponentialLR(self.optimizer, rate) for rate in (0.9, 0.8)]

    def update(self, number):
        self.optimizer.step()
        for schedule in self.schedules[: 2 + number % 2]:
            schedule.step()


class Thawing(Program):
    def build(self):
        self.model[0].requires_grad_(False)
        self.optimizer = self.state["optimizer"] = optim.Adam(self.model[3].parameters(), 0.1)
        self.group = self.optimizer.param_groups[0]

    def begin(self):
        self.model[3].bias.requires_grad_(False)

    def update(self, number):
        self.optimizer.step()
        self.group["lr"] *= 0.9
        if number == 2:
            self.model.requires_grad_(True)
            self.optimizer.add_param_group({"params": self.model[0].parameters(), "lr": 0.3})


class Annealing(Program):
    def build(self):
        self.model.gain, self.model[0].length, self.model[0].cache = 1.0, 0, ()
        self.model[3].register_buffer("mask", torch.ones(4), persistent=False)
        self.model.history, self.model.stage, self.model[3].slope = [], 0, 1.0
        self.phases = [{"rate": 0.5}, {"rate": 0.9}, SimpleNamespace(by=0), SimpleNamespace(by=1)]
        self.now = self.state["now"] = {"decay": self.phases[0], "shift": self.phases[2]}

    def loss(self, inputs):
        self.model.last = inputs = inputs * self.model[3].mask + self.now["shift"].by
        inputs = inputs * self.model[3].slope + self.model.stage
        return super().loss(inputs * self.model.gain * (1 + self.model[2].training))

    def update(self, number):
        self.optimizer.step()
        self.model.gain *= self.now["decay"]["rate"]
        self.now.update(decay=self.phases[number % 2], shift=self.phases[2 + number % 2])
        self.model.history.append(number)
        self.model.stage += 1
        if self.model[0].length < 2:  # As an evaluation might fill it.
            self.model[0].length, self.model[0].cache = 2, (1, 1)
        assert len(self.model[0].cache) == 2
        if number == 2:
            self.model[2].eval()
            self.model[3].mask[1], self.model[3].slope = 0, 0.5


class Objects(Program):
    """It holds all that is in its dict under other names too."""

    def build(self):
        @dataclasses.dataclass
        class Progress:
            steps: int = 0

        self.held = [
            self.optimizer,
            Progress(),
            collections.deque(maxlen=2),
            collections.defaultdict(lambda: 1.0),
            lambda steps: 0.1 / steps,
            torch.Generator().manual_seed(1),
            random.Random(1),
            numpy.random.default_rng(1),
            numpy.random.RandomState(1),
            torch.zeros(()),
        ]
        self.state = {"all": {"held": self.held[:], "began": time.time()}}

    def update(self, number):
        optimizer, progress, recent, counts, rate, torchs, pythons, new, old, total = self.held
        progress.steps += 1
        counts[number % 2] += 1
        recent.append(torch.rand((), generator=torchs).item() + pythons.random())
        total += sum(recent) + new.random() + old.rand() + sum(counts.values())
        optimizer.param_groups[0]["lr"] = rate(progress.steps) / total.item()
        optimizer.step()


class Averaged(Program):
    """One copy is inside an object of the state, and one is made in mid-run."""

    def build(self):
        self.shadow, self.later = copy.deepcopy(self.model), {}
        methods = {name: getattr(self.shadow, name) for name in ("state_dict", "load_state_dict")}
        self.state |= {"average": SimpleNamespace(**methods), "later": self.later}

    def update(self, number):
        self.optimizer.step()
        for each in (self.shadow, self.later.setdefault("copy", copy.deepcopy(self.model))):
            for ours, theirs in zip(each.parameters(), self.model.parameters(), strict=True):
                ours.data.lerp_(theirs.data, 0.5)

    def result(self):
        return self.shadow.state_dict(), self.later["copy"].state_dict()


class Doubles(Program):
    def build(self):
        self.model.double()
        self.model.register_parameter("odd", nn.Parameter(torch.ones(3)))
        self.optimizer = self.state["optimizer"] = optim.SGD(self.model.parameters(), 0.1)

    def loss(self, inputs):
        return super().loss(inputs.double()) + self.model.odd.sum()


class Sparse(Program):
    def build(self):
        self.model = nn.ModuleList(nn.Embedding(20, 2, sparse=True) for _ in range(2))
        self.optimizer = self.state["optimizer"] = optim.SparseAdam(self.model[0].parameters())

    def loss(self, inputs):
        rows = (inputs.flatten() * 5).long() % 20
        # A row whose gradient is zero still moves by its moments.
        return (self.model[0](rows) * self.model[1](rows) * (inputs.view(-1, 1) > 0)).sum()


class Complex(Program):
    def build(self):
        self.model = nn.Sequential(nn.Linear(4, 1, dtype=torch.complex64))
        self.model.odd = nn.Parameter(torch.ones(1))
        self.optimizer = self.state["optimizer"] = optim.Adam(self.model.parameters(), 0.1)

    def loss(self, inputs):
        return (self.model(torch.fft.fft(inputs)).conj() * self.model.odd).abs().mean()


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
@pytest.mark.parametrize(
    "kind", [Outside, Unregistered, Thawing, Annealing, Objects, Averaged, Doubles, Sparse, Complex]
)
def test_it_trains_as_in_plain_torch_and_resumes_with_the_same_bits(tmp_path, kind):
    unbroken = kind().train()
    assert_same(unbroken, kind().train_without_roost(), 1e-14 if kind is Doubles else 1e-5)
    kind().train(tmp_path, until=3)
    assert_same(kind().train(tmp_path), unbroken)


def test_local_sgd_keeps_the_precision_of_doubles():
    program = Doubles()
    program.options["sync"] = LocalSGD(every=2)
    assert_same(program.train(), Doubles().train_without_roost(), 1e-14)


@pytest.mark.parametrize("seed", range(6))
def test_any_optimizer_with_any_type_and_shape_resumes_at_any_step(tmp_path, seed):
    class Mixed(Program):
        def build(self):
            self.model = assortment = Assortment(seed, parts=8)
            self.state, self.loss, self.update = assortment.state, assortment, assortment.update

    Mixed().train(tmp_path, until=random.Random(seed).randint(1, STEPS - 1))
    assert_same(Mixed().train(tmp_path), Mixed().train())


def test_a_model_that_is_built_in_another_order_resumes(tmp_path):
    class Heads(Program):
        def build(self):
            heads = {name: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)) for name in "abc"}
            self.model = nn.ModuleDict([(name, heads[name]) for name in self.order])
            self.optimizer = self.state["optimizer"] = optim.Adam(self.model.parameters(), 0.1)

        def loss(self, inputs):
            return sum(head(inputs + i).exp().mean() for i, head in enumerate(self.model.values()))

    Heads(order="abc").train(tmp_path, until=3)
    with edited(), pytest.raises(MismatchError, match=r"has c\.0\.weight where"):
        Heads(order="cab").train(tmp_path)
    assert_same(Heads(order="cab").train(tmp_path), Heads(order="abc").train())


def test_every_kind_of_tensor_comes_back_as_it_was(tmp_path):
    class Tagged(torch.Tensor):
        pass

    class Holding(Program):
        def build(self):
            self.state["values"] = self.values = {}
            self.model.register_buffer("packed", Packed.of(torch.zeros(3)))

        def update(self, number):
            if number == 1:
                self.values |= values()
                self.model.packed.codes += 3

    def values():
        tagged = torch.ones(2).as_subclass(Tagged)
        tagged.tag = "mine"
        return {
            "empty": torch.empty(0, 2),
            "strided": torch.arange(6400.0).view(80, 80).t()[::2],
            "flags": torch.tensor([True, False]),
            "channels": torch.ones(8, 8, 8, 8).contiguous(memory_format=torch.channels_last),
            "conjugate": torch.tensor([1j]).conj(),
            "sparse": torch.eye(3).to_sparse(),
            "parameter": nn.Parameter(torch.ones(1)),
            "tagged": tagged,
        }

    Holding().train(tmp_path, until=3)
    (resumed := Holding()).train(tmp_path)
    assert_same(resumed.values, values())
    assert list(map(type, resumed.values.values())) == list(map(type, values().values()))
    assert resumed.values["channels"].stride() == values()["channels"].stride()
    assert (resumed.values["tagged"].tag, resumed.model.packed.codes.tolist()) == ("mine", [3] * 3)


class Scripted(Program):
    """Runs the statements `before`, `in_share` and `after`, which see its attributes."""

    before = in_share = after = ""

    def build(self):
        self.counts = self.state["counts"] = {"tokens": 0, "bias": nn.Parameter(torch.ones(1))}
        self.gain = torch.ones(1)

    def run(self, statement, **names):
        exec(statement, globals() | names | {"self": self}, vars(self))

    def begin(self):
        self.run(self.before)

    def loss(self, inputs):
        self.run(self.in_share)
        return super().loss(inputs) * self.gain.sum()

    def update(self, number):
        self.run(self.after or "optimizer.step()", number=number)


@pytest.mark.parametrize(
    ("statements", "words"),
    [
        ({"in_share": "counts['tokens'] += 1"}, r"state\['counts'\] changed before"),
        ({"in_share": "model[3].bias.data += 1"}, "3.bias changed before"),
        ({"after": "optimizer.zero_grad(); optimizer.step()"}, "remove zero_grad"),
        ({"after": "optimizer.zero_grad(False); optimizer.step()"}, "remove zero_grad"),
        ({"after": "number % 3 or optimizer.step()"}, "once in 3 steps.*raise shares"),
        ({"after": "replica.once(model[0].reset_parameters)"}, "0.weight changed inside once"),
        (
            {"before": "ema = copy.deepcopy(model)", "after": "ema[3].bias.data += number == 4"},
            "Sequential.* changes in the loop",
        ),
        ({"before": "scaler = torch.GradScaler('cpu'); scaler.scale(gain)"}, "has a GradScaler"),
        ({"before": "optimizer = optim.Adam(model.parameters())"}, "Adam `optimizer` outlives"),
        (
            {"after": "if number == 4: decay = lr_scheduler.StepLR(optimizer, 1)"},
            "StepLR.* outlives",
        ),
        (
            {"before": "gain.requires_grad_()", "after": "gain.data -= gain.grad"},
            r"\[1\] is trained",
        ),
        ({"after": "if number == 4: model[3] = nn.Linear(4, 1)"}, "3.weight has been added, rem"),
        ({"after": "model.register_buffer('new', gain)"}, "new has been added"),
        ({"after": "optimizer.add_param_group({'params': torch.ones(7)})"}, r"shape \[7\]"),
        ({"after": "counts['bias'] = counts['bias'] + 1"}, r"\['bias'\] is trained, and has been"),
        ({"after": "counts['rate'] = lambda: 1"}, r"state\['counts'\] must be picklable"),
    ],
)
def test_what_cannot_be_right_is_refused_by_name(statements, words):
    with pytest.raises((RuntimeError, TypeError), match=words):
        Scripted(**statements).train()


@pytest.mark.parametrize(
    "statements",
    [
        {"before": "optimizer = optim.SGD(model.parameters(), 0.1)"},
        {"after": "optim.Adam(model.parameters()).step()"},
        {"after": "number == 2 and optimizer.zero_grad(); number == 1 or optimizer.step()"},
        {"before": "gain.requires_grad_()"},
        {"in_share": "model[0].requires_grad_(not model[0].weight.requires_grad); model.train()"},
    ],
)
def test_what_only_looks_like_a_mistake_is_not(statements):
    assert_same(Scripted(**statements).train(), Scripted(**statements).train_without_roost(), 1e-5)


class Tuned(Scripted):
    at, gamma, clip, best, lr, temperature = (2,), 0.5, 1.0, 100, 0.1, 0.07
    first, kind, weights = 0, "mse", (1 / 3, 16384)

    def build(self):
        self.optimizer = optim.Adam([*self.model.parameters()][self.first :], torch.tensor(self.lr))
        self.schedule = lr_scheduler.MultiStepLR(self.optimizer, self.at, self.gamma)
        self.model.register_buffer("temperature", torch.tensor(self.temperature))
        self.gain, self.notes = torch.ones(1), {"clip": self.clip, "best": self.best}
        self.notes |= {"kind": self.kind, "weights": torch.tensor(self.weights)}
        self.notes["seed"] = random.SystemRandom().randrange(50)
        self.state = {"optimizer": self.optimizer, "schedule": self.schedule, "notes": self.notes}

    def update(self, number):
        self.optimizer.step()
        self.schedule.step()
        self.notes["best"] -= 1


def test_a_changed_constant_is_used_after_a_resume(tmp_path):
    (first := Tuned()).train(tmp_path, until=3)
    (second := Tuned(gamma=0.25, at=[2, 5], clip=0.3, temperature=0.1, best=0.5)).train(tmp_path)
    assert [second.notes[key] for key in ("clip", "best")] == [0.3, 100 - STEPS]
    assert second.notes["seed"] == first.notes["seed"]
    assert second.model.temperature == torch.tensor(0.1)
    assert second.schedule.get_last_lr() == [pytest.approx(0.1 * 0.5 * 0.25)]
    with edited():
        settings = {"best": 0.5, "kind": "--other", "weights": (2 / 3, 32768)}
        (third := Tuned(**settings)).train(tmp_path)
    assert third.notes["kind"] == "--other"
    assert_same(third.notes["weights"], torch.tensor(settings["weights"]))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"best": 50}, r"state\['notes'\]\['best'\] is 50 here and was 100"),
        ({"first": 1}, "params in group 0 of optimizer is 3 with"),
        ({"lr": 0.5}, "lr in group 0 of optimizer is 0.5"),
        ({"before": "optimizer.param_groups[0]['eps'] = 1"}, "sets eps in group 0 of optimizer"),
        ({"before": "model[0].requires_grad_(False)"}, "sets requires_grad of 0.weight"),
    ],
)
def test_a_change_that_a_checkpoint_would_undo_is_refused(tmp_path, change, words):
    Tuned().train(tmp_path, until=3)
    with edited(), pytest.raises(MismatchError, match=words):
        Tuned(**change).train(tmp_path)


def test_the_same_code_before_the_loop_is_no_change(tmp_path):
    before = "optimizer.param_groups[0]['lr'] /= 2; model[0].weight.data[0, 1] += 1"
    Tuned(before=before).train(tmp_path, until=3)
    assert_same(Tuned(before=before).train(tmp_path), Tuned(before=before).train())


def test_a_checkpoint_is_also_written_when_the_last_is_too_old(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpointer, "MAX_SECONDS_BETWEEN", 0)
    Program().train(tmp_path, until=100)
    assert sorted(path.name[-1] for path in tmp_path.glob("step-*")) == ["4", "5", "6"]


def by_epochs(folder, until=None, patience=99):
    program, seen = Program(), []
    counts = program.state["counts"] = {"epochs": 0}
    checkpoints = Checkpoints(folder, every=1)
    replica = Replica(program.model, program.state, shares=1, data=batch, checkpoints=checkpoints)
    try:
        for epoch in range(1, 4):
            for step in replica.steps(4 * epoch):
                if step.number == until:
                    return None
                for share in step.shares():
                    share.backward(program.loss(share.batch))
                program.optimizer.step()
            seen.append((step.number, step.metrics["loss"]))
            counts["epochs"] += 1
            if counts["epochs"] == patience:
                break
        return replica.once(lambda: (seen, step.leader))
    finally:
        end_process_of(replica)


def test_code_after_a_loop_that_is_over_has_its_last_step_and_cannot_end_the_script(tmp_path):
    by_epochs(tmp_path / "broken", until=12)
    with pytest.raises(RuntimeError, match="not come back to its loop, which is at step 11"):
        by_epochs(tmp_path / "broken", patience=3)
    whole = by_epochs(tmp_path / "whole")
    assert by_epochs(tmp_path / "broken") == whole
    assert by_epochs(tmp_path / "broken") == whole  # From the last step's checkpoint.


def in_two_phases(folder, until=None, lr=0.01):
    program = Program()
    model, optimizer = program.model, optim.Adam(program.model[3].parameters())
    replica = Replica(model, shares=1, data=batch, checkpoints=Checkpoints(folder, every=1))
    try:
        for total in (2, 6):
            for step in replica.steps(total):
                if step.number == until:
                    return None
                for share in step.shares():
                    share.backward(program.loss(share.batch))
                optimizer.step()
                optimizer.param_groups[0]["lr"] *= 0.9
            if total == 2:
                optimizer.add_param_group({"params": model[0].parameters()})
                optimizer.param_groups[0]["lr"] = lr
    finally:
        end_process_of(replica)
    return model.state_dict()


def test_code_between_loops_may_add_a_group_and_may_not_be_edited_in_vain(tmp_path):
    in_two_phases(tmp_path / "broken", until=5)
    with pytest.raises(MismatchError, match="sets lr in group 0"):
        in_two_phases(tmp_path / "broken", lr=0.5)
    assert_same(in_two_phases(tmp_path / "broken"), in_two_phases(tmp_path / "whole"))


def keeping_the_best(folder, until=None):
    program, best, saved = Program(), {"score": 0}, []
    model, optimizer = program.model, program.optimizer
    replica = Replica(
        model, {"best": best}, shares=1, data=batch, checkpoints=Checkpoints(folder, every=1)
    )
    try:
        for total in (2, 4, 6, 8):
            order = torch.randperm(4) if total > 2 else torch.arange(4)
            for step in tqdm(replica.steps(total), disable=True):
                if step.number == until:
                    return None
                for share in step.shares():
                    share.backward(program.loss(share.batch[:, order]))
                optimizer.step()
            assert step.number == total
            optimizer.param_groups[0]["lr"] -= 0.01
            if (score := replica.once(lambda: replica.completed)) > best["score"]:
                best["score"] = score
                replica.once(lambda: saved.append(best["score"]))
    finally:
        end_process_of(replica)
    assert saved[-1] == 8
    return model.state_dict()


def test_calls_of_once_between_loops_keep_their_results_and_their_seeds(tmp_path):
    keeping_the_best(tmp_path / "broken", until=8)
    assert_same(keeping_the_best(tmp_path / "broken"), keeping_the_best(tmp_path / "whole"))


def test_a_plain_script_that_stops_itself_goes_on_when_it_is_run_again(tmp_path):
    for last in (3, 5):
        model = nn.Linear(1, 1)
        replica = Replica(model, shares=1, checkpoints=Checkpoints(tmp_path, every=2))
        for count, step in enumerate(replica.steps(), 1):
            for share in step.shares():
                share.backward(model.weight.sum())
            if count == 3:
                replica.stop()
        assert replica.completed == last
        end_process_of(replica)


def test_a_bug_in_the_writer_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.distributed.checkpoint, "save", lambda: None)
    with pytest.raises(TypeError, match="unexpected keyword"):
        Program().train(tmp_path, until=2)
