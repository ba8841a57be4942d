"""Training and buffers on GPUs. `make test-gpu` runs this on real ones."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
import torch

from gpus import IS_REAL, only_the_double, with_gpus
from obedience import Run
from roost import _compat
from support import Command, Job, kill_at_once
from torchft_support import Hashes

SCRIPTS = Path(__file__).parent / "scripts"
FAIL = "import torch_double; torch_double.fail"
OUT_OF_MEMORY, NO_DEVICE, ECC, NCCL_SYSTEM_ERROR, HANG = 2, 100, 214, 2, -1

pytestmark = pytest.mark.skipif(
    bool(torch.version.cuda or torch.version.hip) and not IS_REAL,
    reason="this torch has kernels for real GPUs, and the double needs one for the CPU alone",
)


def assert_as_without_faults(folder, history, procs=1):
    with Run(folder / "alone", 1, procs=procs, steps=max(history)[0], env=with_gpus()) as alone:
        assert history == alone.stop()


def test_the_bits_survive_kills_and_a_resume(tmp_path):
    with Run(tmp_path, 3, "--checkpoint-every", 5, env=with_gpus()) as run:
        for phase, statement in (("forward", "die()"), ("backward", "die_soon()")):
            with run.recovering(1):
                run.order(2, phase, statement)
        run.wait_for(lambda: run.events("checkpoint"), "a checkpoint")
        kill_at_once(run.pids().values())
        run.wait_for(lambda: run.events("resumed"), "it resumed")
        run.wait_until_whole(3)
        history = run.stop()
    assert_as_without_faults(tmp_path, history)


@only_the_double
def test_a_failing_gpu_is_a_named_fault_and_a_failing_nccl_is_none(tmp_path):
    def tell(replica, expression):
        answer = tmp_path / "answer"
        writing = f"Path('a').write_text(str({expression})); Path('a').rename('answer')"
        run.order(replica, "committed", f"import torch_double; {writing}")
        run.wait_for(answer.exists, "it answered")
        text = answer.read_text()
        answer.unlink()
        return text

    with Run(tmp_path, 2, "--max-restarts", 9, env=with_gpus(ROOST_NCCL_TIMEOUT="3")) as run:
        run.wait_until_whole(2)
        visible = [tell(replica, "os.environ['CUDA_VISIBLE_DEVICES']") for replica in (0, 1)]
        assert visible == ["0", "1"]
        assert int(tell(0, "torch_double.calls('moves')")) > 0

        with run.recovering(1) as faults:
            run.order(0, "forward", f"{FAIL}('*', {ECC})")
        assert faults[0]["kind"] == "gpu"
        assert "uncorrectable error (ECC" in faults[0]["cause"]

        with run.recovering(2) as faults:
            run.order(0, "start", f"{FAIL}('init', {NO_DEVICE})")
            run.order(0, "forward", "die()")
        assert faults[1]["kind"] == "gpu"
        assert "this host's GPUs are gone" in faults[1]["cause"]

        with run.recovering(1) as faults:
            stuck = f"{FAIL}('moves', {HANG}); {FAIL}('ncclCommAbort', {HANG})"
            run.order(1, "committed", stuck)
        assert (faults[0]["kind"], faults[0]["replica"]) == ("gpu", 1)
        assert "the GPU hangs" in faults[0]["cause"]

        run.order(0, "committed", f"{FAIL}('moves', {NCCL_SYSTEM_ERROR})")
        run.wait_for(lambda: "without NCCL: it cannot" in run.stderr + run.stdout, "it fell back")
        run.wait_for_steps(3)
        history = run.stop()
    assert len(run.events("fault")) == 4
    assert_as_without_faults(tmp_path, history)


@only_the_double
def test_a_model_that_never_fits_stops_the_job(tmp_path):
    env = with_gpus(ROOST_DOUBLE_FAIL=f"allocate={OUT_OF_MEMORY}")
    with Run(tmp_path, 1, env=env) as run:
        assert "the GPU has run out of memory" in run.finish(1).stderr
    assert {fault["kind"] for fault in run.events("fault")} == {"gpu"}


def test_diloco_gives_what_it_does_on_the_cpu(tmp_path):
    flags = ("--replicas", 2, "--sync", "diloco", "--sync-every", 4, "--sync-fragments", 2)
    results = []
    for name, env in (("cpu", {}), ("gpu", with_gpus())):
        (folder := tmp_path / name).mkdir()
        (folder / "keep.py").write_text(
            f"import runpy, torch; save = torch.save\n"
            f"torch.save = lambda state, to: save({{k: v.cpu() for k, v in state.items()}}, to)\n"
            f"runpy.run_path({str(SCRIPTS / 'diloco.py')!r}, run_name='__main__')"
        )
        with Job(folder, "run", *flags, "keep.py", 9, env=env) as job:
            job.finish()
        results += [torch.load(folder / f"final-{replica}.pt") for replica in (0, 1)]
    torch.testing.assert_close(results[2], results[3], rtol=0, atol=0)
    torch.testing.assert_close(results[0], results[2], rtol=0, atol=1e-4)


def test_a_torchft_program_heals(tmp_path):
    hashes = Hashes(tmp_path)
    env = with_gpus(Path(_compat.__file__).with_name("path"))
    flags = ("--replicas", 2, "--silence-timeout", 60)
    with Job(tmp_path, "run", *flags, SCRIPTS / "torchft_ddp.py", env=env) as job:
        job.wait_until_whole(2)
        os.kill(job.pid(replica=1), signal.SIGKILL)
        job.wait_for(lambda: job.events("healed", replica=1), "the group healed")
        job.wait_until_whole(2)
        hashes.stop_in(20)
        job.finish()
    hashes.assert_one_history()


@pytest.mark.parametrize("shared_memory", ["1", "0"], ids=["same host", "between hosts"])
def test_buffers_on_gpus(tmp_path, shared_memory):
    env = with_gpus(ROOST_SHARED_MEMORY=shared_memory)
    with Command(tmp_path, SCRIPTS / "gpu_buffers.py", env=env) as command:
        assert command.finish().stdout == "[1, 2, 3, 4] [1, 2, 3, 4] [1, 2, 7, 8]\n"


@pytest.mark.slow
def test_distributed_tensors_on_gpus(tmp_path):
    with Command(tmp_path, SCRIPTS / "gpu_tensors.py", env=with_gpus()) as command:
        assert command.finish().stdout == "cuda\n"


@pytest.mark.slow
def test_the_trainer_ends_with_the_same_weights_after_a_kill(tmp_path):
    flags = ("--device", "cuda", "--steps", 40 if IS_REAL else 6, "--seq-len", 16, "--shares", 2)
    weights = []
    for out, more in (("calm", (1,)), ("killed", (2, "--inject", "kill:step=2"))):
        with Job(tmp_path, "train", *flags, "--replicas", *more, out=out, env=with_gpus()) as job:
            weights.append((job.finish().out / "model/model.safetensors").read_bytes())
    assert len(job.events("fault")) == 1
    assert weights[0] == weights[1]
    assert all("computes on cuda:0" in log.read_text() for log in job.out.glob("logs/replica-*"))


@pytest.mark.skipif(not IS_REAL, reason="torch has no collectives on the double")
def test_sharded_replicas(tmp_path):
    count = "import torch; print(torch.cuda.device_count())"
    with Command(tmp_path, "-c", count, stderr=subprocess.DEVNULL) as command:
        if int(command.finish().stdout) < 4:
            pytest.skip("it needs four GPUs")
    with Run(tmp_path, 2, procs=2, env=with_gpus()) as run:
        with run.recovering(1):
            run.order("1.1", "backward", "die()")
        history = run.stop()
    assert_as_without_faults(tmp_path, history, procs=2)
