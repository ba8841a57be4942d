"""Recovery where a restart in place does not help, on machines in network namespaces."""

import contextlib
import functools
import os
import signal

import pytest
from machines import Network
from workers import Workers, wait_for_step

from obedience import Run, history_in
from roost._common.tokens import write_token
from support import Command, Job, wait_for

TINY = ("--steps", 260, "--seq-len", 8, "--shares", 2, "--share-size", 1)
SLOW_DISK = """
import sys, time

def delay(event, arguments):
    if event == "os.rmdir" and str(arguments[0]).endswith("slow-to-remove"):
        time.sleep(3.2)  # More than an actor's cleanup gets by default.

sys.addaudithook(delay)
"""
MASTER_ADDRESS = """
from roost.actor import attach_to_workers
from roost.spmd import AddrType, SPMDActor

rank = attach_to_workers(workers=["tcp://m1:26600"]).spawn_procs().spawn("rank", SPMDActor)
print(rank.get_host_port.call_one(AddrType.IPv4).get()[0])
"""


def test_hosts_without_a_shared_folder_come_and_go_and_the_bits_stay(tmp_path):
    (runs := tmp_path / "runs").mkdir()
    with Network(3) as network:
        network.machines[0].run("mount", "--bind", "-o", "ro", runs, runs)
        for machine in network.machines[1:]:
            machine.hide(runs)
        with Workers(network, tmp_path) as workers:
            flags = (*TINY, "--replicas", 2, "--spares", 1, "--checkpoint-every", 20)
            flags += ("--silence-timeout", 4, "--host-timeout", 4, *workers.flag("name6"))

            def train():
                return Job(tmp_path, "train", *flags, out="runs/run", env=workers.env)

            def mirrors():
                return list((tmp_path / "tmp").glob("roost-mirror-*"))

            first, second, spare = network.machines
            with train() as job:
                job.wait_until_whole(2)
                assert workers.of(job, "lighthouse") is spare
                assert "[fd77::1]" in first.run("ss", "-Htn")

                workers.commands[second.name].process.terminate()
                job.wait_for(lambda: job.events("healed"), "it moved to the spare")
                assert workers.of(job, replica=1) is spare
                assert [left["replica"] for left in job.events("left")] == [1]
                assert not job.events("fault")

                with network.cut(spare):  # With the lighthouse.
                    spare.kill_processes()
                    job.wait_for(lambda: job.events("fault", role="host"), "it was lost")
                    wait_for_step(job, [0])
                assert workers.of(job, "lighthouse") is first

                workers.commands[first.name].process.terminate()
                job.finish(143)
                assert len(mirrors()) == 1  # That of the spare, which was killed.
                last = job.history()[-1]["step"]
                assert job.events("checkpoint")[-1]["step"] == last
                assert f"resumes from step {last}" in job.stderr
                assert [lost["host"] for lost in job.events("fault", role="host")] == [spare.name]
                # Only now, since they leave by the clock, and the steps might run out meanwhile.
                for machine in (first, second):
                    workers.commands[machine.name].finish()

            workers.start(*network.machines)
            with train() as job:
                job.finish()
            assert [resumed["step"] for resumed in job.events("resumed")] == [last]
            assert len(list((job.out / "checkpoints").iterdir())) == 3
            assert not mirrors()
    with Job(tmp_path, "train", *TINY, "--replicas", 1, out="local") as local:
        local.finish()
    weights = [(each.out / "model/model.safetensors").read_bytes() for each in (job, local)]
    assert weights[0] == weights[1]


def test_the_last_host_to_leave_on_notice_has_time_to_remove_its_mirror(tmp_path, monkeypatch):
    (runs := tmp_path / "runs").mkdir()
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(SLOW_DISK)
    monkeypatch.setenv("PYTHONPATH", str(site))
    with Network(1) as network:
        (machine,) = network.machines
        machine.hide(runs)
        with (
            Workers(network, tmp_path) as workers,
            Run(tmp_path, 1, *workers.flag(), out="runs/run", env=workers.env) as run,
        ):
            run.wait_until_whole(1)
            (mirror,) = (tmp_path / "tmp").glob("roost-mirror-*")
            (mirror / "run/slow-to-remove").mkdir()
            workers.commands[machine.name].process.terminate()
            run.finish(143)
            assert not mirror.exists()


@pytest.mark.parametrize("has_room", [True, False])
def test_a_checkpoint_from_a_detached_host_is_logged_only_if_it_arrives(tmp_path, has_room):
    def steps_in(folder):
        return [int(path.name.removeprefix("step-")) for path in folder.glob("checkpoints/step-*")]

    (runs := tmp_path / "runs").mkdir()
    with Network(1) as network:
        network.machines[0].hide(runs)
        flags = ("--detach", "--checkpoint-every", 5)
        with (
            Workers(network, tmp_path) as workers,
            Run(tmp_path, 1, *flags, *workers.flag(), out="runs/run", env=workers.env) as run,
        ):
            run.wait_for(lambda: run.events("checkpoint"), "a checkpoint")
            (mirror,) = (tmp_path / "tmp").glob("roost-mirror-*/run")
            run.kill()
            sent = max(steps_in(run.out))
            wait_for(lambda: max(steps_in(mirror), default=0) > sent + 10, "it went on alone")
            if not has_room:
                (run.out / "checkpoints").rename(run.out / "kept")
                (run.out / "checkpoints").touch()
            with Command(tmp_path, "-m", "roost", "stop", run.out, env=workers.env) as stop:
                stop.finish()
            logged = run.events("checkpoint")[-1]["step"]
            if has_room:
                assert logged == max(steps_in(run.out)) == run.history()[-1]["step"]
            else:
                assert logged <= sent
                assert "could not be copied" in run.events("checkpoint_unwritten")[0]["cause"]


def test_replicas_leave_with_a_checkpoint_if_the_lighthouse_dies_when_all_have_notice(tmp_path):
    flags = ("--spares", 1, "--checkpoint-every", 10**6)
    flags += ("--silence-timeout", 10, "--host-timeout", 3600)
    with (
        Network(2) as network,
        Workers(network, tmp_path, "--grace", 3600) as workers,
        Run(tmp_path, 1, *flags, *workers.flag(), env=workers.env) as run,
    ):

        def wait_for_lighthouses(count):
            started = functools.partial(run.events, "proc_started", role="lighthouse")
            run.wait_for(lambda: len(started()) == count, "the lighthouse started again")

        first, spare = network.machines
        run.wait_until_whole(1)
        assert workers.of(run, "lighthouse") is spare
        with run.waiting_at(0, "forward") as arrival:
            arrival()
            for count, machine in enumerate((first, spare), 1):
                workers.commands[machine.name].process.terminate()
                run.wait_for(lambda n=count: len(run.events("host_notice")) == n, "the notice")
            with network.cut(spare):
                wait_for_lighthouses(2)
            assert workers.of(run, "lighthouse") is first
            os.kill(run.pid("lighthouse"), signal.SIGKILL)
            wait_for_lighthouses(3)
        run.finish(143)
        assert [each["step"] for each in run.events("checkpoint")] == [run.history()[-1]["step"]]
        workers.commands[first.name].finish()


def test_a_failing_host_is_set_aside_and_too_few_hosts_end_in_a_checkpoint(tmp_path):
    flags = ("--spares", 1, "--min-replicas", 2, "--hang-timeout", 8, "--host-timeout", 10)
    with Network(3) as network:
        first, second, spare = network.machines
        with (
            Workers(network, tmp_path, "--interface", "eth0") as workers,
            Run(tmp_path, 2, *flags, *workers.flag("ipv4"), env=workers.env) as run,
        ):
            for count in (1, 2, 3):
                run.wait_until_whole(2)
                assert workers.of(run, replica=1) is second
                os.kill(run.pid(replica=1), signal.SIGKILL)
                run.wait_for(lambda n=count: len(run.events("healed")) >= n, "it healed")
            run.wait_for(lambda: workers.of(run, replica=1) is spare, "it moved")
            run.wait_until_whole(2)
            assert [event["host"] for event in run.events("host_set_aside")] == [second.name]

            spare.kill_processes()
            run.finish(1)
            last = run.history()[-1]["step"]
            assert (
                f"fewer than --min-replicas; the same command resumes from step {last}"
                in run.stderr
            )
            assert "The first cause was in the host m2, with replica 1" in run.stderr
            assert workers.of(run, replica=0) is first
            workers.assert_idle()


def test_a_replica_heals_over_a_link_that_is_slower_than_the_updates(tmp_path):
    with Network(2) as network:
        workers = Workers(network, tmp_path)
        workers.env |= {"WIDTH": "350000", "PAUSE": "0"}  # An update has 70 MB.
        flags = ("--checkpoint-every", 0, *workers.flag())
        with workers, Run(tmp_path, 2, *flags, env=workers.env) as run:
            run.wait_until_whole(2)
            workers.of(run, replica=0).throttle(megabits=400)
            os.kill(run.pid(replica=1), signal.SIGKILL)
            run.wait_for(lambda: run.events("healed") or run.events("fault")[1:], "it healed")
            assert len(run.events("fault")) == 1
            run.stop()


def test_a_replica_spans_hosts_and_all_dies_with_the_controller(tmp_path):
    with (
        Network(4) as network,
        Workers(network, tmp_path) as workers,
        Run(tmp_path, 2, "--procs-per-host", 1, *workers.flag(), procs=2, env=workers.env) as run,
    ):
        run.wait_until_whole(2)
        places = [workers.of(run, replica=n // 2, rank=n % 2) for n in range(4)]
        assert places == network.machines
        os.kill(run.pid(replica=0, rank=1), signal.SIGKILL)
        run.wait_for(lambda: run.events("healed"), "it healed")
        assert run.events("fault")[0]["host"] in ("m0", "m1")
        run.wait_until_whole(2)
        run.process.kill()
        workers.assert_idle()
        with Command(tmp_path, "-m", "roost", "status", run.out) as status:
            assert "its controller has died" in status.finish().stdout
    assert history_in(tmp_path)


def test_a_host_that_is_also_the_controller_may_have_its_name_on_loopback(tmp_path):
    with Network(2) as network, contextlib.ExitStack() as stack:
        first = network.machines[0]
        first.run("ip", "link", "add", "uplink", "up", "type", "veth")  # It leads to no host.
        first.run("ip", "address", "add", "10.88.0.1/24", "dev", "uplink")
        first.run("ip", "route", "add", "default", "dev", "uplink")
        env = {"ROOST_TOKEN_FILE": str(tmp_path / "token")}
        write_token(tmp_path / "token")
        for machine in network.machines:
            machine.name_itself_as_debian_does(tmp_path)
            words = "-m", "roost", "host", "--bind", machine.name
            stack.enter_context(machine.command(tmp_path, *words, env=env))
        with Run(tmp_path, 2, "--hosts", "m0,m1", env=env, preexec_fn=first.enter) as run:
            run.wait_until_whole(2)
            run.stop()
        assert not run.events("fault")
        with first.command(tmp_path, "-c", MASTER_ADDRESS, env=env) as program:
            assert program.finish().stdout.split() == [network.machines[1].ipv4]
