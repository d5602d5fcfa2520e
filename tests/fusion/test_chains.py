"""Which layers on a large image share a kernel."""

import pytest

from passes.optimized import Optimized
from tensorkiln.fusion.fusing import fuse
from tensorkiln.fusion.group import reduces

BLOCK = """(float[1, 64, 64, 8] pixels) => (y{more}) {{
    x = Transpose <perm = [0, 3, 1, 2]> (pixels)
    wide = Conv(x, expand)
    bent = Relu(wide)
    mixed = Conv <pads = [1, 1, 1, 1], group = 48> (bent, filters)
    narrow = Conv(mixed, project)
    y = Add(narrow, x)
}}"""
WIDE_BYTES = 64 * 64 * 48 * 4


@pytest.mark.parametrize(
    ("more", "cache_bytes", "layers"),
    [
        ("", WIDE_BYTES // 2, [3]),
        ("", WIDE_BYTES, [2, 1]),  # It would stay in cache anyway.
        ("", WIDE_BYTES // 32, [2, 1]),  # Not even three rows would.
        (", mixed", WIDE_BYTES // 2, [2, 1]),
        (", bent", WIDE_BYTES // 2, [1, 2]),
    ],
)
def test_an_inverted_residual(more, cache_bytes, layers):
    model = Optimized(BLOCK.format(more=more), expand=(48, 8, 1, 1), filters=(48, 1, 3, 3), project=(8, 48, 1, 1))
    groups, _ = fuse(model.graph, True, cache_bytes)
    assert [sum(map(reduces, group.members)) for group in groups if group.anchor] == layers
