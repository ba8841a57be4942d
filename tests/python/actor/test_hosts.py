"""Meshes of several hosts: workers on loopback."""

import asyncio
import contextlib
import ctypes
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

from actors import Worker
from roost import RoostError
from roost.actor import (
    Channel,
    Restart,
    SupervisionError,
    attach_to_workers,
    current_rank,
    default_bootstrap_cmd,
    hosts_from_config,
    run_worker_loop_forever,
    this_host,
)
from roost.config import configured
from roost.spmd import SPMDActor
from support import (
    PATIENCE,
    Command,
    free_port,
    is_running,
    printing,
    python_path_for,
    wait_for,
)

pytestmark = pytest.mark.usefixtures("unowned")

SERVE = "import sys, roost.actor as a; a.run_worker_loop_forever(address=sys.argv[1], **{})"


def free_address(host="127.0.0.1"):
    return f"tcp://{f'[{host}]' if ':' in host else host}:{free_port(host)}"


@pytest.fixture(autouse=True)
def token_file(tmp_path, monkeypatch):
    path = tmp_path / "token"
    path.write_text("a secret of some length\n")
    path.chmod(0o600)
    monkeypatch.setenv("ROOST_TOKEN_FILE", str(path))
    return path


@pytest.fixture
def start_worker(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(address, **options):
            env = {"PYTHONPATH": python_path_for(__file__), "WORKER": address}
            command = Command(tmp_path, "-c", SERVE.format(options), address, env=env)
            return stack.enter_context(command)

        yield start


def agent_of(worker):
    return next(process for process in worker.processes() if process.name() == "roost-host")


def test_procs_on_several_hosts_reach_each_other_and_the_controller(start_worker, tmp_path):
    addresses = [free_address(), free_address("127.0.0.2"), f"ipc://{tmp_path}/socket"]
    hosts = attach_to_workers(workers=addresses)  # Before they run.
    commands = [start_worker(address) for address in addresses]
    workers = hosts.spawn_procs({"n": 2}, name="far").spawn("workers", Worker)
    assert workers.sizes == {"hosts": 3, "n": 2}
    homes = workers.run.call(lambda: os.environ["WORKER"]).get()
    assert list(homes.slice(n=1).values()) == addresses

    port, inbox = Channel.open()
    near = this_host().spawn_procs()
    local = near.spawn("local", Worker)

    def check(array):
        print("hello from afar")
        port.send(array * current_rank().rank)
        workers.slice(hosts=(current_rank()["hosts"] + 1) % 3).add.broadcast(1)
        return local.add.call_one(1).get()

    with printing("] hello from afar", to="stdout"):
        answers = workers.run.call(check, np.ones(1 << 19)).get()
    assert sorted(answers.values()) == [1, 2, 3, 4, 5, 6]
    assert sum(inbox.recv().get().sum() for _ in range(6)) == 15 << 19
    wait_for(lambda: list(workers.add.call(0).get().values()) == [2] * 6)

    near.stop().get()
    hosts.shutdown().get()
    for command in commands:
        command.finish()
    assert not (tmp_path / "socket").exists()
    with pytest.raises(RuntimeError, match="shut down"):
        hosts.spawn_procs()


def test_a_stopped_host_can_be_attached_again_and_only_its_owner_ends_it(start_worker):
    address = free_address()
    command = start_worker(address)
    hosts = attach_to_workers(workers=[address, address])
    pids = hosts.spawn_procs().spawn("worker", Worker).run.call(os.getpid).get()
    for reference in (hosts.slice(hosts=0), pickle.loads(pickle.dumps(hosts)), this_host()):
        with pytest.raises(RuntimeError, match="reference"):
            reference.shutdown()
    hosts.stop().get()
    wait_for(lambda: not any(map(is_running, pids.values())))

    async def again():
        async with attach_to_workers(workers=[address.replace("127.0.0.1", "localhost")]) as hosts:
            worker = hosts.spawn_procs(restart=Restart()).spawn("worker", Worker)
            with pytest.raises(SupervisionError):
                await worker.run.call_one(os._exit, 1)
            return await worker.add.call_one(1)

    assert asyncio.run(again()) == 1
    command.finish()


@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGKILL, "lost"), (signal.SIGSTOP, "silent")]
)
def test_a_lost_host_fails_its_ranks_only(start_worker, unowned, number, cause):
    addresses = [free_address(), free_address()]
    commands = [start_worker(address) for address in addresses]
    with configured(host_silence_timeout="3s"):
        hosts = attach_to_workers(workers=addresses)
    workers = hosts.spawn_procs().spawn("workers", Worker)
    pid = workers.run.call(os.getpid).get().get(1)
    agent = agent_of(commands[1])
    agent.send_signal(number)
    if number == signal.SIGSTOP:  # Its other threads go on until one of them has taken the signal.
        threads = [psutil.Process(thread.id) for thread in agent.threads()]
        wait_for(lambda: all(each.status() == psutil.STATUS_STOPPED for each in threads))
    with pytest.raises(SupervisionError, match=f"{addresses[1]}.*{cause}"):
        workers.add.call(1).get()
    assert unowned.get(timeout=PATIENCE).rank == 1
    assert workers.slice(hosts=0).run.call_one(int).get() == 0
    if number == signal.SIGSTOP:
        agent.resume()
    wait_for(lambda: not is_running(pid))
    hosts.stop().get()


def test_a_workers_procs_end_with_a_killed_controller(start_worker, tmp_path):
    address = free_address()
    worker = start_worker(address)
    code = (
        "import sys, os, roost.actor as a\n"
        "a.attach_to_workers(workers=sys.argv[1:]).spawn_procs({'n': 2}).initialized.get()\n"
        "os.kill(os.getpid(), 9)"
    )
    with Command(tmp_path, "-c", code, address) as controller:
        assert controller.process.wait() == -9
    wait_for(lambda: len(worker.processes()) == 3)  # With its agent and the template.


@pytest.mark.slow
def test_nobody_is_declared_dead_for_holding_the_gil_on_a_busy_machine(start_worker):
    address = free_address()
    start_worker(address)
    with configured(host_silence_timeout="5s"):
        hosts = attach_to_workers(workers=[address])
    worker = hosts.spawn_procs().spawn("worker", Worker)
    spin = [sys.executable, "-c", "import time\nend = time.time() + 30\nwhile time.time() < end: 0"]
    burners = [subprocess.Popen(spin) for _ in range(min(3 * os.cpu_count(), 12))]
    held = worker.run.call_one(lambda: ctypes.PyDLL(None).sleep(30))
    ctypes.PyDLL(None).sleep(10)  # In the controller too.
    assert held.get() == 0
    assert [burner.wait() for burner in burners] == [0] * len(burners)
    hosts.shutdown().get()


@contextlib.contextmanager
def forwarded(outer, inner):
    """Passes connections on, as a router would. Gives the list of those that it has had."""
    connections = []

    def endpoint_of(address):
        host, port = address.removeprefix("tcp://").split(":")
        return host, int(port)

    def pump(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def serve(server):
        with contextlib.suppress(OSError):
            while True:
                ends = server.accept()[0], socket.create_connection(endpoint_of(inner))
                connections.append(ends)
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=pump, args=pair, daemon=True).start()

    with socket.create_server(endpoint_of(outer)) as server:
        threading.Thread(target=serve, args=(server,), daemon=True).start()
        yield connections


def test_every_connection_uses_the_advertised_address(start_worker):
    advertised, bound, other = free_address("127.0.0.3"), free_address("127.0.0.2"), free_address()
    hidden = start_worker(f"{advertised}@{bound}")
    start_worker(other)
    wait_for(lambda: any(process.net_connections() for process in hidden.processes()))
    with forwarded(advertised, bound) as connections:
        hosts = attach_to_workers(workers=[advertised, other])
        procs = hosts.spawn_procs()
        workers = procs.spawn("workers", Worker)
        asked = workers.slice(hosts=1).run.call_one(
            lambda: workers.slice(hosts=0).add.call_one(1).get()
        )
        assert asked.get() == 1
        assert len(connections) == 2  # From the controller, and from the other host.
        spmd = procs.slice(hosts=0).spawn("spmd", SPMDActor)
        assert spmd.get_host_port.call_one(None).get()[0] == "127.0.0.3"
        hosts.shutdown().get()


def test_a_broken_connection_loses_repeats_and_reorders_nothing(start_worker):
    advertised, bound = free_address("127.0.0.3"), free_address("127.0.0.2")
    worker = start_worker(f"{advertised}@{bound}")
    wait_for(lambda: any(process.net_connections() for process in worker.processes()))
    with forwarded(advertised, bound) as connections:
        hosts = attach_to_workers(workers=[advertised])
        far = hosts.spawn_procs().spawn("far", Worker)
        port, inbox = Channel.open()
        far.add.call_one(0).get()
        for number in range(2000):
            far.run.broadcast(port.send, (number, bytes(300_000 if number % 97 == 0 else 0)))
            if number % 200 == 100:
                count = len(connections)
                connections[-1][number // 200 % 2].shutdown(socket.SHUT_RDWR)
            elif number % 200 == 199:
                wait_for(lambda before=count: len(connections) > before)
        assert [inbox.recv().get(PATIENCE)[0] for _ in range(2000)] == list(range(2000))
        far.run.call_one(port.send, "the end").get()
        assert inbox.recv().get() == "the end"
        hosts.shutdown().get()


@pytest.mark.parametrize("bind", ["[::1]", "*"])
def test_ipv6_and_every_interface(start_worker, bind):
    address = free_address("::1")
    start_worker(address.replace("[::1]", bind))
    names = [address, address.replace("[::1]", "127.0.0.1")][: 1 + (bind == "*")]
    hosts = attach_to_workers(workers=names)
    assert set(hosts.spawn_procs().spawn("w", Worker).add.call(1).get().values()) == {1}
    hosts.shutdown().get()


def test_an_unreachable_or_refusing_worker_is_named(start_worker, tmp_path):
    nobody, guarded = free_address(), free_address()
    with configured(mesh_attach_config_timeout="300ms"):
        hosts = attach_to_workers(workers=[nobody])
    with pytest.raises(SupervisionError, match=f"{nobody} cannot be reached"):
        hosts.initialized.get()
    start_worker(guarded)
    with pytest.warns(UserWarning, match="anyone who can reach"):
        hosts = attach_to_workers(workers=[guarded], ca="trust_all_connections")
    with pytest.raises(SupervisionError, match=f"{guarded} has refused"):
        hosts.initialized.get()
    attach_to_workers(workers=[guarded]).shutdown().get()


def test_trusting_all_connections_needs_no_token(start_worker, monkeypatch):
    monkeypatch.delenv("ROOST_TOKEN_FILE")
    address = free_address()
    worker = start_worker(address, ca="trust_all_connections")
    with pytest.warns(UserWarning, match="trust_all_connections"):
        hosts = attach_to_workers(workers=[address], ca="trust_all_connections")
    assert hosts.initialized.get()
    hosts.shutdown().get()
    assert "anyone who can reach" in worker.finish().stderr
    with pytest.raises(ValueError, match="ROOST_TOKEN_FILE"):
        attach_to_workers(workers=[address])


def test_a_token_file_reads_the_same_however_it_was_saved(start_worker, token_file):
    address = free_address()
    start_worker(address)
    assert attach_to_workers(workers=[address]).initialized.get()
    for encoding, end in [("utf-8-sig", "\r\n"), ("utf-16", "\r\n\r\n"), ("utf-8", "")]:
        token_file.write_bytes(f" a secret of some length{end}".encode(encoding))
        code = (
            f"import roost.actor as a; a.attach_to_workers(workers=[{address!r}]).initialized.get()"
        )
        with Command(token_file.parent, "-c", code) as controller:
            controller.finish()
    for bad in [b"", b"short", b"two lines of a secret\nand so on", b"\xff" * 32, b"x" * 10**6]:
        token_file.write_bytes(bad)
        with pytest.raises(ValueError, match="one line of text"):
            attach_to_workers(workers=[address])


def test_bad_addresses_are_refused():
    for address in ["host:1", "tcp://host", "tcp://host:70000", "ipc://", "ipc://" + "x" * 200]:
        with pytest.raises(ValueError, match="is not an address"):
            attach_to_workers(workers=[address])
        with pytest.raises(ValueError, match="is not an address"):
            run_worker_loop_forever(address=address)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(RoostError, match="in use"):
        run_worker_loop_forever(address=f"tcp://127.0.0.1:{taken.getsockname()[1]}")
    with pytest.raises(NotImplementedError, match="TLS"):
        run_worker_loop_forever(address=free_address(), ca=b"certificate")


def test_hosts_from_config_gives_two_local_hosts():
    hosts = hosts_from_config("cluster")
    workers = hosts.spawn_procs({"n": 2}).spawn("workers", Worker)
    assert len(set(workers.run.call(os.getppid).get().values())) == 2
    hosts.shutdown().get()


def test_procs_get_their_own_commands_and_cpus(spawn_procs):
    cpus = sorted(os.sched_getaffinity(0))
    procs = spawn_procs(
        {"n": 2},
        proc_bind=[{"cpus": str(cpus[0])}, {"physcpubind": f"{cpus[-1]}-{cpus[-1]}"}],
        bootstrap_command=lambda point: default_bootstrap_cmd().with_env({"N": str(point["n"])}),
    )
    seen = procs.spawn("w", Worker).run.call(lambda: (os.environ["N"], os.sched_getaffinity(0)))
    assert list(seen.get().values()) == [("0", {cpus[0]}), ("1", {cpus[-1]})]
    for bad in ([{"cpus": "0"}] * 2, [{"cpus": "1-0"}], [{"gpus": "0"}]):
        with pytest.raises(ValueError, match="proc_bind"):
            spawn_procs(proc_bind=bad)


def test_another_python_is_used_or_named(unowned, tmp_path):
    wrapper = tmp_path / "wrapper"
    wrapper.write_text(f'#!/bin/sh\nWRAPPED=yes exec "{sys.executable}" "$@"\n')
    wrapper.chmod(0o755)
    procs = this_host().with_python_executable(wrapper).spawn_procs()
    assert procs.spawn("w", Worker).run.call_one(os.getenv, "WRAPPED").get() == "yes"
    procs.stop().get()
    this_host().with_python_executable("/no/python").spawn_procs()
    assert "cannot start /no/python" in unowned.get(timeout=PATIENCE).cause
