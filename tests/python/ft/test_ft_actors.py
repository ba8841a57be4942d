"""Replicas that are actors of the user's own program."""

import contextlib
import os
import signal

import pytest
import torch
import torch.distributed as dist

import roost.ft
from roost.actor import (
    Actor,
    ActorError,
    Restart,
    SupervisionError,
    attach_to_workers,
    endpoint,
    hosts_from_config,
    this_host,
)
from roost.spmd import setup_torch_elastic_env
from support import PATIENCE, Command, python_path_for, wait_for

pytestmark = pytest.mark.usefixtures("unowned")

WARM = {"preload": ["roost.ft", "torch._dynamo"], "env": {"OMP_NUM_THREADS": "1"}}


class Learner(Actor):
    @endpoint
    def train(self, lighthouse, number, fault=None, is_back=False):
        """Until a replica that is back has had a part in a step."""
        if "RANK" in os.environ:
            dist.init_process_group("gloo")
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        with lighthouse.join(number):
            state = {"optimizer": optimizer}
            replica = roost.ft.Replica(model, state, shares=2, data_group=dist.group.WORLD)
            for step in replica.steps():
                for share in step.shares():
                    if step.number >= 5 and fault == "raise":
                        raise ZeroDivisionError
                    if step.number >= 5 and fault == "kill" and share.key.data_rank == 0:
                        os.kill(os.getpid(), signal.SIGKILL)
                    share.backward(model(torch.randn(8, 4)).square().mean(), back=is_back)
                optimizer.step()
                if step.metrics["back"] > 0:
                    replica.stop()
            return replica.completed, model.weight.tolist()
        return "late"

    @endpoint
    def join(self, lighthouse, *numbers):
        with contextlib.ExitStack() as stack:
            for number in numbers:
                stack.enter_context(lighthouse.join(number))


@pytest.fixture
def spawn_learner():
    meshes = []

    def spawn(host, ranks=1):
        meshes.append(host.spawn_procs({"ranks": ranks}, restart=Restart("mesh"), **WARM))
        if ranks > 1:
            setup_torch_elastic_env(meshes[-1])
        return meshes[-1].spawn("learner", Learner)

    yield spawn
    for mesh in meshes:
        mesh.stop(timeout=0).get(PATIENCE)


@pytest.fixture
def attached(tmp_path):
    token = tmp_path / "token"
    token.touch(0o600)
    token.write_text("a secret of some length\n")
    env = {"PYTHONPATH": python_path_for(__file__), "ROOST_TOKEN_FILE": str(token)}
    with contextlib.ExitStack() as stack:
        files = {ip: tmp_path / ip for ip in ("127.0.0.2", "127.0.0.3")}
        for ip, file in files.items():
            flags = ("--bind", f"{ip}:0", "--address-file", file)
            stack.enter_context(Command(tmp_path, "-m", "roost", "host", *flags, env=env))
        wait_for(lambda: all(map(os.path.exists, files.values())), "the workers")
        addresses = [file.read_text().strip() for file in files.values()]
        hosts = attach_to_workers(workers=addresses, token_file=token)
        yield hosts
        hosts.shutdown().get(PATIENCE)


def check_healing(lighthouse, survivor, victim, fault="kill"):
    going_on = survivor.train.call(lighthouse, 0)
    error = victim.train.call(lighthouse, 1, fault).exception(PATIENCE)
    assert isinstance(error, SupervisionError if fault == "kill" else ActorError), error
    healed = victim.train.call(lighthouse, 1, is_back=True).get(PATIENCE).values()
    assert healed == going_on.get(PATIENCE).values()
    assert healed[0][0] > 5


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_killed_learner_heals_from_its_peer(spawn_learner, ranks):
    learners = [spawn_learner(this_host(), ranks) for _ in range(2)]
    check_healing(roost.ft.Lighthouse(2), *learners)


def test_learners_on_attached_hosts(attached, spawn_learner):
    lighthouse = roost.ft.Lighthouse(2, host=attached.slice(hosts=0))
    check_healing(lighthouse, *(spawn_learner(attached.slice(hosts=n)) for n in range(2)))


def test_a_proc_joins_again_after_an_exception_and_for_another_job(spawn_learner):
    learners = [spawn_learner(this_host()) for _ in range(2)]
    for _ in range(2):
        lighthouse = roost.ft.Lighthouse(2)
        check_healing(lighthouse, *learners, fault="raise")
    assert learners[1].train.call_one(lighthouse, 1).get(PATIENCE) == "late"


def test_mistakes_are_named(spawn_learner):
    hosts = hosts_from_config("two")
    with pytest.raises(ValueError, match="one host"):
        roost.ft.Lighthouse(2, host=hosts)
    with pytest.raises(ValueError, match="they are 1 and 2"):
        roost.ft.Lighthouse(1, min_replicas=2)
    with pytest.raises(ValueError, match="timeouts"):
        roost.ft.Lighthouse(1, hang_timeout=0)
    lighthouse, learner = roost.ft.Lighthouse(2), spawn_learner(this_host())
    with pytest.raises(ActorError, match="numbered from 0"):
        learner.join.call_one(lighthouse, -1).get(PATIENCE)
    with pytest.raises(ActorError, match="in a job already"):
        learner.join.call_one(lighthouse, 0, 1).get(PATIENCE)
    with pytest.raises(ActorError, match=r"host=hosts\.slice"):
        spawn_learner(hosts.slice(hosts=0)).join.call_one(lighthouse, 0).get(PATIENCE)
