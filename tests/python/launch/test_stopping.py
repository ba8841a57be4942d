"""However a job stops, it keeps the work that it has done."""

import contextlib
import os
import signal

import pytest

from support import Job, wait_for

# A checkpoint's writer waits before its last act for as long as the file `held` exists.
SCRIPT = """
import os, pathlib, sys, threading, time, torch, roost.ft
me = os.environ["ROOST_REPLICA"]

def hold(event, arguments):
    if event == "os.rename" and threading.current_thread().name == "roost-checkpoint":
        pathlib.Path(f"writing-{{me}}").touch()
        while os.path.exists("held"):
            time.sleep(0.01)

sys.addaudithook(hold)
model = torch.nn.Linear(1, 1)
for step in roost.ft.Replica(model, shares=3).steps():
    for share in step.shares():
        time.sleep(0.01)
        {inside}
        share.backward(model.weight.sum())
    model.weight.data += 1
"""


def start(folder, replicas, *flags, inside="", **options):
    (folder / "loop.py").write_text(SCRIPT.format(inside=inside))
    flags = ("--replicas", replicas, "--silence-timeout", 60, *flags)
    return Job(folder, "run", *flags, "loop.py", **options)


def saved_steps(job):
    return [event["step"] for event in job.events("checkpoint")]


@pytest.mark.parametrize(
    "inside",
    [
        "assert step.number < 8",
        "model.bias.data += (me, step.number) == ('1', 8)",
    ],
    ids=["bug", "halt"],
)
def test_a_job_that_fails_finishes_its_checkpoint(tmp_path, inside):
    (tmp_path / "held").touch()
    with start(tmp_path, 2, "--checkpoint-every", 5, inside=inside) as job:
        job.wait_for(lambda: "finishes its checkpoint" in job.stdout, "it waited for the writer")
        (tmp_path / "held").unlink()
        job.finish(1)
    assert saved_steps(job) == [5]
    assert not job.events("resumed", step=0)


def test_a_lone_replica_that_raises_resumes_from_the_checkpoint_that_it_was_writing(tmp_path):
    (tmp_path / "held").touch()
    hiccup = "assert step.number < 8 or not os.path.exists('held')"
    with start(tmp_path, 1, "--checkpoint-every", 5, inside=hiccup) as job:
        job.wait_for(lambda: "finishes its checkpoint" in job.stdout, "it waited for the writer")
        (tmp_path / "held").unlink()
        assert job.wait_for(lambda: job.events("resumed"), "it resumed")[0]["step"] == 5


def test_another_replica_writes_the_last_checkpoint_if_its_writer_dies(tmp_path):
    (tmp_path / "held").touch()
    with start(tmp_path, 3, "--checkpoint-every", 10**6) as job:
        job.wait_until_whole(3)
        job.process.terminate()
        for _ in range(2):
            sign, *_ = job.wait_for(lambda: list(tmp_path.glob("writing-*")), "one began to write")
            sign.unlink()
            os.kill(job.pid(replica=int(sign.name[-1])), signal.SIGKILL)
        (tmp_path / "held").unlink()
        assert "resumes from step" in job.finish(143).stderr


def hang_up_on_all(job):
    for process in job.processes():
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGHUP)


def test_a_terminal_that_closes_ends_the_job_with_a_checkpoint(tmp_path):
    (tmp_path / "held").touch()
    terminal, line = os.openpty()
    with start(tmp_path, 2, inside="print(step.number)", stdout=line, stderr=line) as job:
        os.close(line)
        job.wait_for(lambda: job.events("step"), "it trained")
        os.close(terminal)
        job.process.send_signal(signal.SIGHUP)
        wait_for(lambda: list(tmp_path.glob("writing-*")), "the checkpoint to begin")
        hang_up_on_all(job)  # As the end of a login session does.
        (tmp_path / "held").unlink()
        job.finish(129)
    assert saved_steps(job)[-1] == job.events("step")[-1]["step"]
    assert not job.events("fault")


def test_under_nohup_sighup_does_nothing(tmp_path):
    with start(tmp_path, 2, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)) as job:
        job.wait_until_whole(2)
        hang_up_on_all(job)
        goal = len(job.events("step")) + 30
        job.wait_for(lambda: len(job.events("step")) > goal, "it went on")
    assert not job.events("fault") + job.events("left")
