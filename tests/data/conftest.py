import pytest


@pytest.fixture(autouse=True)
def token_cache(tmp_path_factory, monkeypatch):
    """Give each test an empty token cache, and return its folder."""
    home = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    return home / "shardtune"
