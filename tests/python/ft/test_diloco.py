"""LocalSGD, DiLoCo and streaming DiLoCo."""

import collections
import copy
import importlib
import os
import signal

import pytest
import torch

from roost.ft import DiLoCo, LocalSGD, Replica
from support import REPOSITORY, Job, kill_at_once

SCRIPT = REPOSITORY / "tests/python/scripts/diloco.py"
REFERENCE = {
    0: [(-11, -5), (-17, -23), (-35, -29), (-41, -47), (-59, -53)],
    1: [(-7, -5), (-13, -19), (-27, -25), (-33, -39), (-47, -45)],
}


@pytest.mark.parametrize("delay", [0, 1])
def test_the_reference_values_of_torchft(delay):
    model = torch.nn.Sequential(*(torch.nn.Linear(1, 1, bias=False) for _ in range(2)))
    for layer in model:
        torch.nn.init.ones_(layer.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    sync = DiLoCo(every=6, fragments=list(model), delay=delay, lr=2, momentum=0)
    seen = []
    for step in Replica(model, {"optimizer": optimizer}, shares=2, sync=sync).steps(16):
        if step.number % 3 == 1 and step.number > 1:
            seen.append(tuple(layer.weight.item() for layer in model))
        for share in step.shares():
            share.backward(2 * sum(layer.weight.sum() for layer in model))
        optimizer.step()
    assert seen == REFERENCE[delay]


def plain_diloco(script, total, sync, fragments):
    """Two replicas in one process, with torch's own outer optimizer."""
    shared, _ = script.build()
    replicas = [script.build() for _ in range(2)]
    outer = torch.optim.SGD(
        shared.parameters(), sync.lr, momentum=sync.momentum, nesterov=sync.momentum > 0
    )

    def progress(names):
        def own(model, name):
            return shared.get_parameter(name).detach() - model.get_parameter(name).detach()

        return {name: sum(own(model, name) for model, _ in replicas) / 2 for name in names}

    @torch.no_grad()
    def land(means, alpha):
        outer.zero_grad()
        for name, mean in means.items():
            shared.get_parameter(name).grad = mean
        outer.step()
        for model, _ in replicas:
            for name in means:
                own = model.get_parameter(name)
                own.copy_((1 - alpha) * shared.get_parameter(name) + alpha * own)

    turns, period = collections.deque(fragments), sync.every // len(fragments)
    for step in range(1, total + 1):
        for index, (model, inner) in enumerate(replicas):
            inner.zero_grad()
            first = (step - 1) * script.SHARES + 2 * index
            (sum(script.loss_of(model, first + i) for i in (0, 1)) / 2).backward()
            inner.step()
        if (step + sync.delay) % period == 0:
            on_its_way = progress(turns[0])
        if step % period == 0:
            land(on_its_way, sync.alpha)
            turns.rotate(-1)
    for names in list(turns)[: len(turns) - (total % period == 0)]:
        land(progress(names), 0)
    return shared.state_dict()


HALVES = [["0.weight", "0.bias"], ["1.weight", "1.bias", "2.weight", "2.bias"]]
WHOLE = [HALVES[0] + HALVES[1]]
STREAMING = ("--sync-every", 6, "--sync-fragments", 2, "--sync-delay", 2, "--sync-alpha", 0.25)


@pytest.mark.parametrize(
    ("flags", "sync", "fragments", "total", "tolerance"),
    [
        (("diloco", *STREAMING), DiLoCo(6, 2, delay=2, alpha=0.25), HALVES, 18, 1e-6),
        (("localsgd", "--sync-every", 4, "--sync-quantize"), LocalSGD(4), WHOLE, 10, 5e-4),
    ],
    ids=["streaming", "quantized"],
)
def test_two_replicas_match_a_plain_model(
    tmp_path, monkeypatch, flags, sync, fragments, total, tolerance
):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    script = importlib.import_module("diloco")
    with Job(tmp_path, "run", "--replicas", 2, "--sync", *flags, SCRIPT, total) as job:
        job.finish()
    first, second = (torch.load(tmp_path / f"final-{replica}.pt") for replica in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    expected, initial = plain_diloco(script, total, sync, fragments), script.build()[0].state_dict()
    torch.testing.assert_close(first, expected, rtol=0, atol=tolerance)
    for name, value in first.items():
        assert (value - expected[name]).norm() < (value - initial[name]).norm() / 20
    job.assert_every_share_once(script.SHARES)
    assert len(job.history()) == total


@pytest.mark.parametrize("procs", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_every_share_counts_once_through_kills_slow_healing_and_a_resume(tmp_path, procs):
    (tmp_path / "slow").touch()  # Healing takes several periods, and a pause in the end.
    flags = ("--sync", "diloco", *STREAMING, "--checkpoint-every", 10, "--silence-timeout", 60)
    with Job(
        tmp_path, "run", "--replicas", 3, "--nproc-per-node", procs, *flags, SCRIPT, "null"
    ) as job:
        for count, replica in enumerate((0, 2), 1):
            job.wait_until_whole(3)
            os.kill(job.pid(replica=replica), signal.SIGKILL)
            job.wait_for(lambda count=count: len(job.events("healed")) == count, "it healed")
        job.wait_until_whole(3)
        # The writer of an earlier one may have just joined, and have no work of its own to keep.
        whole = job.history()[-1]["step"]
        job.wait_for(
            lambda: any(each["step"] > whole + 6 for each in job.events("checkpoint")),
            "a checkpoint of steps that all took part in",
        )
        kill_at_once(job.pid(replica=replica) for replica in range(3))
        job.wait_for(lambda: job.events("resumed"), "it resumed")
        job.wait_until_whole(3)
        (tmp_path / "stop").touch()
        job.finish()
    assert job.events("partly_repeated")
    assert all(step["shares"] for step in job.history())
    assert all(len(event["donors"]) == 1 for event in job.events("healed"))
    job.assert_every_share_once(4)
    finals = [torch.load(tmp_path / f"final-{replica}.pt") for replica in range(3)]
    torch.testing.assert_close(finals[:2], finals[1:], rtol=0, atol=0)


def test_bad_settings_are_refused():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
    for settings, message in [
        (lambda: DiLoCo(every=5, fragments=2), "multiple of the 2 fragments"),
        (lambda: DiLoCo(every=4, fragments=2, delay=2), "delay must be from 0 to 1"),
        (lambda: DiLoCo(alpha=2), "alpha"),
        (lambda: DiLoCo(fragments=[model[0]]), r"1\.\w+ is in no fragment"),
        (lambda: DiLoCo(fragments=5), "4 parameters cannot make 5"),
    ]:
        with pytest.raises(ValueError, match=message):
            Replica(copy.copy(model), shares=1, sync=settings())
    with pytest.raises(ValueError, match="needs sync='step'"):
        Replica(model, shares=1, sync="diloco", batch="exact")
