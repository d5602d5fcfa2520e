"""The deformable convolution, against the standard's reference implementation."""

import pytest
from onnx.reference import ReferenceEvaluator

import tensorkiln as tk
from models import assert_same, normal, one_node


@pytest.mark.parametrize(("groups", "offset_groups"), [(1, 1), (2, 1), (1, 3), (3, 2)])
def test_groups_strides_dilations_and_pads(groups, offset_groups):
    offsets, mask = 2 * normal(2, offset_groups * 12, 3, 5, seed=1), normal(2, offset_groups * 6, 3, 5, seed=2)
    inputs = [normal(2, 6, 5, 6), normal(6, 6 // groups, 2, 3, seed=3), offsets, normal(6), mask]
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 2, 0, 1]}
    model, feed = one_node("DeformConv", inputs, group=groups, offset_group=offset_groups, **window)
    assert_same(tk.compile(model).run(feed), ReferenceEvaluator(model).run(None, feed))
