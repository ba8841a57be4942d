"""`roost doctor` against real hosts, on a network that is broken in one way at a time."""

import contextlib
import re
import resource
import socket
import threading

import pytest
import torch
from machines import Network

from roost import _core
from roost._common.tokens import write_token
from support import Command, wait_for

PORT = 26600


class Cluster(contextlib.ExitStack):
    def __init__(self, folder, network):
        super().__init__()
        self.folder, self.network = folder, network
        self.token = folder / "token"
        write_token(self.token)

    def serve(self, machine, *flags, port=PORT, token=None, startup="", env=None):
        """`startup` runs first in each Python of that host."""
        site = self.folder / f"site-{machine.name}-{port}"
        site.mkdir()
        (site / "sitecustomize.py").write_text(startup)
        flags = ("--bind", f"*:{port}", "--token-file", token or self.token, *flags)
        env = {"PYTHONPATH": str(site), **(env or {})}
        self.enter_context(machine.command(self.folder, "-m", "roost", "host", *flags, env=env))
        wait_for(lambda: machine.listens(port))

    def serve_all(self):
        for machine in self.network.machines:
            self.serve(machine)

    def doctor(self, *flags, status, **options):
        env = {"ROOST_TOKEN_FILE": str(self.token), **options.pop("env", {})}
        with Command(self.folder, "-m", "roost", "doctor", *flags, env=env, **options) as command:
            command.finish(status)
        assert command.stderr == "" or status == 2
        return command.stdout + command.stderr


@pytest.fixture
def cluster(tmp_path):
    with Network(3) as network, Cluster(tmp_path, network) as cluster:
        yield cluster


def results(report, level):
    """(section, text with its remedy) for each."""
    return [
        (section.splitlines()[0], " ".join(found.split()))
        for section in report.split("\n\n")
        for found in re.findall(rf"^  {level} +(.*\n +remedy .*)", section, re.MULTILINE)
    ]


def assert_results(report, level, *expected):
    found = results(report, level)
    assert [section for section, _ in found] == [section for section, _ in expected], report
    for (_, text), (_, pattern) in zip(found, expected, strict=True):
        assert re.search(pattern, text), report


def row(report, name):
    return re.search(rf"^  {name} +(\S+ +\S+ +\S+)$", report, re.MULTILINE)[1].split()


def test_this_machine(cluster, tmp_path):
    (tmp_path / "sbatch").write_text(f"#!/bin/sh\n: >{tmp_path}/contacted")
    (tmp_path / "sbatch").chmod(0o755)
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    variables = {"PATH": str(tmp_path), "ROOST_TOKEN_FILE": "", "XDG_CONFIG_HOME": str(tmp_path)}
    report = cluster.doctor(status=0, env=variables)
    assert f"Roost {_core.VERSION}, protocol {_core.PROTOCOL}, Python 3." in report
    assert f"torch {torch.__version__.partition('+')[0]}" in report
    assert torch.backends.cpu.get_cpu_capability() in report
    assert "eth0 10.77.0.254 fd77::254" in report
    assert "controller is 10.77.0.254" in report
    assert re.search("found: sbatch.*; not found: srun, kubectl", report)
    assert re.search("ok +proc +one has started", report)
    assert re.search("ok +rdma +(verbs on|buffers and healing use TCP)", report)
    assert "will be made at its first use" in report
    assert not (tmp_path / "contacted").exists()
    assert not (tmp_path / "roost").exists()


def test_a_machine_that_is_badly_set_up(cluster):
    machine = cluster.network.machines[0]
    (cluster.folder / "hosts").write_text("127.0.1.1 m0\n")
    machine.run("mount", "--bind", cluster.folder / "hosts", "/etc/hosts")
    machine.run("mount", "-o", "remount,size=64m", "/dev/shm")
    cluster.token.chmod(0o644)

    def enter():
        machine.enter()
        resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512))

    report = cluster.doctor("--interface", "ib0", status=1, preexec_fn=enter)
    here = "This machine, m0"
    assert_results(
        report,
        "warn",
        (here, "m0 is 127.0.1.1, which no other machine reaches.*/etc/hosts"),
        (here, "raised to 512.*ulimit"),
        (here, "64 MiB free.*--shm-size"),
    )
    assert_results(report, "FAIL", (here, "no interface 'ib0'.*eth0"), (here, "0644.*chmod 600"))
    assert cluster.token.read_text().strip() not in report


def test_a_proc_that_cannot_start(cluster):
    in_each_proc = "import os, sys; os.register_at_fork(after_in_child=lambda: %s)"
    first, second, _ = cluster.network.machines
    cluster.serve(first, startup=in_each_proc % "sys.modules.update({'roost._doctor': None})")
    cluster.serve(second, startup=in_each_proc % "os._exit(3)")
    report = cluster.doctor("--hosts", "m0,m1", status=1)
    assert_results(report, "FAIL", ("Host m0", "ModuleNotFound"), ("Host m1", "with status 3"))


@pytest.mark.parametrize("hosts", ["m0,m1:26600,10.77.0.3", "m0-v6,[fd77::2]:26600,fd77::3"])
def test_healthy_hosts(cluster, hosts):
    cluster.serve_all()
    for flags in ((), ("--interface", "eth0")):
        report = cluster.doctor("--hosts", hosts, *flags, status=0)
        assert "0 warned, 0 failed" in report
        assert row(report, hosts.split(",")[0]) == ["-", "ok/ok", "ok/ok"]
        assert report.count("ok/ok") == 6
        assert all(f"m{n} is 10.77.0.{n + 1}" in report for n in range(3))


@contextlib.contextmanager
def answering(banner):
    with socket.create_server(("", 0)) as server:

        def answer():
            with server.accept()[0] as connection:
                connection.sendall(banner)

        threading.Thread(target=answer, daemon=True).start()
        yield f"controller:{server.getsockname()[1]}"


def test_each_way_to_miss_a_host_has_its_own_remedy(cluster):
    first, second, third = cluster.network.machines
    write_token(cluster.folder / "other")
    cluster.serve(first)
    cluster.serve(second, token=cluster.folder / "other")
    cluster.serve(second, port=2, startup="from roost import _core; _core.VERSION = '9.9'")
    cluster.network.cut(third)
    with (
        answering(b"ROOST\r\n\x1a" + (999).to_bytes(4, "little")) as newer,
        answering(b"SSH-2.0-OpenSSH\r\n") as stranger,
        answering(b"") as mute,
    ):
        expected = {
            "nowhere": "name is not found.*DNS",
            "m0:1": "port 1 is refused.*start `roost host`",
            "m2": "no answer at port 26600.*firewall",
            "10.78.0.1": "Network is unreachable.*route",
            "m1": "does not accept this token.*copy one token file",
            "m1:2": f"it has Roost 9.9.*machine Roost {_core.VERSION}.*same versions",
            newer: f"protocol 999, and this machine {_core.PROTOCOL}.*same versions",
            stranger: "is not Roost.*give the port",
            mute: "says nothing.*restart",
        }
        report = cluster.doctor("--hosts", ",".join([*expected, "m0"]), "--timeout", 3, status=1)
    assert_results(report, "FAIL", *((f"Host {host}", text) for host, text in expected.items()))
    assert "m0 is 10.77.0.1" in report


def test_one_pair_is_cut(cluster):
    cluster.serve_all()
    cluster.network.cut(*cluster.network.machines[:2])
    report = cluster.doctor("--hosts", "m0,m1,m2", "--timeout", 2, status=1)
    assert row(report, "m0") == ["-", "silent/silent", "ok/ok"]
    assert row(report, "m2") == ["ok/ok", "ok/ok", "-"]
    assert_results(
        report,
        "FAIL",
        ("Between the hosts", "no answer from m1 reaches m0 .*routes and firewalls"),
        ("Between the hosts", "no answer from m0 reaches m1 "),
    )


def test_a_firewall_leaves_only_the_agents_port_open(cluster):
    cluster.serve_all()
    cluster.network.firewall(cluster.network.machines[2], PORT)
    report = cluster.doctor("--hosts", "m0,m1,m2", "--timeout", 2, status=1)
    assert row(report, "m0") == ["-", "ok/ok", "ok/silent"]
    reason = r"m2 is not reached at 10.77.0.3:\d+ from m0, m1 .*open all TCP ports"
    assert_results(report, "FAIL", ("Between the hosts", reason))


def test_names_that_mean_something_else_on_a_host(cluster):
    first, second, _ = cluster.network.machines
    cluster.serve(first)
    cluster.serve(second)
    cluster.serve(cluster.network.controller, port=2)
    (cluster.folder / "hosts").write_text("127.0.0.1 localhost\n10.77.0.1 m0\n")
    first.run("mount", "--bind", cluster.folder / "hosts", "/etc/hosts")
    report = cluster.doctor("--hosts", "m0,m1,localhost:2", status=1)
    found = [text for _, text in results(report, "FAIL")]
    assert re.search("name of m1 is not found on m0 .*/etc/hosts there", found[0]), report
    assert re.search("from m0, m1, localhost:2 leads elsewhere.*unlike localhost", found[1]), report


def test_hosts_that_differ(cluster):
    first, second, third = cluster.network.machines
    cluster.serve(first, startup="import time; now = time.time; time.time = lambda: now() + 3600")
    cluster.serve(second, env={"ATEN_CPU_CAPABILITY": "other"})
    cluster.serve(third)
    other_torch = cluster.folder / f"site-m2-{PORT}/torch-1.0.dist-info"
    other_torch.mkdir()
    (other_torch / "METADATA").write_text("Metadata-Version: 2.1\nName: torch\nVersion: 1.0\n")
    report = cluster.doctor("--hosts", "m0,m1", "--hosts", "m2", status=1)
    assert_results(report, "warn", ("Host m0", r"3[56]\d\d\.\d+ s ahead.*NTP"))
    assert_results(
        report,
        "FAIL",
        ("Between the hosts", "on m0, m1; 1.0 on m2.*same version"),
        ("Between the hosts", "on m0, m2; .* OTHER on m1.*ATEN_CPU_CAPABILITY"),
    )


def test_bad_input(cluster):
    assert "m0:26600 is named twice" in cluster.doctor("--hosts", "m0,m0", status=2)
    report = cluster.doctor("--hosts", "m0", "--token-file", "nowhere", status=1)
    assert_results(report, "FAIL", ("This machine, controller", "no file nowhere.*--token-file"))
    cluster.token.write_text("short")
    assert "must hold one line" in cluster.doctor(status=1)
