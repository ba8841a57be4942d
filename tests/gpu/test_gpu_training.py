"""Training on GPUs, with at most four procs. `tests/gpu/run` runs this on real ones."""

import os
import signal
from pathlib import Path

import pytest
import torch

from gpus import DEVICE, assert_sums_went, with_one_gpu
from obedience import SCRIPT, Run, assert_as_without_faults
from roost import _compat
from support import Job, kill_at_once
from torchft_support import Hashes

SCRIPTS = Path(__file__).parent / "scripts"


def test_the_bits_survive_kills_a_lack_of_memory_and_a_resume(tmp_path):
    with Run(tmp_path, 3, "--checkpoint-every", 5, env=with_one_gpu()) as run:
        with run.recovering(1):
            run.order(2, "backward", "die_soon()")
        with run.recovering(1) as faults:
            run.order(1, "forward", "torch.empty(1 << 44, device=DEVICE)")
        assert faults[0]["kind"] == ("exception" if DEVICE == "cpu" else "gpu")
        assert DEVICE == "cpu" or "the GPU has run out of memory" in faults[0]["cause"]
        assert [event["replica"] for event in run.events("healed")] == [2, 1]

        run.wait_for(lambda: run.events("checkpoint"), "a checkpoint")
        kill_at_once(run.pids().values())
        run.wait_for(lambda: run.events("resumed"), "it resumed")
        run.wait_until_whole(3)
        history = run.stop()
    assert_sums_went(run, "nccl", ranks=3)
    assert_as_without_faults(tmp_path, history, env=with_one_gpu())


def test_without_nccl_the_bits_are_the_same(tmp_path):
    with Run(tmp_path, 2, steps=8, env=with_one_gpu(ROOST_NCCL="0")) as run:
        history = run.stop()
    assert_sums_went(run, "host", ranks=2)
    assert "warning" not in run.stdout
    assert_as_without_faults(tmp_path, history, env=with_one_gpu())


@pytest.mark.slow
def test_a_kill_in_the_middle_of_nccls_sum_changes_no_bit(tmp_path):
    digests = []
    for replicas in (3, 1):
        flags = ("--replicas", replicas, "--silence-timeout", 60, SCRIPTS / "half_a_sum.py")
        with Job(tmp_path, "run", *flags, out=f"on-{replicas}", env=with_one_gpu()) as job:
            digests.append(job.finish().events("weights")[-1]["digest"])
        if replicas == 3:
            assert [(f["replica"], f["kind"]) for f in job.events("fault")] == [(2, "crash")]
            assert [step["replicas"] for step in job.history()[:2]] == [[0, 1, 2], [0, 1]]
            assert_sums_went(job, "nccl", ranks=3)
    assert DEVICE == "cpu" or int((tmp_path / "sent-before-the-kill").read_text()) > 0
    assert digests[0] == digests[1]


def test_a_model_that_fits_nowhere_stops_the_job(tmp_path):
    (tmp_path / "huge.py").write_text(
        "import roost, torch\ntorch.empty(1 << 44, device=roost.local_device())"
    )
    with Job(tmp_path, "run", "--replicas", 2, "huge.py", env=with_one_gpu()) as job:
        said = job.finish(1).stderr
    assert "the same exception came back" in said
    assert DEVICE == "cpu" or "the GPU has run out of memory" in said


def test_diloco_gives_what_it_does_on_the_cpu(tmp_path):
    flags = ("--replicas", 2, "--sync", "diloco", "--sync-every", 4, "--sync-fragments", 2)
    results = []
    for name, env in (("cpu", {}), ("gpu", with_one_gpu())):
        (folder := tmp_path / name).mkdir()
        with Job(folder, "run", *flags, SCRIPT.with_name("diloco.py"), 9, env=env) as job:
            job.finish()
        results += [torch.load(folder / f"final-{replica}.pt") for replica in (0, 1)]
    assert_sums_went(job, "nccl", ranks=2)
    torch.testing.assert_close(results[2], results[3], rtol=0, atol=0)
    torch.testing.assert_close(results[0], results[2], rtol=0, atol=1e-4)


def test_a_torchft_program_heals(tmp_path):
    hashes = Hashes(tmp_path)
    env = with_one_gpu(Path(_compat.__file__).with_name("path"))
    flags = ("--replicas", 2, "--silence-timeout", 60)
    with Job(tmp_path, "run", *flags, SCRIPT.with_name("torchft_ddp.py"), env=env) as job:
        job.wait_until_whole(2)
        os.kill(job.pid(replica=1), signal.SIGKILL)
        job.wait_for(lambda: job.events("healed", replica=1), "the group healed")
        job.wait_until_whole(2)
        hashes.stop_in(20)
        job.finish()
    assert_sums_went(job, "nccl", ranks=2)
    hashes.assert_one_history()
