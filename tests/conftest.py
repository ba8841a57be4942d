import gc
import os
import random
import signal

import pytest

# Under nohup the tests' processes would ignore it too. A handler is not inherited.
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda number, frame: None)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What importing torch makes is no garbage, and each `gc.collect()` would go through it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True, scope="session")
def _private_token_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROOST_DATA_CACHE", str(tmp_path_factory.mktemp("tokens")))
        yield


@pytest.fixture
def dice():
    seed = int(os.environ.get("ROOST_CHAOS_SEED", random.randrange(10**6)))
    print(f"ROOST_CHAOS_SEED={seed}")
    return random.Random(seed)
