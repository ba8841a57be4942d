"""Training through partitions, lost packets, strangers, and the death of its controller."""

import contextlib
import os
import resource
import selectors
import signal
import socket
import struct

import psutil
from machines import Network
from workers import Workers, wait_for_step

from obedience import SCRIPT, SHARES, Run, history_in
from roost import _core
from support import PATIENCE, Command, is_running, wait_for

QUICK = ("--batch", "elastic", "--silence-timeout", 3, "--host-timeout", 6)


def roost(run, *words, status=0, **options):
    with Command(run.folder, "-m", "roost", *words, run.out, **options) as command:
        return command.finish(status).stdout


def assert_one_history(run):
    run.assert_every_share_once(SHARES)
    history_in(run.folder)
    (run.folder / "orders/stop").rename(run.folder / "stop")
    assert f"Verified {len(run.history())} steps" in roost(run, "verify")


def test_every_kind_of_partition_ends_in_progress_and_one_history(tmp_path):
    with (
        Network(4) as network,
        Workers(network, tmp_path) as workers,
        Run(tmp_path, 4, *QUICK, *workers.flag(), env=workers.env) as run,
    ):
        everyone = {0, 1, 2, 3}
        run.wait_until_whole(4)
        assert [workers.of(run, replica=n) for n in range(4)] == network.machines

        def replica_with(has_lighthouse):
            host = workers.of(run, "lighthouse")
            return [n for n in range(4) if (workers.of(run, replica=n) is host) == has_lighthouse]

        assert network.controller.reset_connections() == 4
        run.wait_until_whole(4)
        with network.lose(0.05):
            run.wait_for_steps(15)
            assert network.dropped() > 0
        run.wait_until_whole(4)
        assert not run.events("fault", role="host")

        # For long enough that its host is given up. The lighthouse is cut off with it.
        [victim] = replica_with(has_lighthouse=True)
        machine, pid = workers.of(run, replica=victim), run.pid(replica=victim)
        with network.cut(machine):
            wait_for_step(run, everyone - {victim})
            assert workers.of(run, "lighthouse") is not machine
            run.wait_for(lambda: run.events("fault", role="host", replica=victim), "it was lost")
            wait_for(lambda: not is_running(pid), "its lease ended")
        run.wait_until_whole(4)

        # The controller still reaches it, so only the lighthouse itself can tell.
        [victim] = replica_with(has_lighthouse=True)
        machine = workers.of(run, replica=victim)
        with contextlib.ExitStack() as cuts:
            for other in set(network.machines) - {machine}:
                cuts.enter_context(network.cut(machine, other))
            wait_for_step(run, everyone - {victim})
            assert "does not hear" in run.events("fault", role="lighthouse")[-1]["cause"]
        run.wait_until_whole(4)

        victim = replica_with(has_lighthouse=False)[0]
        with network.cut_one_way(workers.of(run, replica=victim), None):
            wait_for_step(run, everyone - {victim})
        run.wait_until_whole(4)

        pair = replica_with(has_lighthouse=False)[:2]
        with network.cut(*(workers.of(run, replica=n) for n in pair)):
            [aside] = run.wait_for(lambda: run.events("host_set_aside"), "one was set aside")
            [victim] = [n for n in pair if workers.of(run, replica=n).name == aside["host"]]
            assert (
                "tcp://10.77.0." in run.events("fault", kind="cut_off", replica=victim)[0]["cause"]
            )
            wait_for_step(run, everyone - {victim})
            run.stop()
        assert not run.events("resumed")
        workers.assert_idle()
    assert_one_history(run)


def assert_turned_away(connections):
    with selectors.DefaultSelector() as waiting:
        for connection in connections:
            waiting.register(connection, selectors.EVENT_READ)
        while waiting.get_map():
            ready = waiting.select(PATIENCE)
            assert ready, "a stranger's connection stays open"
            for key, _ in ready:
                with contextlib.suppress(ConnectionResetError):
                    if said := key.fileobj.recv(4096):
                        assert said.startswith(b"ROOST")
                        assert len(said) <= 44, "it said more than its greeting"
                        continue
                waiting.unregister(key.fileobj).fileobj.close()


def send_strangers(workers):
    """To every port of every machine: the agents', the lighthouse's, and the trainers' three."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    ports = []
    for machine in workers.network.machines:
        lines = machine.run("ss", "-Hltn").splitlines()
        found = [line.split()[3].rpartition(":") for line in lines]
        ports += [(machine.ipv4, int(port)) for host, _, port in found if host != "127.0.0.1"]
    assert len(ports) == 3 + 1 + 3 * 3

    def greeting(version):
        return b"ROOST\r\n\x1a" + struct.pack("<I", version) + os.urandom(32)

    wrong_token = greeting(_core.PROTOCOL) + os.urandom(32)
    for words in (wrong_token, greeting(_core.PROTOCOL + 1), b"GET / HTTP/1.1\r\n\r\n" * 100):
        connections = [socket.create_connection(port, PATIENCE) for port in ports]
        for connection in connections:
            connection.sendall(words)
        assert_turned_away(connections)
    first = workers.network.machines[0].ipv4
    crowded = [port for port in ports if port[0] == first]
    return [socket.create_connection(port, PATIENCE) for port in crowded for _ in range(1000)]


def test_strangers_and_a_dead_controller_do_not_stop_a_detached_job(tmp_path):
    with (
        Network(3) as network,
        Workers(network, tmp_path) as workers,
        Run(tmp_path, 3, *QUICK, "--detach", *workers.flag(), env=workers.env) as run,
    ):
        run.wait_until_whole(3)
        silent = send_strangers(workers)
        run.wait_for_steps(5)
        assert_turned_away(silent)
        assert not run.events("fault")
        assert "Running." in roost(run, "status")
        roost(run, "attach", status=2)

        def newest_step():
            return max(history_in(tmp_path))[0]

        def wait_for_steps_unlogged(count):
            goal = newest_step() + count
            wait_for(lambda: newest_step() >= goal, "the replicas went on")

        # Its machine loses power, so nobody is told.
        with network.cut(network.controller):
            run.kill()
            logged = len(run.events("step"))
            os.kill(run.pid("lighthouse"), signal.SIGKILL)
            wait_for_steps_unlogged(5)
            os.kill(run.pid(replica=1), signal.SIGSTOP)
            wait_for(lambda: not is_running(run.pid(replica=1)), "the frozen one was replaced")
            wait_for_steps_unlogged(150)
        wait_for(lambda: roost(run, "status").count("at step") == 3, "the new one healed")
        assert "without a controller" in roost(run, "status")
        assert len(run.events("step")) == logged
        with Run(tmp_path, 3, *QUICK, "--detach", *workers.flag(), env=workers.env) as again:
            assert "roost attach" in again.finish(2).stderr

        with Command(tmp_path, "-m", "roost", "attach", run.out) as attached:
            run.process = attached.process
            run.wait_for(lambda: len(run.events("step")) > logged + 155, "the gap was filled")
            run.wait_for(lambda: run.events("healed"), "the healing was logged")
            faults = [(fault["role"], fault["kind"]) for fault in run.events("fault")]
            assert faults == [("lighthouse", "crash"), ("trainer", "silent")]
            assert [healed["replica"] for healed in run.events("healed")] == [1]

            # It supervises what it did not start.
            [agent] = run.events("proc_started", role="host", host="m2")
            psutil.Process(agent["pid"]).kill()
            run.wait_for(lambda: run.events("fault", role="host"), "the host was lost")
            workers.start(network.machines[2])
            run.wait_for(lambda: len(run.events("healed")) == 2, "its replica came back")
            attached.process.send_signal(signal.SIGINT)
            assert "roost stop" in attached.finish(130).stderr

        # The job ends by itself, and the next controller has only that to tell.
        (tmp_path / "orders/stop").touch()
        workers.assert_idle()
        assert roost(run, "status").startswith("Finished, without a controller")
        assert "Finished" in roost(run, "attach")
        assert not (run.out / "work").exists()
        assert len(run.events("step")) == newest_step()
    assert_one_history(run)


def test_replicas_meet_at_a_lighthouse_whose_machine_has_its_name_on_loopback(tmp_path):
    env = {"XDG_CONFIG_HOME": str(tmp_path), "ROOST_LIGHTHOUSE": "m0"}
    with Network(2) as network, contextlib.ExitStack() as stack:
        first = network.machines[0]
        first.name_itself_as_debian_does(tmp_path)
        words = "-m", "roost", "lighthouse", "--bind", "m0", "--min-replicas", 2
        stack.enter_context(first.command(tmp_path, *words, env=env))
        wait_for(lambda: first.listens(29510), "the lighthouse listens")
        replicas = [
            stack.enter_context(each.command(tmp_path, SCRIPT, 3, env={**env, "ROOST_REPLICA": n}))
            for n, each in zip("01", network.machines, strict=True)
        ]
        for replica in replicas:
            replica.finish()
    assert len(history_in(tmp_path)) == 3
