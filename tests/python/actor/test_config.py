import pytest

from actors import Worker
from roost import config
from roost.actor import debug_controller, enable_transport, this_host, this_proc


@pytest.fixture(autouse=True)
def untouched():
    yield
    assert config.get_runtime_config() == {}


def test_settings_are_layered_and_reach_procs(spawn_procs):
    with config.configured(stop_actor_timeout="1m 30s", rdma_disable_ibverbs=True) as in_force:
        assert in_force["cleanup_timeout"] == "3s"
        config.configure(cleanup_timeout="4s")
        worker = spawn_procs().spawn("worker", Worker)
    assert worker.run.call_one(config.get_runtime_config).get() == {
        "stop_actor_timeout": "1m 30s",
        "rdma_disable_ibverbs": True,
        "cleanup_timeout": "4s",
    }


def test_monarchs_other_settings_are_accepted():
    with config.configured(codec_max_frame_length=1 << 30) as in_force:
        assert in_force["codec_max_frame_length"] == 1 << 30
    with pytest.raises(ValueError, match="did you mean codec_max_frame_length"):
        config.configure(codec_max_frame_lenght=1)


def test_a_bad_setting_changes_nothing():
    with pytest.raises(ValueError, match="did you mean cleanup_timeout"):
        config.configure(stop_actor_timeout="1s", cleanup_timout="1s")
    for value in (5, "", "5", "5 parsecs", "-1s", "1s and more"):
        with pytest.raises(TypeError, match="duration"):
            config.configure(cleanup_timeout=value)
    with pytest.raises(TypeError, match="True or False"):
        config.configure(enable_log_forwarding="no")


@config.parametrize_config(cleanup_timeout=["1s", "2s"], enable_log_forwarding=[True, False])
def test_every_combination(request):
    assert all(f"{k}={v}" in request.node.name for k, v in config.get_runtime_config().items())
    assert len(config.get_runtime_config()) == 2


@config.parametrize_config_pointwise(cleanup_timeout=["1s", "2s"], mailbox_timeout=["1s", "2s"])
def test_in_step():
    first, second = config.get_runtime_config().values()
    assert first == second


def test_what_roost_does_not_have_says_so():
    for action in [
        debug_controller,
        this_host().sync_workspace,
        this_proc().sync_workspace,
        lambda: enable_transport("tls"),
    ]:
        with pytest.raises(NotImplementedError, match="Roost does not have"):
            action()
    with pytest.raises(RuntimeError, match="before any other use"):
        enable_transport("tcp")
