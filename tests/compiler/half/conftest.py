import math

import pytest

from tensorkiln.passes import scaled


@pytest.fixture
def always_half(monkeypatch):
    """Small layers would otherwise be left in float32."""
    monkeypatch.setattr(scaled, "_WORTHWHILE", math.inf)
