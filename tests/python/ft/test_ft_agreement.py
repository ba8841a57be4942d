"""Replicas that hold all kinds of state stay alike through kills, and save nothing that differs."""

import json
import random
import re
import textwrap
from pathlib import Path

import pytest
import torch

from support import REPOSITORY, Command, Job

SCRIPT = """
import os, pathlib, signal, sys, time
import torch, roost.ft
from torch import nn

me, steps, options = int(os.environ["ROOST_REPLICA"]), 8, {{}}
torch.manual_seed(0)
model = nn.ModuleDict(dict(net=nn.Linear(4, 1), table=nn.Embedding(100, 4)))
optimizer = torch.optim.Adam(model.parameters(), 0.1)
notes = dict(best=0, average=torch.zeros(5000))
state = dict(optimizer=optimizer, notes=notes)
loss_of = lambda inputs: model.net(inputs + model.table.weight[0]).square().mean()
update = lambda number: optimizer.step()
save = lambda: torch.save((model.state_dict(), notes), sys.argv[1])
data = lambda key: torch.randn(3, 4)

def first(name):
    is_first = not os.path.exists(name)
    pathlib.Path(name).touch()
    return is_first

{before}
replica = roost.ft.Replica(model, state, shares=3, data=data, **options)
for step in replica.steps(steps):
    for share in step.shares():
        share.backward(loss_of(share.batch))
    update(step.number)
    {inside}
replica.once(save)
"""


def start(folder, replicas, *flags, before="", inside="", out="run"):
    (folder / f"{out}.py").write_text(SCRIPT.format(before=textwrap.dedent(before), inside=inside))
    flags = ("--replicas", replicas, "--silence-timeout", 60, *flags)
    return Job(folder, "run", *flags, f"{out}.py", f"{out}.pt", out=out)


def saved(job):
    return torch.load(job.finish().out.with_suffix(".pt"))


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def verify(folder, status):
    with Command(folder, "-m", "roost", "verify", "run") as command:
        return command.finish(status).stderr


EVERYTHING = f"""
sys.path.insert(0, {str(REPOSITORY / "tests/python")!r})
from assortment import Assortment

model.parts = Assortment(seed=SEED, parts=18)
late, norms = nn.Linear(4, 200_000).requires_grad_(False), [nn.BatchNorm1d(4) for _ in "ab"]
model.update([("late", late), *[("a", norms[0]), ("b", norms[1])][:: 1 if me else -1]])
model.register_buffer("queue", torch.zeros(30_000))
gain = nn.Parameter(torch.ones((), dtype=torch.float64))
optimizer.add_param_group(dict(params=[gain]))
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
notes["rate"], model.scale, steps = (lambda number: 1 / number), 1.0, 12
state |= model.parts.state
save = lambda: torch.save((model.state_dict(), gain), sys.argv[1])

def loss_of(inputs):
    loss = model.parts(inputs) + late(model.a(inputs) * model.b(inputs + 9)).square().mean()
    model.queue.data[int(inputs[0, 0] * 100)] += 1
    return loss * gain * (model.scale + model.queue.square().sum())

def update(number):
    if me == number % 3 and number in KILLS and not step.replaying and first(f"kill-{{number}}"):
        os.kill(os.getpid(), signal.SIGKILL)
    model.parts.update(number)
    torch.nn.utils.clip_grad_norm_([p for p in model.parameters() if p.dim() == 1], 1)
    optimizer.step()
    schedule.step()
    model.scale += notes["rate"](number)
    if number == 3:
        optimizer.add_param_group(dict(params=late.requires_grad_().parameters(), lr=0.01))
    if number == 5:
        replica.once(lambda: notes.update(best=model.a(torch.randn(3, 4)).sum().item()))
    model.scale += notes["best"]
"""


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_any_optimizer_with_any_type_and_shape_heals_at_any_step(tmp_path, seed):
    kills = [random.Random(seed).randint(1, 4), random.Random(seed).randint(6, 10)]
    program = EVERYTHING.replace("SEED", str(seed))
    with start(
        tmp_path, 3, "--min-replicas", 3, before=program.replace("KILLS", str(kills))
    ) as job:
        weights = saved(job)
    assert [fault["kind"] for fault in job.events("fault")] == ["crash"] * 2
    assert len(job.events("healed")) == 2
    # In the order of whichever replica the job began with.
    order = "1" if list(weights[0]).index("a.weight") < list(weights[0]).index("b.weight") else "-1"
    calm = program.replace("KILLS", "()").replace("1 if me else -1", order)
    with start(tmp_path, 1, before=calm, out="alone") as alone:
        assert_same(weights, saved(alone))


def test_a_replica_that_heals_without_a_replay_knows_the_buffers_that_change(tmp_path):
    before = """
        model.register_buffer("queue", torch.zeros(30_000))
        def loss_of(inputs):
            model.queue.data[0] += 1
            return model.net(inputs).square().mean()
    """
    inside = "if me == 0 and step.number == 4 and first('kill'): os.kill(os.getpid(), 9)"
    # The others are told of the death before they begin the next step.
    inside += "\n    while step.number == 4 and me and not os.path.exists('back'): time.sleep(0.01)"
    before += "    if os.path.exists('kill'): first('back')"
    with start(tmp_path, 3, "--min-replicas", 3, before=before, inside=inside) as job:
        assert saved(job)[0]["queue"][0] == 8
    assert [event["replayed"] for event in job.events("healed")] == [0]
    assert [fault["kind"] for fault in job.events("fault")] == ["crash"]


def corrupting(target, condition):
    return f"if {condition} and first('hit'): {target}.view(-1)[77] += 1"


def test_what_differs_on_one_replica_is_in_no_checkpoint_and_no_result(tmp_path):
    inside = corrupting("notes['average']", "step.number == 3 and step.leader")
    rarely = ("--hash-every", 0, "--checkpoint-every", 10**6)
    with start(tmp_path, 3, *rarely, before="steps = None", inside=inside) as job:
        job.wait_for((tmp_path / "hit").exists, "it was hit")
        job.process.terminate()
        job.finish(143)
    last = job.events("checkpoint")[-1]["step"] + 3
    [fault] = job.events("fault", kind="diverged")
    assert "the difference is in state['notes']" in fault["cause"]

    (tmp_path / "hit").unlink()
    at_the_end = corrupting("model.table.weight.data", "step.number == steps and step.leader")
    with start(tmp_path, 3, before=f"steps = {last}", inside=at_the_end) as job:
        weights, notes = saved(job)
    assert "the difference is in table.weight" in job.events("fault", kind="diverged")[1]["cause"]
    torch.manual_seed(0)
    torch.nn.Linear(4, 1)
    assert_same(weights["table.weight"][1:], torch.nn.Embedding(100, 4).weight[1:])
    assert not notes["average"].any()

    # As a run has it whose replicas ended with different weights.
    with (job.out / "events.jsonl").open("r+") as log:
        lines = log.readlines()
        lines.insert(-3, json.dumps({**job.events("weights")[0], "digest": "0"}) + "\n")
        log.seek(0)
        log.writelines(lines)
    assert f"the weights after step {last} differ" in verify(tmp_path, 1)


@pytest.mark.parametrize(("victim", "noticed_by"), [("step.leader", 4), ("me == 2", 8)])
def test_routine_checkpoints_compare_their_writer_with_each_peer_in_turn(
    tmp_path, victim, noticed_by
):
    inside = corrupting("notes['average']", f"step.number == 3 and {victim}")
    flags = ("--hash-every", 0, "--checkpoint-every", 2, "--min-replicas", 3)
    with start(tmp_path, 3, *flags, before="steps = 12", inside=inside) as job:
        assert not saved(job)[1]["average"].any()
    [fault] = job.events("fault", kind="diverged")
    assert "the difference is in state['notes']" in fault["cause"]
    assert fault["step"] <= noticed_by + 1


def test_two_replicas_that_differ_at_the_end_save_nothing_and_do_not_verify(tmp_path):
    inside = corrupting("model.table.weight.data", "step.number == steps and me")
    with start(tmp_path, 2, inside=inside) as job:
        assert "the difference is in table.weight" in job.finish(1).stderr
    assert not [*tmp_path.glob("*.pt"), *job.events("checkpoint")]
    assert "its replicas differed" in verify(tmp_path, 1)


@pytest.mark.parametrize(
    ("inside", "words"),
    [
        ("if step.leader: notes['best'] += 1", "state['notes'] differs between the replicas"),
        ("if step.leader: model.eval()", "which modules are in eval mode"),
    ],
)
def test_what_only_the_leader_changes_is_named(tmp_path, inside, words):
    with start(tmp_path, 3, inside=inside) as job:
        assert words in job.finish(1).stderr
    assert not list(tmp_path.glob("*.pt"))


def test_no_work_is_lost_to_dead_workers_to_a_failed_save_or_to_a_later_run(tmp_path):
    before = """
        options["workers"] = 2
        def data(key):
            if key.number in (4, 10, 16, 19) and first(f"worker-{key.number}"):
                os.kill(os.getpid(), signal.SIGKILL)
            return torch.randn(3, 4)
        save = lambda: torch.save((model.state_dict(), notes), f"later/{sys.argv[1]}")
    """
    all_die = "if step.number == 3 and first(f'died-{me}'): os.kill(os.getpid(), signal.SIGKILL)"
    with start(tmp_path, 1, before=before, inside=all_die) as job:
        assert "later" in job.finish(1).stderr
    assert len(list(tmp_path.glob("worker-*"))) == 4
    assert [event["step"] for event in job.events("resumed")][:1] == [0]
    assert {f["kind"] for f in job.events("fault") if "later" not in f["cause"]} == {"crash"}

    (tmp_path / "later").mkdir()
    steps = len(job.events("step"))
    with start(tmp_path, 2, before=before, inside=all_die) as job:
        assert len(job.finish().events("step")) == steps

    def contents():
        return {path: path.read_bytes() for path in job.out.rglob("*") if path.is_file()}

    old = contents()
    more = "steps = 12; options['checkpoints'] = roost.ft.Checkpoints('run/checkpoints', 1, 1)"
    with start(tmp_path, 1, before=more, out="more") as longer:
        assert [event["step"] for event in longer.finish().events("step")] == [9, 10, 11, 12]
    assert contents() == old
    assert [path.name for path in longer.out.glob("checkpoints/step-*")] == ["step-00000012"]


@pytest.mark.parametrize(
    ("inside", "last"),
    [("if step.leader and step.number == 2: replica.stop()", 3), ("if step.number == 4: break", 4)],
)
def test_a_loop_that_ends_early_gets_a_checkpoint_and_verify_saves_nothing(tmp_path, inside, last):
    before = "save, keep = lambda: torch.save(0, 'later/' + sys.argv[1]), save"
    inside = "replica.once(keep)\n    " + inside
    with start(tmp_path, 2, before=before, inside=inside) as job:
        job.finish(1)
    (tmp_path / "later").mkdir()
    (tmp_path / "run.pt").unlink()
    with start(tmp_path, 2, before=before, inside=inside) as job:
        job.finish()
    assert [step["step"] for step in job.events("step")] == list(range(1, last + 1))
    verify(tmp_path, 0)
    assert not (tmp_path / "run.pt").exists()


def test_after_the_loop_a_function_may_change_the_weights_and_an_unseeded_split_is_one(tmp_path):
    (tmp_path / "plain.py").write_text(
        "import os, torch, roost.ft\n"
        "model, held_out = torch.nn.Linear(1, 1), torch.randperm(99)\n"
        "replica = roost.ft.Replica(model, shares=3)\n"
        "for step in replica.steps(2):\n"
        "    for share in step.shares(): share.backward(model.weight.sum())\n"
        "assert torch.equal(held_out, replica.once(lambda: held_out))\n"
        "replica.once(lambda: model.weight.data.fill_(7).item())\n"
        "assert replica.once(model.weight.item) == 7\n"
        "if step.leader and not os.path.exists('hit'): open('hit', 'w').close(); os._exit(3)\n"
    )
    with Job(tmp_path, "run", "--replicas", 3, "plain.py") as job:
        assert "its leader was lost after the last step" in job.finish(1).stderr
    assert [fault["kind"] for fault in job.events("fault")] == ["crash"]


AROUND_A_BREAK = """
import torch, roost.ft
torch.manual_seed(0)
model, notes = torch.nn.Linear(1, 1), dict(scores=torch.zeros(20_000))
optimizer = torch.optim.SGD(model.parameters(), 1)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 0)
replica = roost.ft.Replica(model, dict(notes=notes), shares=2)

def evaluate():
    plateau.step(1)
    notes["scores"][replica.completed] = 1

assert replica.once(lambda: "name") == "name"
for step in replica.steps(100):
    assert replica.once(lambda: step.number) == step.number
    for share in step.shares():
        share.backward(model.weight.sum())
    optimizer.step()
    replica.once(evaluate)
    if step.number == 4:
        break
replica.once(lambda: None)
if step.leader:
    torch.save((optimizer.param_groups[0]["lr"], int(notes["scores"].sum())), "later/result.pt")
"""


def test_what_once_changes_is_shared_and_a_leader_saves_after_a_break_and_a_resume(tmp_path):
    (tmp_path / "plain.py").write_text(AROUND_A_BREAK)
    with Job(tmp_path, "run", "--replicas", 2, "plain.py") as job:
        job.finish(1)
    (tmp_path / "later").mkdir()
    with Job(tmp_path, "run", "--replicas", 2, "plain.py") as job:
        job.finish()
    assert torch.load(tmp_path / "later/result.pt") == (1 / 8, 4)
    assert not job.events("fault", kind="diverged")
    verify(tmp_path, 0)


def test_a_stop_before_the_first_sync_keeps_the_work(tmp_path):
    before = "steps, options = None, dict(sync=roost.ft.DiLoCo(every=10**4))"
    inside = "first('stepped'); time.sleep(0.02)"
    with start(tmp_path, 2, "--checkpoint-every", 10**6, before=before, inside=inside) as job:
        job.wait_for((tmp_path / "stepped").exists, "it had trained")
        job.process.terminate()
        assert "resumes from step" in job.finish(143).stderr
    assert not job.events("step")


@pytest.mark.slow
def test_a_resume_takes_no_more_memory_than_the_training_before_it(tmp_path, monkeypatch):
    # Or glibc keeps some freed tensors, by chance, and the peaks vary by several percent.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "131072")
    before = """
        model.net = nn.Sequential(nn.Linear(4, 1024), *(nn.Linear(1024, 1024) for _ in range(16)))
        optimizer = state["optimizer"] = torch.optim.Adam(model.parameters())
        steps = None
    """
    peaks = []
    for _ in range(2):
        with start(tmp_path, 1, "--checkpoint-every", 2, before=before) as job:
            goal = len(job.events("checkpoint")) + 2
            job.wait_for(lambda job=job, goal=goal: len(job.events("checkpoint")) >= goal, "two")
            status = Path(f"/proc/{job.pid()}/status").read_text()
            peaks.append(int(re.search(r"VmHWM:\s*(\d+)", status)[1]))
            job.process.terminate()
            job.finish(143)
    assert job.events("resumed")
    assert peaks[1] < 1.1 * peaks[0]
