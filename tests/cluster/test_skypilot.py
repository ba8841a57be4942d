"""SkyPilotJob with the real skypilot package, real ssh and real hosts, but no cloud."""

import contextlib
import itertools
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest
import yaml
from cloud import Cloud
from machines import Network

import obedience
import roost.actor
from roost._common.options import InputError
from roost._run.host_settings import HostSettings
from roost.actor import Actor, endpoint
from roost.job import JobError, job_load, job_loads
from roost.job._hosts import LaunchOptions
from roost.job.skypilot import SkyPilotJob, job_for
from roost.job.skypilot._client import stop_sdk
from support import PATIENCE, REPOSITORY, Command, Job, wait_for

SKY = REPOSITORY / "build/skypilot/bin"
HOSTILE = "a b'c\"d $(touch hacked) `touch hacked` $(HOME) %s {{x}} é"
ports = itertools.count(23000)  # The test's runtime remembers each address that it has lost.


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    assert os.environ.get("ROOST_TEST_NETWORK"), "run this under tests/cluster/network.sh"
    home = tmp_path_factory.mktemp("home")
    users = tmp_path_factory.mktemp("etc") / "passwd"
    users.write_text(f"root:x:0:0::{home}:/bin/bash\n")  # ssh does not look at $HOME.
    subprocess.run(["mount", "--bind", users, "/etc/passwd"], check=True)
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("XDG_", "SKY", "KUBE", "SSH_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("HOME", str(home))
        patch.setenv("SKYPILOT_DISABLE_USAGE_COLLECTION", "1")
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # Or each import takes 10 s.
        yield home
    subprocess.run(["umount", "/etc/passwd"], check=True)


@pytest.fixture(scope="module")
def whole_cloud(home, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cloud")
    with Network(3) as network, contextlib.closing(Cloud(network, folder, home)) as cloud:
        double = [str(SKY / "python"), str(Path(__file__).with_name("sky_double.py")), cloud.socket]
        for name in ("sky", "python"):
            (folder / name).write_text(f'#!/bin/sh\nexec {shlex.join(double)} "$@"\n')
            (folder / name).chmod(0o755)
        (folder / "bin").mkdir()
        (folder / "bin/sky").symlink_to(folder / "sky")
        yield cloud
        stop_sdk()


@pytest.fixture
def cloud(whole_cloud, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", f"{whole_cloud.folder}/bin:{os.environ['PATH']}")
    monkeypatch.setattr(roost.actor, "unhandled_fault_hook", lambda failure: None)
    monkeypatch.chdir(tmp_path)
    yield whole_cloud
    whole_cloud.reset()


def quick_job(meshes, **options):
    """On nodes that have Roost already."""
    given = {"python_exe": sys.executable, "setup_commands": "", "monarch_port": next(ports)}
    return SkyPilotJob(meshes, **{**given, **options})


def job_from_file(tmp_path, task, hosts=1):
    (tmp_path / "task.yaml").write_text(task if isinstance(task, str) else yaml.safe_dump(task))
    return job_for(
        HostSettings(on="skypilot", sky_task=str(tmp_path / "task.yaml")), hosts, tmp_path / "run"
    )


def python_without_roost(cloud):
    """Gives each node the environment that SkyPilot activates, with all but Roost installed."""
    packages = cloud.folder / "packages"
    if not packages.exists():
        packages.mkdir()
        for package in Path(sysconfig.get_path("purelib")).iterdir():
            if "roost" not in package.name:
                (packages / package.name).symlink_to(package)

    def prepare(node):
        node.run(sys.executable, "-m", "venv", "--without-pip", cloud.home / "sky-user-env")
        (site,) = node.path(cloud.home / "sky-user-env").glob("lib/*/site-packages")
        (site / "packages.pth").write_text(str(packages))

    cloud.prepare = prepare


def evaluate(hosts, expression):
    class Evaluator(Actor):
        @endpoint
        def evaluate(self, others):
            return eval(expression, {"os": os, "roost": roost, "socket": socket, "others": others})

        @endpoint
        def name(self):
            return socket.gethostname()

    procs = hosts.spawn_procs()
    try:
        mesh, others = procs.spawn("first", Evaluator), procs.spawn("second", Evaluator)
        return list(mesh.evaluate.call(others).get(PATIENCE).values())
    finally:
        procs.stop().get(PATIENCE)


def assert_nothing_is_left(cloud, job):
    assert cloud.cluster is None
    assert not list(cloud.home.glob(".local/state/roost/skypilot/*"))
    children = psutil.Process().children
    wait_for(lambda: not [child for child in children() if job.cluster_name in command_of(child)])


def command_of(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def test_the_task_installs_this_roost_and_brings_up_hosts(cloud, tmp_path):
    python_without_roost(cloud)
    (tmp_path / HOSTILE).mkdir()
    (tmp_path / HOSTILE / "data").write_text("shipped")
    job = SkyPilotJob({"trainers": 2, "judge": 1}, {"cpus": "4+"}, workdir=HOSTILE)
    state = job.state()

    # Procs on different nodes talk, and the controller has no way to them but ssh.
    assert evaluate(state.trainers, "list(others.name.call().get().values())") == [["m0", "m1"]] * 2
    ((name, module, data),) = evaluate(
        state.judge, "socket.gethostname(), roost.__file__, open('data').read()"
    )
    assert (name, data) == ("m2", "shipped")
    assert Path(module).is_relative_to(cloud.home / "sky-user-env")
    assert cloud.orders[0]["resources"]["autostop"] == {"idle_minutes": 10, "down": True}
    assert "ports" not in cloud.orders[0]["resources"]

    (own_copy,) = cloud.home.glob(".local/state/roost/skypilot/*/token")
    token = own_copy.read_bytes().strip()
    token_file = cloud.cluster.nodes[1].path(cloud.home / ".roost" / job.cluster_name / "token")
    assert (token_file.read_bytes().strip(), token_file.stat().st_mode & 0o777) == (token, 0o600)
    public = [job.describe(), cloud.orders[0]["sent"], cloud.cluster.log.read_text()]
    assert token.decode() not in "".join([*public, *map(command_of, psutil.process_iter())])
    assert token not in job.dumps()

    program = f"""if True:
        from roost.job.skypilot import SkyPilotJob
        job = SkyPilotJob({{"trainers": 2, "judge": 1}}, {{"cpus": "4+"}},
                          workdir={HOSTILE!r})
        job.state().trainers.spawn_procs().initialized.get()
    """
    with Command(tmp_path, "-c", program) as second:
        assert second.finish().stderr == ""
    assert len(cloud.orders) == 1

    job_load().kill()
    job.kill()
    assert_nothing_is_left(cloud, job)


def test_a_task_file_is_used_and_its_text_stays_text(cloud, tmp_path, monkeypatch):
    python_without_roost(cloud)
    monkeypatch.setenv("FROM_THE_SHELL", "inherited")
    (tmp_path / "mounted").write_text("mounted")
    task = {
        "resources": {"autostop": 30},
        "num_nodes": 9,
        "envs": {"TEXT": HOSTILE + "\nmore", "FROM_THE_SHELL": None},
        "secrets": {"KEY": "hunter2"},
        "file_mounts": {"~/sky_workdir/mounted": "mounted"},
        "setup": 'printf %s "$TEXT" >from-setup\ncd / # no line break follows',
        "run": "touch hacked",
    }
    job = job_from_file(tmp_path, task)
    job._launch_options = LaunchOptions(once=True)
    assert "hunter2" not in job.describe()
    hosts = job.state(None).hosts
    assert b"hunter2" not in job.dumps()
    assert cloud.orders[0]["resources"]["autostop"]["idle_minutes"] == 30

    names = "[os.environ[name] for name in ('TEXT', 'FROM_THE_SHELL', 'KEY')]"
    (found,) = evaluate(hosts, f"{names} + [open(n).read() for n in ('from-setup', 'mounted')]")
    assert found == [task["envs"]["TEXT"], "inherited", "hunter2", task["envs"]["TEXT"], "mounted"]
    assert not cloud.cluster.nodes[0].path(cloud.home / "sky_workdir/hacked").exists()

    # Its last proc has ended, so SkyPilot's clock for autostop runs.
    wait_for(lambda: cloud.cluster.status == "SUCCEEDED")
    with pytest.raises(JobError, match="has ended as SUCCEEDED"):
        wait_for(lambda: not job._list_hosts())
    job.kill()
    assert_nothing_is_left(cloud, job)


def test_hosts_outlive_a_broken_tunnel_a_crash_and_each_other(cloud, tmp_path):
    python = tmp_path / HOSTILE
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    job = quick_job({"hosts": 2}, python_exe=python, monarch_port=(port := next(ports)))
    hosts = job.state(None).hosts
    first, second = cloud.cluster.nodes
    listed = job._list_hosts().hosts
    assert [host.name for host in listed] == [job.cluster_name, f"{job.cluster_name}-worker1"]

    class Counter(Actor):
        count = 0

        @endpoint
        def add(self):
            self.count += 1
            return self.count

    procs = hosts.spawn_procs()
    counters = procs.spawn("counters", Counter)
    assert list(counters.add.call().get(PATIENCE).values()) == [1, 1]
    assert cloud.network.controller.reset_connections() == 2
    assert job._list_hosts().hosts == listed
    assert list(counters.add.call().get(PATIENCE).values()) == [2, 2]
    procs.stop().get(PATIENCE)

    def agent_of(node):
        family = psutil.Process(cloud.cluster.scripts[node].pid).children(recursive=True)
        return next((each for each in family if "roost-host" in command_of(each)), None)

    crashed = agent_of(first)
    crashed.kill()
    wait_for(lambda: agent_of(first) not in (None, crashed) and first.listens(port))

    cloud.cluster.signal(second, signal.SIGTERM)
    wait_for(lambda: job._list_hosts().hosts == [listed[0], None])
    assert cloud.cluster.scripts[second].wait(PATIENCE) == 0
    assert cloud.cluster.status == "RUNNING"
    assert not job._renew()
    job.kill()
    assert_nothing_is_left(cloud, job)


def test_spot_nodes_are_launched_again_unless_the_job_was_cancelled(cloud):
    job = quick_job({"hosts": 1}, resources={"use_spot": True})
    job.apply()
    job._await_hosts()
    older_copy, first = job_loads(job.dumps()), cloud.cluster
    first.signal(first.nodes[0], signal.SIGTERM)
    wait_for(lambda: first.status == "SUCCEEDED")
    assert job._renew()
    assert evaluate(job.state().hosts, "socket.gethostname()") == ["m0"]
    assert cloud.cluster is not first

    cloud.cluster.status = "CANCELLED"
    assert not job._renew()
    older_copy.kill()
    assert cloud.cluster is None


def test_training_outlives_the_preemption_of_the_whole_cluster(cloud, tmp_path):
    python_without_roost(cloud)
    (tmp_path / "orders").mkdir()
    (tmp_path / "task.yaml").write_text("resources: {use_spot: true}")
    script = tmp_path / "script.py"
    script.write_text(f"import os\nos.chdir({str(tmp_path)!r})\n{obedience.SCRIPT.read_text()}")
    flags = (
        "--on",
        "skypilot",
        "--sky-task",
        "task.yaml",
        "--replicas",
        2,
        "--silence-timeout",
        60,
    )
    # The nodes have home folders of their own, so they do not see the run folder.
    out = cloud.home / "run"
    with Job(tmp_path, "run", *flags, "--dry-run", script, out=out) as dry_run:
        assert yaml.safe_load(dry_run.finish().stdout)["num_nodes"] == 2
    assert not cloud.orders

    with Job(tmp_path, "run", *flags, script, out=out) as job:
        job.wait_until_whole(2)
        first = cloud.cluster
        for node in first.nodes:
            first.signal(node, signal.SIGTERM)
        job.wait_for(lambda: job.events("resumed"), "it resumed")
        job.wait_until_whole(2)
        (tmp_path / "orders/stop").touch()
        job.finish()
    assert len(cloud.orders) == 2
    assert cloud.cluster is None
    assert {event["host"] for event in job.events("proc_started", role="trainer")} == {"m0", "m1"}
    job.assert_every_share_once(obedience.SHARES)
    history = obedience.history_in(tmp_path)
    assert history == obedience.alone(history)


def test_hosts_end_when_no_controller_has_come_for_the_idle_time(cloud):
    job = quick_job({"hosts": 1}, idle_minutes_to_autostop=3, down_on_autostop=False)
    job.apply()
    (node,) = cloud.cluster.nodes
    folder = node.path(cloud.home / ".roost" / job.cluster_name)
    wait_for((folder / "m0.address").exists, "the host had started")
    assert cloud.orders[0]["resources"]["autostop"] == {"idle_minutes": 3, "down": False}
    os.utime(folder / "m0.seen", (0, 0))
    wait_for(lambda: cloud.cluster.status == "SUCCEEDED")
    job.kill()


@pytest.mark.parametrize(
    ("options", "launch_status", "reason"),
    [
        ({}, "FAILED", "SkyPilot: no H100 is left$"),
        ({"setup_commands": "echo out of disk; false"}, "SUCCEEDED", "FAILED_SETUP(?s:.*)of disk"),
        ({"python_exe": "python9"}, "SUCCEEDED", "as FAILED(?s:.*)python9: command not found"),
    ],
)
def test_a_failure_gives_skypilots_reason_and_tears_down(cloud, options, launch_status, reason):
    cloud.launch_status = launch_status
    job = quick_job({"hosts": 2}, **options)
    job.apply()
    with pytest.raises(JobError, match=reason):
        job.state()
    assert cloud.cluster is None
    job.kill()
    assert_nothing_is_left(cloud, job)


def test_a_node_that_cannot_load_this_build_says_what_to_do(cloud):
    def prepare(node):
        prepare_python(node)
        (site,) = node.path(cloud.home / "sky-user-env").glob("lib/*/site-packages")
        (site / "foreign.pth").write_text("import sys; sys.modules['_core'] = None")

    python_without_roost(cloud)
    prepare_python, cloud.prepare = cloud.prepare, prepare
    job = SkyPilotJob({"hosts": 1})
    with pytest.raises(JobError, match=r"does not load here.*build Roost from its source"):
        job.state()
    assert_nothing_is_left(cloud, job)


def test_ssh_that_fails_is_the_reason_for_waiting(cloud):
    cloud.prepare = lambda node: node.path(cloud.home / ".ssh/authorized_keys").unlink()
    job = quick_job({"hosts": 1})
    job.apply()
    wait_for(lambda: "Permission denied" in job._list_hosts().reason)
    assert job._list_hosts().hosts == [None]
    job.kill()
    assert_nothing_is_left(cloud, job)


def test_a_launch_past_its_timeout_is_cancelled(cloud):
    cloud.launch_status = "RUNNING"
    job = quick_job({"hosts": 1}, start_timeout=0.1)
    with pytest.raises(JobError, match=r"0 of the job's 1 hosts.*provisioning; see `sky api logs"):
        job.state()
    assert [launch["status"] for launch in cloud.launches.values()] == ["CANCELLED"]
    assert_nothing_is_left(cloud, job)


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"resources": {"cpu": 4}}, "Invalid.*'cpu'"), ({"workdir": "nowhere"}, "nowhere not found")],
)
def test_skypilot_refuses_a_wrong_task(cloud, options, reason):
    job = quick_job({"hosts": 1}, **options)
    with pytest.raises(JobError, match=reason):
        job.apply()
    assert_nothing_is_left(cloud, job)


def test_another_cluster_of_the_same_name_is_left_alone(cloud):
    job = quick_job({"hosts": 1}, cluster_name="mine")
    job.apply()
    job._await_hosts()
    with pytest.raises(JobError, match="a cluster named mine exists"):
        quick_job({"hosts": 1}, cluster_name="mine").state()

    cloud.answers = False
    with pytest.raises(JobError, match="may still be up, so run `sky down mine`"):
        job.kill()
    cloud.answers, cloud.cluster.hash = True, "of a later cluster"
    job.kill()
    assert cloud.cluster.status == "RUNNING"


def test_skypilots_own_server_takes_the_task_and_says_that_it_has_no_cloud(cloud, tmp_path):
    # So that it does not look for the credentials of any cloud.
    (tmp_path / ".sky").mkdir()
    (tmp_path / ".sky/config.yaml").write_text("allowed_clouds: [ssh]\n")
    program = "from roost.job.skypilot import *; SkyPilotJob({'hosts': 2}).state()"
    variables = {"HOME": str(tmp_path), "PATH": f"{SKY}:{os.environ['PATH']}"}
    machine = cloud.network.machines[0]
    with machine.command(tmp_path, "-c", program, env=variables) as command:
        status = command.process.wait(PATIENCE * 2)
        machine.kill_processes()  # The server is meant to stay.
    assert status == 1
    assert "JobError: SkyPilot: " in command.stderr
    assert "sky check" in command.stderr
    assert "may still be up" not in command.stderr
    assert not list((tmp_path / ".local/state/roost/skypilot").iterdir())


def test_resources_may_be_skypilots_own_object(home):
    program = """if True:
        import json, sky
        print(json.dumps(sky.Resources(cpus="8+", use_spot=True, autostop=5).to_yaml_config()))
    """
    config = json.loads(subprocess.check_output([SKY / "python", "-c", program], timeout=PATIENCE))
    resources = type("Resources", (), {"to_yaml_config": lambda self: config})()
    assert yaml.safe_load(SkyPilotJob({"hosts": 1}, resources).describe())["resources"] == config


def test_without_skypilot_a_job_is_described_but_not_launched(home, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setitem(sys.modules, "sky", None)
    job = job_for(HostSettings(on="skypilot"), 3, tmp_path / "run")
    assert yaml.safe_load(job.describe())["num_nodes"] == 3
    with pytest.raises(JobError, match=r"SkyPilot is missing; pip install 'skypilot"):
        job.apply()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("resources: [", "not a SkyPilot task in YAML"),
        ("- run", "must hold a SkyPilot task"),
        ("", "must hold one SkyPilot task"),
        ("setup: [a]", "setup must be text"),
        ("envs: {A: 1}\nenvs: {B: 2}", "gives 'envs' twice"),
        ("envs: &self {A: *self}", "aliases stand for too much"),
        ("service: {replicas: 2}", "describes a service"),
        pytest.param("#" * 300_000, "too large", id="large"),
    ],
)
def test_a_wrong_task_file_is_refused(tmp_path, text, reason):
    with pytest.raises(InputError, match=reason):
        job_from_file(tmp_path, text)


@pytest.mark.parametrize(
    "options",
    [
        {"cluster_name": "$(reboot)"},
        {"cluster_name": "-oProxyCommand"},
        {"monarch_port": "1; reboot"},
        {"idle_minutes_to_autostop": 0},
        {"resources": "H100"},
    ],
)
def test_wrong_arguments_are_refused(options):
    ((name, value),) = options.items()
    with pytest.raises((ValueError, TypeError)) as raised:
        SkyPilotJob({"hosts": 1}, **{name: value})
    assert repr(value) in str(raised.value)
