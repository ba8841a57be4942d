import pytest


@pytest.fixture(autouse=True, scope="session")
def _private_token_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROOST_DATA_CACHE", str(tmp_path_factory.mktemp("tokens")))
        yield
