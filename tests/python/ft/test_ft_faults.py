"""`roost run` on a script that fails on command."""

import os
import signal

import psutil
import pytest

from obedience import Run, alone
from support import REPOSITORY, Command, Job, is_running, wait_for


def test_a_kill_in_any_phase_leaves_the_bits_unchanged(tmp_path):
    with Run(tmp_path, 4) as run:
        for phase in ("forward", "backward", "committed", "optimizer"):
            with run.recovering(1) as faults:
                run.order(0, phase, "die()")
            assert (faults[0]["kind"], faults[0]["replica"]) == ("crash", 0)

        with run.recovering(1):  # Replica 3 has one share, so it is in the all-reduce by then.
            run.order(3, "backward", "die_soon()")
        with run.recovering(2):
            run.order(1, "healing", "die()")
            run.order(1, "forward", "die()")
        with run.recovering(2):
            run.order(1, "replaying", "die()")
            run.order(1, "forward", "die()")
        for when in ("die()", "die_soon()"):
            with run.recovering(2):
                run.order("any", "donating", when)
                run.order(2, "forward", "die()")
        with run.recovering(3):
            for replica in (0, 1, 2):
                os.kill(run.pid(replica=replica), signal.SIGKILL)
        history = run.stop()
    assert history == alone(history)
    assert all(event["bytes"] > 0 and event["donors"] for event in run.events("healed"))


def test_the_lighthouse_and_a_supervisor_can_die_too(tmp_path):
    with Run(tmp_path, 3) as run:
        for _ in range(3):
            with run.recovering(1):
                os.kill(run.pid("lighthouse"), signal.SIGKILL)

        # Between the all-reduce and the commit: all have voted, and nobody will hear the decision.
        with run.recovering(2):
            lighthouse = run.pid("lighthouse")
            run.order(0, "backward", f"os.kill({lighthouse}, signal.SIGSTOP); time.sleep(0.2)")
            run.wait_for(lambda: psutil.Process(lighthouse).status() == "stopped", "it froze")
            idle = {}
            run.wait_for(lambda: is_idle(run.pids().values(), idle), "all voted")
            os.kill(run.pid(replica=1), signal.SIGKILL)
            os.kill(lighthouse, signal.SIGKILL)

        def supervisors():
            """The oldest first, which is the lighthouse's."""
            announced = {run.process.pid, *(event["pid"] for event in run.events("proc_started"))}
            light = [p for p in run.processes() if p.pid not in announced and p.num_threads() > 2]
            return sorted(light, key=lambda p: (p.create_time(), p.pid))

        of_lighthouse, of_replica, *_ = supervisors()
        with run.recovering(1) as faults:
            of_lighthouse.kill()
        assert faults[0]["role"] == "lighthouse"
        with run.recovering(1) as faults:
            of_replica.kill()
        assert faults[0]["role"] == "supervisor"
        history = run.stop()
    assert history == alone(history)


def is_idle(pids, memory):
    """True once their CPU time has stood still for a hundred looks."""
    used = round(sum(psutil.Process(pid).cpu_times().user for pid in pids), 2)
    memory[used] = memory.get(used, 0) + 1
    return memory[used] > 100


def test_a_frozen_replica_is_evicted_and_the_other_goes_on(tmp_path):
    with Run(tmp_path, 2, "--silence-timeout", 3, "--inject", "freeze:step=30,replica=1") as run:
        run.wait_for(lambda: run.events("healed"), "it healed")
        with run.recovering(0):  # A held GIL does not stop heartbeats.
            run.order(0, "forward", "import ctypes; ctypes.PyDLL(None).sleep(5)")
            run.wait_for(lambda: not (tmp_path / "orders/0-forward").exists(), "it took the order")
        history = run.stop()
    assert [(fault["replica"], fault["kind"]) for fault in run.events("fault")] == [(1, "silent")]
    assert any(step["replicas"] == [0] for step in run.events("step"))
    assert history == alone(history)


def test_drills_fail_a_collective_and_keep_a_replica_down(tmp_path):
    drills = ("collective:step=10,replica=1,down=1s", "kill:step=20,replica=2,down=1h")
    with Run(tmp_path, 3, "--inject", drills[0], "--inject", drills[1]) as run:
        run.wait_for(lambda: run.events("healed") and run.events("fault", replica=2), "both struck")
        run.wait_for(lambda: run.events("step")[-1]["replicas"] == [0, 1], "the others trained")
        history = run.stop()
    [fault] = run.events("fault", replica=1)
    assert fault["kind"] == "collective"
    assert run.events("proc_started", replica=1)[1]["time"] - fault["time"] > 0.5
    assert len(run.events("proc_started", replica=2)) == 1
    assert history == alone(history)


def test_a_frozen_lighthouse_is_replaced(tmp_path):
    with Run(tmp_path, 2, "--silence-timeout", 3) as run:
        with run.recovering(1) as faults:
            frozen = run.pid("lighthouse")
            os.kill(frozen, signal.SIGSTOP)
        assert (faults[0]["role"], faults[0]["kind"]) == ("lighthouse", "silent")
        assert not is_running(frozen)
        history = run.stop()
    assert history == alone(history)


def test_a_job_that_ends_while_its_controller_is_stopped_is_logged_whole(tmp_path):
    with Run(tmp_path, 3) as run:
        run.wait_until_whole(3)
        trainers = run.pids().values()
        run.process.send_signal(signal.SIGSTOP)
        (tmp_path / "orders/stop").touch()
        wait_for(lambda: not any(map(is_running, trainers)))
        run.process.send_signal(signal.SIGCONT)
        assert len(run.stop()) == len(run.events("step"))
    assert not run.events("fault")


def test_a_hang_and_a_passing_exception_cost_one_restart_each(tmp_path):
    with Run(tmp_path, 3, "--hang-timeout", 4) as run:
        with run.recovering(1) as faults:
            run.order(1, "forward", "while True: time.sleep(1)")
        assert faults[0]["kind"] == "hung"
        assert faults[0]["stack"].splitlines()[-1].endswith("in <module>")
        assert "in obey" in run.stdout
        with run.recovering(1) as faults:
            run.order(2, "backward", "raise OSError('a hiccup')")
        assert faults[0]["kind"] == "exception"
        assert faults[0]["cause"].startswith("Traceback")
        history = run.stop()
    assert history == alone(history)


def test_replicas_that_start_differently_train_one_model_even_if_the_first_dies(tmp_path):
    orders = [(replica, "seeding", f"torch.manual_seed({replica})") for replica in range(3)]
    with Run(tmp_path, 3, orders=[*orders, (0, "donating", "die()")]) as run:
        run.wait_until_whole(3)
        assert run.stop()
    assert [fault["replica"] for fault in run.events("fault")] == [0]


def test_a_replica_that_differs_is_refused_and_told_how(tmp_path):
    with Run(tmp_path, 2) as run:
        with run.recovering(2) as faults:
            run.order(1, "start", "options['width'] = 5")
            run.order(1, "forward", "die()")
        run.stop()
    assert "parameter 0.bias is [5] torch.float32 here and [48]" in faults[1]["cause"]


def test_losing_every_replica_stops_the_job_with_the_first_cause(tmp_path):
    with Run(tmp_path, 2, "--min-replicas", 2, "--checkpoint-every", 0) as run:
        run.wait_until_whole(2)
        first, second = run.pids().values()
        os.kill(second, signal.SIGSTOP)
        os.kill(first, signal.SIGKILL)
        run.wait_for(lambda: run.events("fault"), "the first was noticed")
        os.kill(second, signal.SIGKILL)
        run.finish(1)
    assert run.stderr.startswith("The first cause was in replica 0")
    assert "no replica that holds the newest state is left" in run.stderr
    run.assert_every_share_once(7)


def test_an_exception_after_the_last_step_fails_the_job(tmp_path):
    with Run(tmp_path, 2, orders=[(1, "end", "raise OSError('the disk is full')")]) as run:
        run.wait_until_whole(2)
        (tmp_path / "orders/stop").touch()
        assert "OSError: the disk is full" in run.finish(1).stderr


@pytest.mark.parametrize(
    ("bug", "place"),
    [
        ("raise KeyError('bug')", "rank 0)"),
        (
            "for share in step.shares(): share.backward(loss(share.number - 9 or {}['bug']))",
            "step 3, share 9)",
        ),
    ],
)
def test_a_bug_stops_the_job_with_its_traceback(tmp_path, bug, place):
    loop = "for step in roost.ft.Replica(model, shares=4).steps():\n    "
    (tmp_path / "buggy.py").write_text(
        "import torch, roost.ft\nmodel = torch.nn.Linear(1, 1)\n"
        "def loss(x): return model.weight.sum() * x\n" + (loop if "share" in bug else "") + bug
    )
    with Job(tmp_path, "run", "buggy.py") as job:
        lines = job.finish(1).stderr.splitlines()
    assert lines[0].endswith(place + ":")
    assert lines[1] == "Traceback (most recent call last):"
    assert 'buggy.py", line' in lines[2]
    assert "KeyError: 'bug'" in lines


LOOP = """
import os, pathlib, signal, sys, threading, time, torch, roost.ft
model = torch.nn.Linear(1, 1)
me = os.environ.get("ROOST_REPLICA")
{before}
for step in roost.ft.Replica(model, shares=2).steps(5):
    {inside}
    for share in step.shares():
        share.backward(model.weight.sum())
{after}
"""


def run_loop(folder, *flags, before="", inside="", after=""):
    (folder / "loop.py").write_text(LOOP.format(before=before, inside=inside, after=after))
    return Job(folder, "run", "--replicas", 2, *flags, "loop.py")


def test_a_script_starts_forks_and_ends_as_under_plain_python(tmp_path):
    with run_loop(
        tmp_path,
        before="signal.signal(signal.SIGUSR1, print); log = open(f'log{me}', 'w')",
        inside="os.wait() if os.fork() else sys.exit(0)",
        after="log.write('unclosed'); threading.Timer(1, pathlib.Path(f'late{me}').touch).start()",
    ) as job:
        job.finish()
    assert not job.events("fault")
    assert [(tmp_path / f"log{replica}").read_text() for replica in (0, 1)] == ["unclosed"] * 2
    assert len(list(tmp_path.glob("late?"))) == 2


def test_a_freeze_after_the_last_step_does_not_hold_up_the_end(tmp_path):
    freeze = "if me == '1': os.kill(os.getpid(), signal.SIGSTOP)"
    with run_loop(tmp_path, "--silence-timeout", 3, after=freeze) as job:
        assert "Finished 5 steps" in job.finish().stdout


def test_an_exception_before_the_last_commit_is_survived(tmp_path):
    with run_loop(tmp_path, inside="assert (me, step.number) != ('1', 5)") as job:
        assert "Faults survived: 1." in job.finish().stdout


def test_a_script_that_ends_without_joining_is_no_success(tmp_path):
    with run_loop(tmp_path, before="if me == '1': sys.exit(0)") as job:
        assert "replica 1 ended without making a roost.ft.Replica" in job.finish(1).stderr


@pytest.mark.parametrize(
    ("inside", "message"),
    [
        ("if me == '1': model.bias.data += step.number == 3", "no majority agrees"),
        ("if (me, step.number) == ('1', 3): break", "replica 1 ended at step 2"),
    ],
)
def test_replicas_that_go_separate_ways_stop_the_job(tmp_path, inside, message):
    with run_loop(tmp_path, inside=inside) as job:
        assert message in job.finish(1).stderr


def test_a_replica_that_cannot_start_again_is_given_up_and_the_job_goes_on(tmp_path):
    with Run(tmp_path, 2) as run:
        run.wait_until_whole(2)
        (tmp_path / "orders/broken").touch()
        run.order(1, "forward", "die()")
        run.wait_for(lambda: "given up" in run.stdout, "it was given up")
        assert run.stop()
    assert len(run.events("fault", kind="exception")) == 10


def test_the_example_gives_the_same_checksum_alone_and_through_a_kill(tmp_path):
    example = REPOSITORY / "examples/regression.py"
    with Command(tmp_path, example, env={"OMP_NUM_THREADS": "1"}) as single:
        last = single.finish().stdout.splitlines()[-1]
    with Job(tmp_path, "run", "--replicas", 3, "--inject", "kill:step=100", example) as job:
        assert last in job.finish().stdout.splitlines()
    assert last.startswith("step 500")
    assert len(job.events("fault")) == 1


def test_the_log_has_every_step_although_its_leaders_die_with_steps_unsent(tmp_path):
    with Run(tmp_path, 3) as run:
        for victims in ([0], [0, 1], [0]):
            with run.recovering(len(victims)):
                for victim in victims:
                    run.order(victim, "forward", "die()")
        run.stop()
    steps = [event["step"] for event in run.events("step")]
    assert steps == list(range(1, len(steps) + 1))
