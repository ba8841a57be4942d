"""Needs a cluster: tests/cluster/slurm.sh pytest tests/cluster/test_slurm.py"""

import contextlib
import json
import os
import pickle
import re
import shlex
import shutil
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from obedience import SCRIPT, Run, alone, history_in
from roost.job import JobError, job_load
from roost.job._hosts import LaunchOptions
from roost.job.slurm import SlurmJob
from roost.job.slurm._options import SbatchOptions
from support import PATIENCE, Command, FollowedLog, Job, is_running, kill_at_once, wait_for

pytestmark = pytest.mark.skipif("SLURM_RIG" not in os.environ, reason="needs slurm.sh")

HOSTILE = "a b'c\"d $(touch pwned) `touch pwned` $HOME %j;\n#SBATCH --hold"

# Prints what each host of each mesh says of itself. `job` and `meshes` are defined before it.
ASK = """
import json, os, socket
from roost.actor import Actor, endpoint

class Probe(Actor):
    @endpoint
    def look(self):
        return {**os.environ, "node": socket.gethostname(), "folder": os.getcwd()}

def ask(hosts):
    return list(hosts.spawn_procs().spawn("probe", Probe).look.call().get().values())

state = job.state()
print(json.dumps({name: ask(getattr(state, name)) for name in meshes}), flush=True)
"""


def run(*command, **options):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=PATIENCE, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def queue(field="JobID", *flags):
    return run("squeue", "--noheader", f"--Format={field}:", *flags).splitlines()


def poll(condition, what):
    """Like `wait_for`, but sparing of slurmctld."""
    return wait_for(lambda: condition() or time.sleep(0.05), what)


def of_job(job, field):
    return "\n".join(queue(field, "--states=all", f"--jobs={job}"))


def set_down(node):
    run("scontrol", "update", f"nodename={node}", "state=down", "reason=test")


def program(folder, meshes, arguments="", then=""):
    path = folder / "program.py"
    job = f"meshes = {meshes}\njob = SlurmJob(meshes, {arguments})"
    path.write_text(f"from roost.job.slurm import SlurmJob\n{job}{ASK}{then}")
    return path


def with_startup_code(folder, code):
    """An option for sbatch, with which each Python of the job runs that code first."""
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text(code)
    return f"--export=ALL,PYTHONPATH={folder / 'site'}"


def replace_command(name, script, monkeypatch):
    """With a shell script, in which $usual is the real one."""
    (path := Path("bin", name).absolute()).parent.mkdir()
    path.write_text(f"#!/bin/sh\nusual={shutil.which(name)}\n{script}\n")
    path.chmod(0o755)
    monkeypatch.setenv("PATH", str(path.parent), prepend=os.pathsep)


def nodes_in(answer):
    return {name: [host["node"] for host in hosts] for name, hosts in answer.items()}


def listed(job):
    return [host and host.name for host in job._list_hosts().hosts]


def host_process(node):
    """The `roost host` on that node."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            is_host = process.cmdline()[1:4] == ["-m", "roost", "host"]
            if is_host and process.environ()["SLURMD_NODENAME"] == node:
                return process
    raise AssertionError(f"no host runs on {node}")


def assert_token_is_secret(folder):
    [path] = folder.rglob("token")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
    token = path.read_bytes().strip()
    files = [*folder.rglob("*"), *Path(os.environ["SLURM_RIG"]).rglob("*")]
    files += [*Path("/proc").glob("*/cmdline"), *Path("/proc").glob("*/environ")]
    for file in files:
        with contextlib.suppress(OSError):  # It has gone meanwhile.
            assert file == path or not file.is_file() or token not in file.read_bytes(), file


@pytest.fixture(autouse=True)
def cluster(tmp_path, monkeypatch):
    """Each test must leave the queue empty."""
    monkeypatch.chdir(tmp_path)
    yield
    left = queue()
    if left:
        print(run("scontrol", "show", "job", left[0]), run("sinfo", "--Node", "--format=%N %t %C"))
        print(run("tail", "--lines=40", Path(os.environ["SLURM_RIG"], "slurmctld.log")))
        run("scancel", *left)
    poll(lambda: not queue(), "an empty queue")
    if down := run("sinfo", "--noheader", "--partition=main", "--states=down", "--format=%N"):
        run("scontrol", "update", f"nodename={down.strip()}", "state=resume")
        # SLURM 22.05 still counts a node that has left an exclusive job as taken, which shows
        # once its next job has ended. This has it count anew.
        run("scontrol", "reconfigure")
    # A node that has been resumed is "idle*", and gets no job, until it has answered.
    poll(lambda: set(run("sinfo", "--noheader", "--format=%t").split()) == {"idle"}, "idle nodes")
    assert not left


@contextlib.contextmanager
def launched(hosts, launch_options, **options):
    """Launches a job as `roost run` does."""
    job = SlurmJob({"hosts": hosts}, job_start_timeout=PATIENCE, **options)
    job._launch_options = launch_options
    job.apply()
    try:
        job._await_hosts()
        yield job
    finally:
        job.kill()


def test_a_job_is_launched_once_and_found_again_and_text_stays_text(tmp_path):
    folder = tmp_path / HOSTILE
    folder.mkdir()
    python = folder / "python"
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    options = ["--time 9", "--comment", HOSTILE, "--ntasks-per-node=2", "--gpus-per-task=1"]
    arguments = f"{str(python)!r}, {options!r}, job_name={HOSTILE!r}"
    arguments += ", time_limit='5'"
    path = program(folder, {"a": 3, "b": 1}, arguments)
    variables = {**os.environ, "TEXT": HOSTILE, "SQUEUE_PARTITION": "urgent"}
    (tmp_path / "greeting").write_text("echo Welcome")
    variables["SLURM_OOM_KILL_STEP"] = "1"  # As a batch job has it where OOMKillStep is set.
    variables["BASH_ENV"] = str(tmp_path / "greeting")

    first = json.loads(run(sys.executable, path, cwd=folder, env=variables))
    assert nodes_in(first) == {"a": ["n1", "n2", "n3"], "b": ["n4"]}
    for host in first["a"] + first["b"]:
        assert (host["TEXT"], host["folder"]) == (HOSTILE, str(folder))
        assert (host["CUDA_VISIBLE_DEVICES"], host["SLURM_CPUS_ON_NODE"]) == ("0,1", "4")
        assert host["SLURM_OOM_KILL_STEP"] == "0"
    [job] = queue()
    assert of_job(job, "Name") == of_job(job, "Comment") == HOSTILE
    assert of_job(job, "TimeLimit") == "9:00"
    assert "Listening" in (folder / f".roost/logs/slurm-{job}.out").read_text()
    assert_token_is_secret(folder)

    again = json.loads(run(sys.executable, path, cwd=folder))
    assert [host["SLURM_JOB_ID"] for host in again["a"] + again["b"]] == [job] * 4

    # A job that has been used is not given up for a host that is missing.
    cached = job_load(folder / ".roost/job_state.pkl")
    host_process("n4").kill()
    poll(lambda: None in listed(cached), "the host was dropped")
    impatient = program(folder, {"a": 3, "b": 1}, arguments + ", job_start_timeout=0.01")
    with Command(folder, impatient) as command:
        assert "3 of the job's 4 hosts are up" in command.finish(1).stderr
    assert queue() == [job]

    other = program(folder, {"a": 2}, then="job.kill()")
    assert nodes_in(json.loads(run(sys.executable, other, cwd=folder))) == {"a": ["n1", "n2"]}
    assert of_job(job, "State") == "CANCELLED"
    assert not [*tmp_path.rglob("pwned"), *tmp_path.rglob("token")]


def test_inside_an_allocation_only_steps_are_started_and_ended(tmp_path, monkeypatch):
    fails_once = 'mkdir asked 2>/dev/null || exec "$usual" "$@"; echo Socket timed out; exit 1'
    replace_command("squeue", fails_once, monkeypatch)
    then = """
import subprocess
assert subprocess.check_output(["squeue", "-h", "-o%i"]).split() == [os.environb[b"SLURM_JOB_ID"]]
assert subprocess.check_output(["squeue", "-h", "--steps", "-o%j"]).startswith(b"roost-")
job.kill()
assert not subprocess.check_output(["squeue", "-h", "--steps"])
subprocess.run(["srun", "true"], check=True)
try:
    SlurmJob({"hosts": 4}).state()
except RuntimeError as error:
    print(error)
"""
    path = program(tmp_path, {"hosts": 2}, "monarch_port=26611", then)
    answer, refusal = run("salloc", "--nodes=3", "--gpus=6", sys.executable, path).splitlines()
    assert nodes_in(json.loads(answer)) == {"hosts": ["n1", "n2"]}
    assert [host["CUDA_VISIBLE_DEVICES"] for host in json.loads(answer)["hosts"]] == ["0,1"] * 2
    assert refusal.startswith("4 hosts need as many nodes, and SLURM job")
    poll(lambda: not queue(), "the allocation ended")


def test_in_batch_mode_the_script_gets_the_hosts_and_ends_the_job(tmp_path):
    logs = tmp_path / "back\\slash %j"
    path = program(tmp_path, {"hosts": 2}, then="raise SystemExit(7)")
    SlurmJob({"hosts": 2}, log_dir=logs).apply(client_script=path.name)
    [job] = queue()
    poll(lambda: not queue(), "the job ended")
    assert "ExitCode=7:0" in run("scontrol", "show", "job", job)
    [answer] = [line for line in (logs / "slurm.out").read_text().splitlines() if line[0] == "{"]
    hosts = json.loads(answer)["hosts"]
    assert [(host["node"], host["SLURM_STEP_ID"]) for host in hosts] == [("n1", "0"), ("n2", "0")]
    assert not list(tmp_path.rglob("token"))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"partition": "absent"}, "did not take the job.*Invalid partition name"),
        ({"slurm_args": ["--nonsense"]}, "unrecognized option '--nonsense'"),
        ({"slurm_args": ["--hold"], "job_start_timeout": 0.5}, r"0 of .* PENDING \(JobHeldUser\)"),
        ({"slurm_args": ["--nodes=1"]}, "(?s)(FAILED|have ended).*srun: error: .*node"),
        ({"python_exe": "/absent/python"}, "(?s)FAILED.*/absent/python: not found"),
    ],
)
def test_a_job_that_cannot_start_gives_slurms_reason(tmp_path, options, reason):
    with pytest.raises(JobError, match=reason):
        SlurmJob({"hosts": 2}, **options).state()
    assert not list(tmp_path.rglob("token"))


def test_a_missing_sbatch_is_named(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        with pytest.raises(JobError, match=r"cannot run sbatch: No such file.*login node"):
            SlurmJob({"hosts": 1}).state()
    assert not list(tmp_path.rglob("token"))


def test_another_version_is_named(tmp_path):
    older = with_startup_code(tmp_path, "import roost._core; roost._core.VERSION = '0.0.1'")
    with Job(tmp_path, "run", "--on", "slurm", "--replicas", 1, f"--sbatch={older}", SCRIPT) as job:
        assert "n1 has Roost 0.0.1" in job.finish(1).stderr
    assert not list(tmp_path.rglob("token"))


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_job_that_was_launched_earlier_and_is_still_pending_is_cancelled(tmp_path, is_cached):
    def held(timeout):
        return SlurmJob({"hosts": 1}, slurm_args=["--hold"], job_start_timeout=timeout)

    job = held(None if is_cached else 0.1)
    job.apply()
    [number] = queue()
    if is_cached:
        job.dump(tmp_path / ".roost/job_state.pkl")
        job = held(0.1)
    with pytest.raises(JobError, match=f"job {number} is PENDING"):
        job.state()
    assert not job.active


def test_a_command_that_cannot_be_run_is_not_the_end_of_the_job(tmp_path, monkeypatch):
    job = SlurmJob({"hosts": 1}, slurm_args=["--hold"])
    job.apply()
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        with pytest.raises(ConnectionError, match="cannot run squeue"):
            job._list_hosts()
    assert listed(job) == [None]
    job.kill()


@pytest.mark.parametrize("has_folder", [False, True])
def test_another_job_with_the_same_number_is_left_alone(monkeypatch, has_folder):
    other = run("sbatch", "--parsable", "--hold", "--wrap=true").strip()
    replace_command("sbatch", f"echo {other}", monkeypatch)
    job = SlurmJob({"hosts": 1})
    job.apply()
    if not has_folder:
        pickle.loads(job.dumps()).kill()
    assert not job.can_run(job)
    job.kill()
    assert queue() == [other]
    run("scancel", other)


@pytest.mark.parametrize("shares_logs", [False, True])
def test_a_folder_that_the_nodes_cannot_see_is_named(tmp_path, monkeypatch, shares_logs):
    monkeypatch.chdir(os.environ["UNSHARED_FOLDER"])
    with pytest.raises(JobError, match=r"(?s)see .*unshared/.roost.*a folder that all nodes share"):
        SlurmJob({"hosts": 2}, log_dir=tmp_path if shares_logs else None).state()


def test_a_port_that_is_taken_is_named():
    with launched(1, LaunchOptions(), monarch_port=26612, exclusive=False) as job:
        assert job._await_hosts()[0].address == "tcp://n1:26612"
        second = SlurmJob({"hosts": 2}, None, ["-w n[1-2]"], 26612, exclusive=False)
        with pytest.raises(JobError, match=r"(?s)the host on n1 ended.*in use"):
            second.state()


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"slurm_args": "--time=5"}, "a list of strings"),
        ({"slurm_args": ["time=5"]}, "not an option"),
        ({"slurm_args": ["-a0-3"]}, "--array makes several jobs"),
        ({"slurm_args": ["--signal", "USR2@60"]}, "no notice"),
        ({"job_name": "a\0"}, "NUL"),
        ({"monarch_port": 65536}, "from 0 to 65535"),
    ],
)
def test_bad_options_are_refused(options, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        SlurmJob({"hosts": 1}, **options)


def test_an_extra_job_does_not_wait_for_what_the_main_job_did():
    words = ["-H", "--hold", "-d", "singleton", "--depend=after:1", "-b16:00", "--begin", "noon"]
    words += ["-Ma,b", "--clusters=a,b", "--cluster-constraint=c", "--time=5"]
    kept = ["--cluster-constraint=c", "--time=5", "--nodes=1"]
    assert SbatchOptions(words).for_one_of(2, ()) == kept


def test_an_extra_job_that_gives_no_host_is_followed_by_another(tmp_path, monkeypatch, capsys):
    python = tmp_path / "python"
    python.write_text(
        f'#!/bin/sh\n[ $SLURMD_NODENAME != n3 ] && exec {shlex.quote(sys.executable)} "$@"\n'
    )
    python.chmod(0o755)
    monkeypatch.setattr("roost.job._replacement.RETRY_SECONDS", 0)
    with launched(2, LaunchOptions(once=True), python_exe=python) as job:
        job._replace(job._await_hosts()[1], avoid=True)
        assert [host.name for host in job._await_hosts()] == ["n1", "n4"]
    assert re.search(r"in place of n2: SLURM job \d+ is FAILED", capsys.readouterr().err)


def test_a_node_on_which_no_host_starts_again_is_avoided(tmp_path, capsys):
    python = tmp_path / "python"
    python.write_text(
        f'#!/bin/sh\n[ ! -e broken-$SLURMD_NODENAME ] && exec {shlex.quote(sys.executable)} "$@"\n'
    )
    python.chmod(0o755)
    with launched(2, LaunchOptions(once=True), python_exe=python, slurm_args=["-N3"]) as job:
        Path("broken-n2").touch()
        job._replace(job._await_hosts()[1], avoid=False)
        assert [host.name for host in job._await_hosts()] == ["n1", "n3"]
        assert len(queue()) == 1
    assert "in place of n2: none has started on n2" in capsys.readouterr().err


def test_a_silent_host_is_killed_without_the_slurmstepd_that_cgroup_v2_lists(monkeypatch):
    # A real one waits for the other nodes only in a step that has more of them than the rig.
    Path("slurmstepd").symlink_to(shutil.which("cat"))
    with subprocess.Popen(["./slurmstepd"], stdin=subprocess.PIPE) as stepd:
        script = f'"$usual" "$@" || exit; [ $1 != listpids ] || echo {stepd.pid} 1 0 - -'
        replace_command("scontrol", script, monkeypatch)
        with launched(2, LaunchOptions(once=True)) as job:
            silent, other = job._await_hosts()
            frozen = host_process("n1")
            frozen.suspend()
            job._replace(silent, avoid=False)
            new, still = job._await_hosts()
            assert (new.name, still) == ("n1", other)
            assert not is_running(frozen.pid)
            assert stepd.poll() is None


def test_a_lost_host_comes_back_on_its_node_or_in_an_extra_job():
    options = ["--nodelist=n[1-2]", "-x", "n3", "--gpus=4"]
    with launched(2, LaunchOptions(once=True), slurm_args=options) as job:
        kept, crashed = job._await_hosts()
        host_process("n2").kill()
        poll(lambda: listed(job) == ["n1", None], "the host was dropped")
        assert job._list_hosts().reason == "the host on n2 has ended"
        job._replace(crashed, avoid=False)
        job._replace(crashed, avoid=False)
        _, restarted = job._await_hosts()
        assert restarted.name == "n2"
        assert len(queue()) == 1

        # One that is only silent must make room.
        frozen = host_process("n1")
        frozen.suspend()
        job._replace(kept, avoid=False)
        kept, still = job._await_hosts()
        assert (kept.name, still) == ("n1", restarted)
        assert not is_running(frozen.pid)

        # What one copy of the job does, the others know.
        pickle.loads(job.dumps())._replace(restarted, avoid=True)
        still, moved = job._await_hosts()
        assert (still, moved.name) == (kept, "n4")

        set_down("n4")
        poll(lambda: listed(job) == ["n1", None], "the node was dropped")
        job._replace(moved, avoid=False)
        assert [host.name for host in job._await_hosts()] == ["n1", "n5"]

        # A notice that is not SLURM's costs no time in the queue.
        before, jobs = job._await_hosts(), queue()
        for host in before:
            host_process(host.name).terminate()
        assert job._renew()
        poll(lambda: not set(before) & set(job._await_hosts()), "new hosts")
        assert queue() == jobs


def test_a_job_without_a_controller_is_requeued_and_runs_its_command(tmp_path):
    starts = tmp_path / HOSTILE
    command = ["sh", "-c", 'echo "$SLURM_RESTART_COUNT" >>"$0"', str(starts)]

    def wait_for_starts(*counts):
        poll(lambda: starts.exists() and tuple(starts.read_text().split()) == counts, "a start")

    options = ["--signal=B:URG@30"]
    with launched(2, LaunchOptions(on_requeue=command), slurm_args=options) as job:
        [number] = queue()
        run("scancel", "--batch", "--signal=URG", number)
        wait_for_starts("1")
        before = job._await_hosts()
        # A controller that attaches now learns of that notice, and must not requeue the job anew.
        assert job._renew()
        assert (of_job(number, "RestartCnt"), job._await_hosts()) == ("1", before)

        run("sbatch", "--partition=urgent", "--nodes=5", "--output=/dev/null", "--wrap=true")
        wait_for_starts("1", "2")
        assert not set(before) & set(job._await_hosts())

        set_down(batch_node := of_job(number, "BatchHost"))
        poll(lambda: listed(job) == [None, None], "the hosts were dropped")
        assert batch_node not in [host.name for host in job._await_hosts()]
        wait_for_starts("1", "2", "3")

        run("scancel", number)
        assert not job._renew()
        with pytest.raises(JobError, match="CANCELLED"):
            job._list_hosts()


def test_a_dry_run_prints_the_submission_and_touches_nothing(tmp_path):
    flags = "--on", "slurm", "--replicas", 3, "--spares", 1, "--dry-run"
    with Job(tmp_path, "run", *flags, f"--sbatch=--comment={HOSTILE}", SCRIPT) as job:
        words = shlex.split(job.finish().stdout.partition("\n\n")[0])
    assert {"sbatch", "--nodes=4", "--no-kill", f"--comment={HOSTILE}"} <= set(words)
    assert not job.out.exists()
    with Job(tmp_path, "run", *flags, "--sbatch=--wrap=true", SCRIPT) as job:
        assert "--wrap replaces the script" in job.finish(2).stderr


def test_training_outlives_a_trainer_a_node_and_a_notice(tmp_path):
    with Run(tmp_path, 4, "--on", "slurm", out=HOSTILE) as job:
        job.wait_until_whole(4)
        [number] = queue()
        assert {event["host"] for event in job.events("proc_started", role="trainer")} == {
            *("n1", "n2", "n3", "n4")
        }
        assert_token_is_secret(tmp_path)

        os.kill(job.pid(host="n2"), signal.SIGKILL)
        job.wait_for(lambda: job.events("healed"), "the trainer was back")
        job.wait_until_whole(4)

        set_down("n3")
        job.wait_for(lambda: job.events("proc_started", role="trainer", host="n5"), "a new host")
        job.wait_until_whole(4)
        [fault] = job.events("fault", role="host")
        assert fault["host"] == "n3"
        assert len(queue()) == 2
        assert not job.events("resumed")

        run("scancel", "--signal=USR1", number)
        job.wait_for(lambda: job.events("resumed"), "it resumed")
        job.wait_until_whole(4)
        assert (queue(), of_job(number, "RestartCnt")) == ([number], "1")
        history = job.stop()
    assert history == alone(history)
    steps = [event["step"] for event in job.events("step")]
    assert len(steps) == len(set(steps)), "the notice must cost no step"
    assert (job.out / f"logs/slurm-{number}.out").is_file()
    assert not list(job.out.rglob("token"))


def test_a_controller_that_attaches_replaces_a_host_that_was_lost_meanwhile(tmp_path):
    with Run(tmp_path, 2, "--on", "slurm", "--detach") as job:
        job.wait_until_whole(2)
        [node] = {"n1", "n2"} - {job.events("proc_started", role="lighthouse")[-1]["host"]}
        job.process.kill()
        job.process.wait()
        host_process(node).kill()
        with Command(tmp_path, "-m", "roost", "attach", "run") as attached:
            poll(lambda: job.events("proc_started", role="trainer", host=node)[1:], "a new host")
            taken = len(job.events("step")) + 2
            poll(lambda: any(s["replicas"] == [0, 1] for s in job.events("step")[taken:]), "both")
            (tmp_path / "orders/stop").touch()
            attached.finish()
    history = history_in(tmp_path)
    assert history == alone(history)


def test_training_in_the_users_own_batch_job_outlives_the_time_limit(tmp_path):
    (tmp_path / "orders").mkdir()
    command = [sys.executable, "-m", "roost", "run", "--on", "slurm", "--replicas", "1"]
    command += ["--silence-timeout", "60", "--sbatch=--signal=URG@600", "--out", "run", str(SCRIPT)]
    alert = with_startup_code(  # So that the supervisor soon sees a change of the limit.
        tmp_path,
        "import sys\nif 'slurm._supervisor' in str(sys.orig_argv):\n"
        "    import roost.job.slurm._time_limit as limit; limit.REREAD_SECONDS = 0.5",
    )
    # The last task of an array has the array's own number.
    script = f"[ $SLURM_JOB_ID = $SLURM_ARRAY_JOB_ID ] && exec {shlex.join(command)}; sleep 600"
    options = "--parsable", "--requeue", "--time=60", "--array=0-1", alert
    number = run("sbatch", *options, f"--wrap={script}").strip()
    sibling, own = f"{number}_0", f"{number}_1"

    def events(name):
        log = tmp_path / "run/events.jsonl"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        found = [event for event in map(json.loads, lines) if event["event"] == name]
        assert found or queue("JobID", f"--jobs={own}"), Path(f"slurm-{own}.out").read_text()
        return found

    poll(lambda: events("step"), "a step")
    run("scontrol", "update", f"job={own}", "TimeLimit=10")
    poll(lambda: events("host_notice"), "the notice came")
    run("scontrol", "update", f"job={own}", "TimeLimit=60")
    [resumed] = poll(lambda: events("resumed"), "it resumed")
    saved = [each["step"] for each in events("checkpoint") if each["time"] < resumed["time"]]
    assert resumed["step"] == saved[-1] > 0
    assert (of_job(sibling, "State"), of_job(sibling, "RestartCnt")) == ("RUNNING", "0")
    run("scancel", sibling)
    (tmp_path / "orders/stop").touch()
    poll(lambda: not queue(), "the job ended")
    assert (of_job(own, "State"), of_job(own, "RestartCnt")) == ("COMPLETED", "1")
    history = history_in(tmp_path)
    assert history == alone(history)


def test_a_signal_for_the_users_batch_script_costs_no_step_even_without_exec(tmp_path):
    """With cgroups, SLURM signals the script alone, and kills all that is below it once it ends."""
    (tmp_path / "orders").mkdir()
    command = [sys.executable, "-m", "roost", "run", "--on", "slurm", "--replicas", "1"]
    command += [
        "--silence-timeout",
        "60",
        "--checkpoint-every",
        "99999",
        "--out",
        "run",
        str(SCRIPT),
    ]
    line = shlex.join(command)
    script = f'echo $$ >pid; [ "$SLURM_RESTART_COUNT" ] || exec {line}; {line} || sleep 600'
    number = run("sbatch", "--parsable", "--requeue", f"--wrap={script}").strip()
    log = FollowedLog(tmp_path / "run/events.jsonl")

    def wait_for_steps_after(resumes):
        poll(lambda: len(log.read()["resumed"]) == resumes, "it resumed")
        taken = len(log.read()["step"])
        poll(lambda: log.read()["step"][taken + 2 :], "steps")

    wait_for_steps_after(0)
    run("scancel", "--batch", "--signal=USR1", number)
    wait_for_steps_after(1)
    shell = psutil.Process(int(Path("pid").read_text()))
    kill_at_once(process.pid for process in shell.children(recursive=True))
    run("scontrol", "requeue", number)
    wait_for_steps_after(2)
    (tmp_path / "orders/stop").touch()
    poll(lambda: not queue(), "the job ended")
    steps = [event["step"] for event in log.read()["step"]]
    assert len(steps) == len(set(steps))
    history = history_in(tmp_path)
    assert history == alone(history)


def test_a_job_on_one_machine_stops_with_a_checkpoint_before_the_time_limit(tmp_path, monkeypatch):
    number = run("sbatch", "--parsable", "--time=60", "--wrap=sleep 600").strip()
    replace_command("squeue", '"$usual" "$@" | sed "$(cat edit)"', monkeypatch)
    Path("edit").touch()
    Path("sitecustomize.py").write_text(
        "import sys\nif 'run' in sys.orig_argv:\n"
        "    import roost.job.slurm._time_limit as limit; limit.REREAD_SECONDS = 0.5"
    )
    env = {"SLURM_JOB_ID": number, "PYTHONPATH": str(tmp_path)}
    with Run(tmp_path, 1, "--checkpoint-every", 99999, env=env) as job:
        job.wait_for_steps(1)
        Path("edit").write_text("s/|1:00:00|[0-9:]*|/|1:00:00|4:00|/")  # Minutes that are left.
        assert f"resumes from step {job.finish(143).history()[-1]['step']}" in job.stderr
    run("scancel", number)
    poll(lambda: not queue(), "the allocation ended")


def test_the_job_ends_with_a_controller_that_is_killed(tmp_path):
    script = tmp_path / "idle.py"
    script.write_text("import signal; open('started', 'w'); signal.pause()")
    with Job(tmp_path, "run", "--on", "slurm", "--replicas", 1, script) as job:
        job.wait_for((tmp_path / "started").exists, "the script started")
        job.process.kill()
        poll(lambda: not queue() and not job.processes(), "all had ended")
