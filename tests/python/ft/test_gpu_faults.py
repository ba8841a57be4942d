"""GPUs that fail. Always on the double, since real ones do not do so on request."""

import ctypes
import os
import signal

import pytest

from gpus import (
    ECC,
    HANG,
    NCCL_SYSTEM_ERROR,
    NO_DEVICE,
    OUT_OF_MEMORY,
    driver_double,
    needs_torch_double,
    with_gpus,
)
from obedience import Run, alone, assert_as_without_faults
from support import Job, wait_for

FAIL = "import torch_double; torch_double.fail"
PTRACE_SEIZE, ALL_CHILDREN = 0x4206, 0x40000000


def ask(run, replica, expression):
    answer = run.folder / "answer"
    writing = f"Path('a').write_text(str({expression})); Path('a').rename('answer')"
    run.order(replica, "committed", writing)
    run.wait_for(answer.exists, "it answered")
    text = answer.read_text()
    answer.unlink()
    return text


def gpus_of(run):
    return [ask(run, each, "os.environ['CUDA_VISIBLE_DEVICES']") for each in range(run.replicas)]


@needs_torch_double
def test_a_failing_gpu_is_a_named_fault_and_a_failing_nccl_is_a_warning(tmp_path):
    env = with_gpus(ROOST_NCCL_TIMEOUT="3", ROOST_DOUBLE_GPUS="2")
    with Run(tmp_path, 2, "--max-restarts", 9, env=env) as run:
        run.wait_until_whole(2)
        assert gpus_of(run) == ["0", "1"]

        with run.recovering(1) as faults:
            run.order(0, "forward", f"{FAIL}('*', {ECC})")
        assert (faults[0]["kind"], faults[0]["gpu"]) == ("gpu", "0000:a0:00.0")
        assert "uncorrectable error (ECC" in faults[0]["cause"]

        with run.recovering(2) as faults:
            run.order(0, "start", f"{FAIL}('init', {NO_DEVICE})")
            run.order(0, "forward", "die()")
        assert faults[1]["kind"] == "gpu"
        assert "this host's GPUs are gone" in faults[1]["cause"]

        # An abort that never ends, and a thread that never gets to one.
        for stuck in (("moves", "ncclCommAbort"), ("query_stream",)):
            with run.recovering(1) as faults:
                run.order(1, "committed", "; ".join(f"{FAIL}({each!r}, {HANG})" for each in stuck))
            assert (faults[0]["kind"], faults[0]["replica"]) == ("gpu", 1)
            assert "the GPU hangs" in faults[0]["cause"]

        known = len(run.events("sum_path"))
        run.order(0, "committed", f"{FAIL}('moves', {NCCL_SYSTEM_ERROR})")
        run.wait_for(lambda: len(run.events("sum_path")) == known + 2, "both fell back")
        run.wait_for_steps(3)
        history = run.stop()
    for event in run.events("sum_path")[known:]:
        assert (event["path"], event["cause"]) == (
            "host",
            "it cannot go on: unhandled system error",
        )
    assert run.stdout.count("without NCCL: it cannot go on") == 1
    assert len(run.events("fault")) == 5
    assert_as_without_faults(tmp_path, history, env=with_gpus())


@needs_torch_double
@pytest.mark.parametrize(
    ("failure", "gpus", "replicas_at_the_end"),
    [(f"allocate={OUT_OF_MEMORY}", 3, [0, 1]), ("launch=700", 2, [1])],
    ids=["no memory, and a spare GPU", "illegal addresses, and none"],
)
def test_one_bad_gpu_does_not_stop_the_job(tmp_path, failure, gpus, replicas_at_the_end):
    env = with_gpus(
        ROOST_DOUBLE_FAIL=failure, ROOST_DOUBLE_BAD_GPU="0", ROOST_DOUBLE_GPUS=str(gpus)
    )
    with Run(tmp_path, 2, env=env) as run:
        if gpus == 3:
            run.wait_until_whole(2)
            assert gpus_of(run) == ["2", "1"]
            assert [event["gpu"] for event in run.events("gpu_set_aside")] == ["0000:a0:00.0"]
        else:
            run.wait_for(lambda: "replica 0 keeps failing" in run.stdout, "it was given up")
            run.wait_for_steps(3)
        run.stop()
    assert {(each["replica"], each["gpu"]) for each in run.events("fault")} == {(0, "0000:a0:00.0")}
    assert run.history()[-1]["replicas"] == replicas_at_the_end


@needs_torch_double
def test_a_lone_replica_that_fits_nowhere_tries_one_other_gpu(tmp_path):
    with Run(tmp_path, 1, env=with_gpus(ROOST_DOUBLE_FAIL=f"allocate={OUT_OF_MEMORY}")) as run:
        assert "the GPU has run out of memory" in run.finish(1).stderr
    assert "the same exception came back" in run.stderr
    assert [fault["gpu"] for fault in run.events("fault")][-1] == "0000:a1:00.0"


def test_rocms_aborts_are_named_and_a_restart_waits_for_the_dead_trainers_memory(tmp_path):
    def raising(kind, cause):
        return (
            "import ctypes; roost._core.survey_gpus(); "
            f"ctypes.CDLL('libamdhip64.so.7').double_raise_hsa_event({kind}, {cause})"
        )

    # The model is on the CPU, since torch knows nothing of this double.
    with Run(tmp_path, 2, env=driver_double("rocm", ROOST_DOUBLE_GPUS="2")) as run:
        for event, kind, words in [
            ((1, 1), "gpu", "the GPU hangs"),
            ((0, 16), "gpu", "uncorrectable error"),
            ((0, 1), "exception", "SIGABRT: ROCm reports an illegal memory access"),
        ]:
            with run.recovering(1) as faults:
                run.order(1, "forward", raising(*event))
            assert (faults[0]["kind"], faults[0]["gpu"]) == (kind, "0000:a1:00.0")
            assert words in faults[0]["cause"]

        with run.recovering(1) as faults:  # Its tracer keeps it from going, as a slow driver would.
            victim = run.pid(replica=1)
            assert ctypes.CDLL(None).ptrace(PTRACE_SEIZE, victim, 0, 0) == 0
            try:
                run.order(1, "start", "Path('started').touch()")
                os.kill(victim, signal.SIGKILL)
                wait_for(lambda: run.pid(replica=1) != victim, "its successor")
                run.wait_for_steps(30)
                assert not (tmp_path / "started").exists()
            finally:
                os.waitpid(victim, ALL_CHILDREN)
        assert faults[0]["kind"] == "crash"
        history = run.stop()
    assert history == alone(history)


@needs_torch_double
@pytest.mark.slow
def test_the_trainer_ends_with_the_same_weights_after_a_kill(tmp_path):
    flags = ("--device", "cuda", "--steps", 6, "--seq-len", 16, "--shares", 2)
    weights = []
    # With two as the minimum, the job cannot end before the victim has healed.
    for out, more in (
        ("calm", (1,)),
        ("killed", (2, "--min-replicas", 2, "--inject", "kill:step=2")),
    ):
        with Job(tmp_path, "train", *flags, "--replicas", *more, out=out, env=with_gpus()) as job:
            weights.append((job.finish().out / "model/model.safetensors").read_bytes())
    assert len(job.events("fault")) == len(job.events("healed")) == 1
    assert weights[0] == weights[1]
    assert all("computes on cuda:0" in log.read_text() for log in job.out.glob("logs/replica-*"))
