import os

import pytest

from actors import Worker
from roost.actor import ActorError
from roost.spmd import AddrType, SPMDActor, setup_torch_elastic_env


def test_the_variables_are_torchruns(spawn_procs):
    procs = spawn_procs({"hosts": 2, "gpus": 3})
    setup_torch_elastic_env(procs, use_ipaddr=AddrType.IPv4)
    seen = procs.spawn("w", Worker).run.call(lambda: dict(os.environ)).get()
    names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE ROLE_RANK"
    assert [seen.get(4)[name] for name in names.split()] == list("4613124")
    assert len({(each["MASTER_ADDR"], each["MASTER_PORT"]) for each in seen.values()}) == 1
    with pytest.raises(AssertionError, match="both"):
        setup_torch_elastic_env(procs, "127.0.0.1")


def test_a_torchrun_script_runs(spawn_procs, tmp_path):
    (tmp_path / "job.py").write_text(
        "import sys, torch, torch.distributed as dist\n"
        "assert __name__ == '__main__'\n"
        "dist.init_process_group('gloo')\n"
        "total = torch.tensor(dist.get_rank() + 1)\n"
        "dist.all_reduce(total)\n"
        "sys.exit(int(total) - int(sys.argv[1]))\n"
    )
    procs = spawn_procs({"gpus": 2}, preload=["torch"], env={"GLOO_SOCKET_IFNAME": "lo"})
    ranks = procs.spawn("ranks", SPMDActor)
    address, port = ranks.slice(gpus=0).get_host_port.call_one(AddrType.IPv4).get()
    assert all(ranks.main.call(address, port, [str(tmp_path / "job.py"), "3"]).get().values())
    assert all(ranks.main.call(address, port, ["-m", "platform"]).get().values())
    with pytest.raises(ActorError, match="No script or module"):
        ranks.main.call(address, port, []).get()
