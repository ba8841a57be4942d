"""Replicas that come and go, under `roost run` and beside a standalone lighthouse."""

import contextlib
import json
import os
import signal
import subprocess

from obedience import SCRIPT, Run, alone, history_in, order
from support import Command, Job, wait_for


def test_replicas_are_added_and_leave_and_the_job_pauses_below_its_minimum(tmp_path):
    variables = "import json; Path('variables').write_text(json.dumps(dict(os.environ)))"
    flags = ("--min-replicas", 2, "--max-restarts", 1)
    with Run(tmp_path, 2, *flags, env={"ROOST_SHARED_MEMORY": "0"}) as run:
        with run.recovering(1):
            run.order(1, "start", variables)
            run.order(1, "forward", "die()")
        with Command(tmp_path, "-m", "roost", "add", run.out, "--replicas", 2) as add:
            add.finish()
        run.wait_until_whole(4)

        os.kill(run.pid(replica=0), signal.SIGTERM)
        run.wait_for(lambda: run.events("left", replica=0), "it left")
        run.order(1, "forward", "die()")
        run.wait_for(lambda: "given up" in run.stdout, "it was given up")
        run.wait_for(lambda: run.history()[-1]["replicas"] == [2, 3], "the new ones went on")
        history = run.stop()
    assert history == alone(history)  # Over TCP.
    assert [fault["replica"] for fault in run.events("fault")] == [1, 1]
    # The survivor ends a step that it has begun, and then waits.
    assert sum(len(step["replicas"]) < 2 for step in run.history()) <= 1
    seen = json.loads((tmp_path / "variables").read_text())
    expected = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
    assert seen.items() >= {**expected, "TORCHELASTIC_RESTART_COUNT": "1"}.items()
    with Command(tmp_path, "-m", "roost", "add", run.out) as add:
        assert "no job is running" in add.finish(2).stderr


def test_a_trainer_that_freezes_before_it_has_joined_is_restarted(tmp_path):
    freeze = (1, "start", "os.kill(os.getpid(), signal.SIGSTOP)")
    with Run(tmp_path, 2, "--silence-timeout", 2, orders=[freeze]) as run:
        run.wait_until_whole(2)
        for pid in run.pids().values():
            os.kill(pid, signal.SIGTERM)
        run.finish(143)
    assert [(fault["replica"], fault["kind"]) for fault in run.events("fault")] == [(1, "silent")]
    assert "the same command resumes from step" in run.stderr


def test_replicas_that_somebody_else_starts_meet_at_a_standalone_lighthouse(tmp_path):
    settings = {"XDG_CONFIG_HOME": str(tmp_path / "config"), "OMP_NUM_THREADS": "1"}

    def start_lighthouse(bind):
        flags = ("--bind", bind, "--state", "views", "--replicas", 2, "--hang-timeout", 3)
        flags += ("--silence-timeout", 60)
        command = Command(tmp_path, "-m", "roost", "lighthouse", *flags, env=settings)
        stack.enter_context(command)
        return command, wait_for(lambda: command.stdout.partition("\n")[0].split()[2:])[0]

    def start_replica(number):
        variables = {**settings, "ROOST_LIGHTHOUSE": address, "ROOST_REPLICA": str(number)}
        return stack.enter_context(Command(tmp_path, SCRIPT, env=variables))

    def wait_until_taken(replica, phase, statement="pass"):
        order(tmp_path, replica, phase, statement)
        wait_for(lambda: not (tmp_path / f"orders/{replica}-{phase}").exists())

    with contextlib.ExitStack() as stack:
        lighthouse, address = start_lighthouse("127.0.0.1:0")
        first, second = start_replica(0), start_replica(1)
        wait_until_taken(1, "committed")
        lighthouse.process.kill()
        lighthouse.process.wait()
        lighthouse, _ = start_lighthouse(address)

        wait_until_taken(0, "forward", "while True: time.sleep(1)")
        third = start_replica(2)
        wait_until_taken(2, "committed")
        second.process.terminate()
        second.finish(143)
        assert "in obey" in first.finish(1).stderr  # It ended itself, with its stack.
        assert "replica 0 is out: it had not finished the step" in lighthouse.stdout

        late = start_replica(0)
        wait_until_taken(0, "committed")
        (tmp_path / "orders/stop").touch()
        for replica in (third, late):
            replica.finish()
        wait_for(lambda: "the job has finished" in lighthouse.stdout)
    history = history_in(tmp_path)
    assert history == alone(history)
    assert (tmp_path / "config/roost/token").stat().st_mode & 0o077 == 0


CHATTY = """
import os, subprocess, sys, time, torch, roost.ft
model = torch.nn.Linear(1, 1)
for step in roost.ft.Replica(model, shares=1).steps(3):
    for share in step.shares():
        share.backward(model.weight.sum())
    print("out", flush=True)
    print("error", file=sys.stderr, flush=True)
    while not os.path.exists("gone"):
        time.sleep(0.01)
    subprocess.run(["echo", "from a child"], check=True)
"""


def test_a_job_outlives_the_reader_of_its_output_and_the_terminal_of_its_errors(tmp_path):
    (tmp_path / "chatty.py").write_text(CHATTY)
    screen, terminal = os.openpty()
    streams = {"stdout": subprocess.PIPE, "stderr": terminal}
    with Job(tmp_path, "run", "--replicas", 1, "chatty.py", **streams) as job:
        os.close(terminal)
        assert job.process.stdout.readline() == b"out\n"
        job.process.stdout.close()
        os.close(screen)
        (tmp_path / "gone").touch()
        job.finish()
    assert job.events("run_finished")
    assert not job.events("fault")


def test_torchruns_flags_are_checked(tmp_path):
    (tmp_path / "script.py").touch()
    for flags, message in [
        (("--nnodes", "3:2", "script.py"), "--nnodes takes N or MIN:N"),
        (("--nnodes", 2, "--replicas", 3, "script.py"), "contradicts --replicas"),
        (("--standalone", "-m", "nowhere.train"), "there is no module nowhere.train"),
        (("--node_rank", 0, "script.py"), "drop --node-rank"),
        (("--sync-every", 5, "script.py"), "--sync-every needs --sync localsgd or diloco"),
        (("--sync", "diloco", "--batch", "exact", "script.py"), "--batch exact needs --sync step"),
    ]:
        with Job(tmp_path, "run", *flags) as job:
            assert message in job.finish(2).stderr
    assert not job.out.exists()


def test_a_run_without_out_says_which_folder_resumes_it(tmp_path):
    (tmp_path / "orders").mkdir()
    with Command(tmp_path, "-m", "roost", "run", "--replicas", 1, SCRIPT) as command:
        wait_for(lambda: (tmp_path / "hashes").exists(), "a step")
        command.process.terminate()
        said = command.finish(143).stderr
    (folder,) = (tmp_path / "runs").iterdir()
    assert f"the same command with --out runs/{folder.name} resumes from step" in said


def test_roosts_flags_after_the_script_get_a_warning(tmp_path):
    (tmp_path / "script.py").touch()
    flags = ("--dry-run", "script.py", "--replicas=2", "--out", "mine")
    with Command(tmp_path, "-m", "roost", "run", *flags) as command:
        (warning,) = command.finish().stderr.splitlines()
    assert "--replicas goes to the script" in warning
    assert "with --replicas 4" in command.stdout


def test_a_drill_that_raises_is_a_fault_of_its_victim(tmp_path):
    spoil = "__import__('roost._run.drills')._run.drills.KINDS.update(kill=lambda drill: 1 / 0)"
    drill = ("--inject", "kill:step=3,replica=1")
    with Run(tmp_path, 2, *drill, orders=[(1, "forward", spoil)]) as run:
        run.wait_for(lambda: run.events("healed"), "it healed")
        run.stop()
    (fault,) = run.events("fault")
    assert (fault["replica"], fault["kind"]) == (1, "exception")
    assert "ZeroDivisionError" in fault["cause"]
