"""The last resort: checkpoints, and resuming from them."""

import copy
import json
import os
import resource
import shutil
import signal

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import roost
from obedience import SCRIPT, Run, alone
from roost.ft import Checkpoints, DiLoCo, MismatchError, Replica, StateLostError
from support import Job, end_process_of, kill_at_once, wait_for

pytestmark = pytest.mark.usefixtures("signals_as_they_were")


def train(folder, total, lr=0.1, any_platform=False, **options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(8, 32, 3), torch.nn.Dropout())
    model = model.to(memory_format=torch.channels_last)
    optimizer, notes = torch.optim.Adam(model.parameters(), lr), {"empty": torch.empty(0)}
    checkpoints = folder and Checkpoints(folder, every=2, keep=2, any_platform=any_platform)
    state = {"optimizer": optimizer, "notes": notes}
    replica = Replica(model, state, shares=2, checkpoints=checkpoints, **options)
    began = replica.completed
    for step in replica.steps(total):
        for share in step.shares():
            share.backward(model(torch.randn(1, 8, 4, 4)).square().mean())
        optimizer.step()
    end_process_of(replica)
    return began, model.state_dict(), replica.run_id


@pytest.fixture
def saved(tmp_path):
    train(tmp_path / "checkpoints", 6)
    return tmp_path / "checkpoints"


def assert_same(weights, expected):
    torch.testing.assert_close(weights, expected, rtol=0, atol=0, check_stride=True)


def test_a_plain_process_resumes_with_the_same_bits_and_torch_reads_its_weights(tmp_path, capsys):
    _, at_six, run_id = train(tmp_path, 6)
    assert sorted(p.name for p in tmp_path.glob("[!.]*")) == ["step-00000004", "step-00000006"]
    dcp_to_torch_save(tmp_path / "step-00000006/rank-0", tmp_path / "plain.pt")
    assert torch.equal(torch.load(tmp_path / "plain.pt")["model.0.weight"], at_six["0.weight"])

    began, weights, same_id = train(tmp_path, 9)
    assert (began, same_id) == (6, run_id)
    assert_same(weights, train(None, 9)[1])
    assert "resumed from the checkpoint of step 6" in capsys.readouterr().err


def in_phases(folder, crash_at=None, **options):
    """Code before and between its loops changes the state, and the first loop ends early."""
    torch.manual_seed(0)
    model = torch.nn.Linear(40, 40)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    best = {"weights": model.state_dict()}
    state = {"optimizer": optimizer, "best": best}
    replica = Replica(model, state, shares=1, checkpoints=Checkpoints(folder, every=1), **options)
    best["count"] = replica.once(lambda: 100)
    for total in (None, 6, 9):
        for step in replica.steps(total):
            for share in step.shares():
                share.backward(model(torch.randn(40)).square().mean())
            if step.number == crash_at:
                end_process_of(replica)
                return None
            optimizer.step()
            best["count"] += 1
            if step.number == 2:
                best["weights"] = copy.deepcopy(model.state_dict())
            if step.number == 3:
                break
        optimizer.param_groups[0]["lr"] /= 2
        best["count"] += replica.once(lambda: replica.completed)
    end_process_of(replica)
    return model.state_dict(), best


@pytest.mark.parametrize("crash_at", [2, 3, 5, 7, 8, None])
def test_a_script_of_several_loops_resumes_anywhere(tmp_path, crash_at):
    in_phases(tmp_path / "broken", crash_at)
    assert_same(in_phases(tmp_path / "broken"), in_phases(tmp_path / "unbroken"))


def test_a_resume_between_syncs_keeps_the_writers_work(tmp_path):
    sync = DiLoCo(every=100, lr=1, momentum=0)
    in_phases(tmp_path / "broken", 9, sync=sync)
    resumed = in_phases(tmp_path / "broken", sync=sync)
    assert_same(resumed, in_phases(tmp_path / "unbroken", sync=sync))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "manifest.json"])
@pytest.mark.parametrize("damage", [flip_a_bit, os.unlink, lambda path: os.truncate(path, 9)])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(saved, capsys, name, damage):
    damage(saved / "step-00000006/rank-0" / name)
    began, weights, _ = train(saved, 7)
    assert began == 4
    assert_same(weights, train(None, 7)[1])
    assert f"step 6 is damaged: {saved}/step-00000006/rank-0/{name}" in capsys.readouterr().err
    assert train(saved, 7)[0] == 7


def test_it_never_starts_over_or_goes_on_as_another_run(saved):
    with pytest.raises(MismatchError, match=r"lr in group 0 of optimizer is 0\.2 here and 0\.1"):
        train(saved, 9, lr=0.2)
    with pytest.raises(MismatchError, match="the seed is 1 here and 0"):
        train(shutil.copytree(saved, saved.with_name("seed")), 9, seed=1)
    damaged = shutil.copytree(saved, saved.with_name("damaged"))
    for manifest in damaged.glob("*/*/manifest.json"):
        manifest.write_text("[]")
    with pytest.raises(StateLostError, match=r"every checkpoint in .* is damaged"):
        train(damaged, 9)
    assert len(list(damaged.glob("step-*"))) == 2


def test_another_torch_resumes_only_when_asked_to(saved, monkeypatch):
    def adam_with_a_new_setting(*arguments, adam=torch.optim.Adam):
        optimizer = adam(*arguments)
        optimizer.param_groups[0]["novel"] = True
        return optimizer

    monkeypatch.setattr(torch, "__version__", "9.0")
    monkeypatch.setattr(torch.optim, "Adam", adam_with_a_new_setting)
    copies = (shutil.copytree(saved, saved.with_name(name)) for name in "ab")
    with pytest.raises(MismatchError, match=r"version of torch is 9\.0 here.*--any-platform"):
        train(next(copies), 9)
    with pytest.raises(MismatchError, match="lr in group 0"):
        train(next(copies), 9, lr=0.2, any_platform=True)
    began, weights, _ = train(saved, 9, any_platform=True)
    assert began > 0
    torch.testing.assert_close(weights, train(None, 9)[1], rtol=0, atol=0)


def test_two_jobs_cannot_share_a_folder(tmp_path):
    first = Replica(torch.nn.Linear(1, 1), shares=1, checkpoints=Checkpoints(tmp_path))
    with pytest.raises(roost.RoostError, match="another job keeps its checkpoints"):
        Replica(torch.nn.Linear(1, 1), shares=1, checkpoints=Checkpoints(tmp_path))
    assert first.completed == 0


def kill_all(run):
    resumes = len(run.events("resumed"))
    kill_at_once(run.pids().values())
    run.wait_for(lambda: len(run.events("resumed")) > resumes, "it resumed")
    run.wait_until_whole(run.replicas)
    return run.events("resumed")[-1]["step"]


def test_a_job_survives_the_loss_of_all_replicas_a_full_disk_and_ctrl_c(tmp_path):
    with Run(tmp_path, 3, "--checkpoint-every", 10, "--keep-checkpoints", 2) as run:
        run.wait_for(lambda: run.events("checkpoint"), "a checkpoint")
        with Job(tmp_path, "run", SCRIPT) as intruder:
            assert "another job is running" in intruder.finish(2).stderr

        # The writer stops with its files written and not yet visible, and dies there.
        hook = "from roost.ft._checkpoints import files as f; "
        run.order("any", "saving", hook + "f.is_whole = lambda *_: wait_at('writing')")
        run.wait_for((tmp_path / "writing").exists, "it was writing")
        # On a busy machine it gets that far only when the next checkpoint holds training up.
        [draft] = (run.out / "checkpoints").glob("draft-[1-9]*")
        stuck = int(draft.name.split("-")[1])
        run.wait_for(lambda: run.events("step", step=stuck + 3), "training went on")
        assert kill_all(run) == stuck - 10

        # The limit is not meant for this log, which the trainers open anew at each step.
        os.link(tmp_path / "hashes", tmp_path / "earlier")
        (tmp_path / "nowhere").symlink_to(os.devnull)
        (tmp_path / "nowhere").replace(tmp_path / "hashes")
        run.wait_until_whole(3)  # Now none has the old one open.
        for pid in run.pids().values():
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
        run.wait_for(lambda: run.events("checkpoint_unwritten"), "a write failed")
        run.wait_for_steps(3)
        whole = run.events("checkpoint")[-1]["step"]
        assert kill_all(run) == whole
        assert "File too large" in run.events("checkpoint_unwritten")[0]["cause"]

        before = run.history()[-1]["step"]
        os.killpg(run.process.pid, signal.SIGINT)
        run.finish(130)
    last = run.events("checkpoint")[-1]["step"]
    assert last >= before
    assert f"the same command resumes from step {last}" in run.stderr
    assert f"resumed from the checkpoint of step {whole}" in run.stdout
    assert len(list((run.out / "checkpoints").glob("step-*"))) == 2

    with Run(tmp_path, 3, "--threads", 2) as other:
        assert "holds another run, with --threads 1, not 2" in other.finish(2).stderr
    (tmp_path / "earlier").replace(tmp_path / "hashes")
    with (run.out / "events.jsonl").open("a") as log:
        log.write('{"time": 1, "ev')  # As a power cut leaves it.
    with Run(tmp_path, 2) as run:
        run.wait_for(lambda: len(run.events("resumed")) == 3, "it resumed")
        run.wait_until_whole(2)
        history = run.stop()
    assert run.events("resumed")[-1]["step"] == last
    assert history.items() <= alone(history).items()
    assert len({event["run_id"] for event in run.events("run_started")}) == 1
    with Run(tmp_path, 2) as again:
        assert "finished already" in again.finish().stdout
    manifest = next((run.out / "checkpoints").glob("step-*/rank-0/manifest.json"))
    assert json.loads(manifest.read_text())["format"] == 1


def test_a_job_whose_replicas_all_die_at_one_step_does_not_resume_for_ever(tmp_path):
    (tmp_path / "doomed.py").write_text(
        "import os, torch, roost.ft\nmodel = torch.nn.Linear(1, 1)\n"
        "for step in roost.ft.Replica(model, shares=1).steps():\n"
        "    for share in step.shares(): share.backward(model.weight.sum())\n"
        "    if step.number == 5: os._exit(3)\n"
    )
    with Job(tmp_path, "run", "--replicas", 1, "--checkpoint-every", 2, "doomed.py") as job:
        assert "keeps failing before step" in job.finish(1).stderr
        wait_for(lambda: not job.processes())
