import os
import random

import pytest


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
