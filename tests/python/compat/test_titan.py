"""TorchTitan's own fault-tolerant trainer, on Roost under `roost compat`."""

import contextlib

import pytest

from roost._launch.torchrun import open_store
from roost.torchft.coordination import LighthouseServer
from support import REPOSITORY
from torchft_support import Hashes, under_compat

SCRIPT = REPOSITORY / "tests/python/scripts/titan.py"
PACKAGES = REPOSITORY / "build/titan"

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("mode", "ranks"), [("step", 2), ("diloco", 1)])
def test_a_killed_group_rejoins_with_the_others_weights(tmp_path, monkeypatch, mode, ranks):
    assert (PACKAGES / "torchtitan").is_dir(), "`make test-slow` installs TorchTitan"
    monkeypatch.delenv("ROOST_TOKEN_FILE", raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    hashes = Hashes(tmp_path)
    stores = []
    with contextlib.ExitStack() as stack:
        lighthouse = LighthouseServer("127.0.0.1:0", 1, heartbeat_timeout_ms=60_000)
        stack.callback(lighthouse.shutdown)

        def start(group):
            stores.append(open_store())
            shared = {
                "PYTHONPATH": PACKAGES,
                "TORCHFT_LIGHTHOUSE": lighthouse.address(),
                "REPLICA_GROUP_ID": group,
                "NUM_REPLICA_GROUPS": 2,
                "WORLD_SIZE": ranks,
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": stores[-1][1],
                "TORCHELASTIC_USE_AGENT_STORE": True,
                "GLOO_SOCKET_IFNAME": "lo",
                "OMP_NUM_THREADS": 1,
                "WANDB_MODE": "disabled",
            }
            started = []
            for rank in range(ranks):
                env = {**shared, "RANK": rank, "LOCAL_RANK": rank}
                env = {name: str(value) for name, value in env.items()}
                started.append(stack.enter_context(under_compat(tmp_path, SCRIPT, mode, env=env)))
            return started

        steady, victims = start(0), start(1)
        hashes.wait_until_trained([0, 1], steady + victims)
        for victim in victims:
            victim.process.kill()
        victims = start(1)
        hashes.wait_until_trained([0, 1], steady + victims)
        last = hashes.stop_in(10)
        for command in steady + victims:
            command.finish()
    assert hashes.steps(0) >= set(range(min(hashes.steps(0)), last + 1))
    assert last in hashes.steps(1)
    assert hashes.steps(0) - hashes.steps(1), "the survivor never trained alone"
    hashes.assert_one_history()
