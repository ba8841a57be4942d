"""roost.job without a scheduler, `roost host`, and jobs that are steered from another shell."""

import os
import pickle
import re
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from obedience import Run, alone, history_in
from roost.actor import Actor, Channel, SupervisionError, attach_to_workers, this_host
from roost.job import JobState, JobTrait, LocalJob, ProcessJob, job_loads
from support import PATIENCE, REPOSITORY, Command, is_running, wait_for

STORED_JOBS = REPOSITORY / "tests/python/released/jobs"

pytestmark = pytest.mark.usefixtures("unowned")

PROGRAM = """
import os, sys
from roost.actor import Actor, endpoint
from roost.job import ProcessJob

class Probe(Actor):
    @endpoint
    def look(self):
        return os.getppid(), os.environ["WORD"]

job = ProcessJob({"trainers": 2, "judges": 1}, env={"WORD": sys.argv[1]})
state = job.state()
assert (len(state.trainers), len(state.judges), job.active) == (2, 1, True)
print(*state.trainers.spawn_procs().spawn("probe", Probe).look.call().get().get(0), sep="\\n")
if sys.argv[2:]:
    job.kill()
"""


def test_a_job_outlives_its_program_and_is_reused_until_another_is_wanted(tmp_path):
    word = "a b 'c' $(touch owned)"
    with (
        Command(tmp_path, "-c", PROGRAM, word) as first,
        pytest.MonkeyPatch.context() as patch,
    ):
        assert first.process.wait(PATIENCE) == 0, first.stderr
        agent, heard = first.stdout.splitlines()
        assert heard == word
        assert is_running(int(agent))
        cache = tmp_path / ".roost/job_state.pkl"
        command = psutil.Process(int(agent)).parent().cmdline()
        token = Path(command[command.index("--token-file") + 1]).read_bytes().strip()
        assert cache.stat().st_mode & 0o077 == 0
        assert token not in cache.read_bytes()
        assert not any(token.decode() in str((p.cmdline(), p.environ())) for p in first.processes())

        with Command(tmp_path, "-c", PROGRAM, word) as second:
            assert second.finish().stdout == first.stdout
        with Command(tmp_path, "-c", PROGRAM, "another", "kill") as third:
            assert third.finish().stdout.splitlines()[1] == "another"
        assert not first.processes()

        patch.chdir(tmp_path)
        cache.write_bytes(cache.read_bytes()[:40])
        with pytest.raises(ValueError, match=r"job_state.pkl is damaged"):
            ProcessJob().state()
        cache.chmod(0o666)
        with pytest.raises(PermissionError, match="others can write"):
            ProcessJob().state()


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        ({"PYTHONHOME": "."}, r"(?s)has ended.*encodings"),
        ({"PYTHONPATH": "."}, r"has Roost 0\.0\.1 .* and this machine Roost"),
    ],
)
def test_a_job_that_cannot_start_says_why_and_leaves_nothing(tmp_path, env, reason):
    (tmp_path / "tmp").mkdir()
    (tmp_path / "sitecustomize.py").write_text("import roost._core; roost._core.VERSION = '0.0.1'")
    program = f"""if True:
        from roost.job import JobError, ProcessJob
        job = ProcessJob({{"hosts": 2}}, env={env})
        try:
            job.state(cached_path=None)
        except JobError as error:
            print(job.active, error)
    """
    with Command(tmp_path, "-c", program, env={"TMPDIR": str(tmp_path / "tmp")}) as command:
        assert command.finish().stdout.startswith("False ")
        assert re.search(reason, command.stdout)
    assert not list(tmp_path.glob("tmp/roost-job-*"))


@pytest.mark.parametrize(
    ("name", "described", "remedy"),
    [
        ("process", "1.address", "`kill 4001 4002`"),
        ("slurm", "--partition=gpu", "`scancel 42` and `rm -r /home/ada/.roost/.roost-slurm-x`"),
        ("kubernetes", "image: roost:1", "--context prod delete jobs,secrets -n ml -l roost/job="),
        ("skypilot", "cpus: 4+", "`sky down mine`"),
    ],
)
def test_a_stored_job_loads_or_says_how_to_end_it(tmp_path, name, described, remedy):
    job = job_loads((STORED_JOBS / f"{name}.pkl").read_bytes())
    assert not job.active
    assert described in job_loads(job.dumps()).describe()

    launched = STORED_JOBS / f"{name}-launched.pkl"
    cache = shutil.copyfile(launched, tmp_path / "cache")
    cache.chmod(0o600)
    with pytest.raises(ValueError, match=f"an earlier version.*{re.escape(remedy)}"):
        ProcessJob().state(cache)
    assert cache.read_bytes() == launched.read_bytes()


def test_bad_arguments_are_refused():
    with pytest.raises(RuntimeError, match="batch mode"):
        ProcessJob().apply("script.py")
    for meshes in ({"two words": 1}, {"hosts": 0}, {"hosts": 1.5}, {"hosts": 10**9}):
        with pytest.raises(ValueError, match="cannot"):
            ProcessJob(meshes)


class Counted(JobTrait):
    def __init__(self):
        self.calls = []

    def can_run(self, spec):
        return False

    def _create(self, client_script):
        self.calls.append(("create", client_script))

    def _state(self):
        return JobState({"here": this_host()})

    def _kill(self):
        self.calls.append("kill")


def test_local_jobs_and_those_of_users(tmp_path):
    state = LocalJob(["a", "b"]).state(tmp_path / "cache")
    assert state.a.extent == state.b.extent == this_host().extent
    with pytest.raises(AttributeError, match=r"\['a', 'b'\]"):
        _ = state.c
    job = Counted()
    job.apply("script.py")
    job.apply()
    assert job_loads(job.dumps()).active
    assert len(job.state(cached_path=None).here) == 1
    job.kill()
    job.kill()
    assert job.calls == [("create", "script.py"), "kill"]
    with pytest.raises(ValueError, match="holds no job"):
        job_loads(pickle.dumps(1))


@pytest.fixture
def start_host(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    commands = []

    def start(*flags):
        file = tmp_path / f"address-{len(commands)}"
        commands.append(Command(tmp_path, "-m", "roost", "host", "--address-file", file, *flags))
        wait_for(file.exists)
        address = file.read_text().strip()
        return commands[-1], attach_to_workers(
            workers=[address], token_file=tmp_path / "roost/token"
        )

    yield start
    for command in commands:
        command.__exit__()


def test_a_host_whose_terminal_closes_gives_its_procs_notice(start_host, unowned):
    usual = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    host, mesh = start_host("--bind", "127.0.0.1:0")
    signal.signal(signal.SIGHUP, usual)
    procs = mesh.spawn_procs()
    procs.initialized.get()
    host.process.send_signal(signal.SIGHUP)
    assert "SIGTERM" in unowned.get(timeout=PATIENCE).cause
    host.finish()


def test_a_host_passes_a_notice_on_and_ends_with_its_last_proc(start_host, unowned):
    host, mesh = start_host("--interface", "lo", "--bind", "*:0")
    assert "Listening at tcp://127.0.0.1:" in wait_for(lambda: host.stdout)
    stubborn = mesh.spawn_procs(bootstrap=lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN))
    for procs in (stubborn, mesh.spawn_procs(name="meek")):
        procs.initialized.get()
    host.process.send_signal(signal.SIGUSR1)
    assert "SIGTERM" in unowned.get(timeout=PATIENCE).cause
    with pytest.raises(SupervisionError, match="shutting down"):
        mesh.spawn_procs().initialized.get()
    unowned.get(timeout=PATIENCE)
    stubborn.stop().get()
    host.finish()

    host, mesh = start_host("--bind", "127.0.0.1:0", "--once", 600)
    procs = mesh.spawn_procs()
    port, inbox = Channel.open()

    class LastWords(Actor):
        def __init__(self):
            port.send(bytes(50 << 20))
            os._exit(7)

    procs.spawn("last", LastWords)
    assert len(inbox.recv().get(PATIENCE)) == 50 << 20
    assert "status 7" in unowned.get(timeout=PATIENCE).cause
    host.finish()
    with Command(
        host._stdout.parent, "-m", "roost", "host", "--bind", "127.0.0.1:0", "--once", 0.1
    ) as unused:
        unused.finish()


def test_a_detached_job_on_this_machine_is_stopped_from_another_shell_and_resumed(tmp_path):
    def roost(*words):
        with Command(tmp_path, "-m", "roost", *words, "run") as command:
            return command.finish().stdout

    with Run(tmp_path, 2, "--detach") as run:
        run.wait_until_whole(2)
        run.process.terminate()
        assert run.process.wait(PATIENCE) == 143
        assert "goes on without this command" in run.stderr
        logged = len(run.events("step"))
        wait_for(lambda: max(history_in(tmp_path))[0] > logged + 5)
        os.kill(run.pid(replica=0), signal.SIGKILL)
        assert "the same command resumes" in roost("stop")
        assert not run.processes()
        last = run.history()[-1]["step"]
        assert [event["step"] for event in run.events("checkpoint")][-1] == last
        assert len(run.events("fault")) == 1
        assert f"Stopped at step {last}" in roost("status")
    with Run(tmp_path, 1) as run:
        run.wait_for(lambda: len(run.history()) > last + 2, "it went on")
        assert "replica 0" in roost("status")
        assert "the same command resumes" in roost("stop")
        run.finish(143)
    assert history_in(tmp_path) == alone(history_in(tmp_path))


def test_the_status_of_a_detached_job_says_that_it_waits_for_its_lighthouse(tmp_path):
    with Run(tmp_path, 1, "--detach") as run:
        run.wait_until_whole(1)
        run.process.terminate()
        run.process.wait(PATIENCE)
        os.kill(run.pid("host"), signal.SIGKILL)
        with Command(tmp_path, "-m", "roost", "status", "run") as status:
            assert "standing still until `roost attach`" in status.finish().stdout


def test_an_interrupt_leaves_a_detached_job_only_once_that_can_go_on_alone(tmp_path):
    with Run(tmp_path, 1, "--detach") as run:
        run.wait_for(lambda: run.events("proc_started"), "it had a host")
        run.process.terminate()
        assert run.process.wait(PATIENCE) == 143
        wait_for(lambda: (tmp_path / "hashes").exists() and history_in(tmp_path), "it trained")
        with Command(tmp_path, "-m", "roost", "stop", "run") as command:
            command.finish()
        assert not run.processes()
