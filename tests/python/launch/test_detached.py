"""What a detached job keeps in its run folder, also one of the first release."""

import json
import math
import shutil
import signal
import socket

import pytest

from roost._core import Cause
from roost._run import records
from roost._run.events import Called, Committed, Fault, Position
from support import PATIENCE, REPOSITORY, Command, Job, wait_for

# Each lost its controller after step 2, and then replica 1. One was killed in step 11.
RELEASED = REPOSITORY / "tests/python/released/detached-1"


def roost(folder, *arguments, status=0):
    with Command(folder, "-m", "roost", *arguments) as command:
        command.process.wait(PATIENCE)
        assert command.process.returncode == status, command.stderr
        return command.stdout + command.stderr


def released(tmp_path, name):
    """As if it had run on this machine, in a process that is gone."""
    shutil.copy(RELEASED / "train.py", tmp_path)
    run = shutil.copytree(RELEASED / name, tmp_path / "run")
    log_host_agent(run, pid=2**22 + 1)  # Above Linux's highest.
    return run


def log_host_agent(run, pid):
    started = {"time": 1, "event": "proc_started", "role": "host", "host": socket.gethostname()}
    with (run / "events.jsonl").open("a") as log:
        print(json.dumps({**started, "pid": pid}), file=log)


def logged(run, name):
    events = map(json.loads, (run / "events.jsonl").read_text().splitlines())
    return [event for event in events if event["event"] == name]


def test_a_record_comes_back_as_it_was_and_names_nothing_to_run():
    for value in (
        Committed(0, 1, math.inf, 1.0, [0], range(4, 8), False),
        Called(1, 1, [{"@": "path", "value": "\udcff"}]),
        Fault("trainer", 0, Cause.HUNG, "a\nb", "host", Position(3)),
    ):
        assert records.loads(records.dumps(value)) == value
    for name in ("os:system", "roost._common.output:os.system", "roost._run.run_folder:RunFolder"):
        with pytest.raises(ValueError, match="not a record"):
            records.loads(json.dumps({"@": name, "out": "true"}).encode())


def test_a_second_controller_finishes_a_training_from_plain_records(tmp_path):
    flags = ("--steps", 60, "--seq-len", 8, "--shares", 2, "--share-size", 1, "--replicas", 2)
    with Job(tmp_path, "train", *flags, "--detach", "--host-timeout", 600) as job:
        job.wait_for(lambda: job.events("step"), "a step")
        job.process.send_signal(signal.SIGKILL)
        wait_for((job.out / "model").exists, "it finished alone")
        kept = [path for path in (job.out / "work").rglob("*") if path.suffix.startswith(".json")]
        for path in [*kept, *job.out.glob("work/deployment/[0-9]*")]:
            assert all(map(json.loads, path.read_text().split("\n")[:-1]))
        assert "weights_sha256: " in roost(tmp_path, "attach", "run")
        wait_for(lambda: not job.processes(), "its processes ended")
    job.assert_every_share_once(2)
    assert len(job.history()) == 60


def test_a_released_job_that_has_finished_alone_gets_its_log_completed(tmp_path):
    run = released(tmp_path, "finished")
    status = roost(tmp_path, "status", "run")
    assert status.startswith("Finished, without a controller")
    assert "Faults: 1" in status
    assert "Finished 12 steps" in roost(tmp_path, "attach", "run")
    assert [event["step"] for event in logged(run, "step")] == list(range(1, 13))
    assert not (run / "work").exists()
    roost(tmp_path, "report", "run", "--out", "report.html")
    assert logged(run, "fault")[0]["cause"] in (tmp_path / "report.html").read_text()


def test_a_released_job_that_was_killed_resumes_with_all_that_its_journals_had(tmp_path):
    released(tmp_path, "killed")
    assert roost(tmp_path, "status", "run").startswith("Ended, without a controller")
    with Job(tmp_path, "run", "--replicas", 1, "--any-platform", "train.py") as job:
        job.finish()
    assert [event["step"] for event in job.events("step")] == [*range(1, 11), 10, 11, 12]
    assert [(each["kind"], each["replica"]) for each in job.events("fault")] == [("crash", 1)]


def test_a_released_job_that_still_runs_is_left_alone(tmp_path):
    run = released(tmp_path, "killed")
    with Command(tmp_path, "-c", "import roost, signal; signal.pause()") as agent:
        log_host_agent(run, agent.process.pid)
        before = {path: path.is_file() and path.read_bytes() for path in run.rglob("*")}
        advice = "from an earlier version of Roost, and may still be running"
        assert advice in roost(tmp_path, "status", "run")
        for words in (["attach", "run"], ["stop", "run"], ["run", "--out", "run", "train.py"]):
            assert advice in roost(tmp_path, *words, status=2)
        assert {path: path.is_file() and path.read_bytes() for path in run.rglob("*")} == before
