import pytest

from tensorkiln.ort import store


@pytest.fixture(autouse=True)
def sessions(tmp_path, monkeypatch):
    """An empty cache of sessions, over the shared one of objects."""
    monkeypatch.setattr(store, "cache_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache" / "sessions"
