import pytest

from passes.optimized import Optimized


@pytest.mark.parametrize(
    ("size", "filters", "attributes", "window", "channels"),
    [
        ("6,7", (1, 16, 3, 3), "<pads=[1,1,1,1]>", (1, 1), 9),
        ("h,w", (2, 24, 3, 3), "<pads=[0,2,1,1], dilations=[2,3]>", (1, 1), 18),
        ("h,w", (3, 16, 3, 3), "<pads=[1,1,1,1]>", (3, 1), 9),
        ("9", (1, 8, 7), "<pads=[3,3]>", (1,), 7),
        ("4,5,6", (3, 16, 2, 3, 3), "", (2, 3, 1), 9),
        ("6,7", (1, 16, 3, 3), "<strides=[2,2]>", (3, 3), 1),
        ("6,7", (4, 32, 3, 3), "", (3, 3), 4),
        ("6,7", (3, 8, 3, 3), "", (3, 3), 3),
    ],
)
def test_the_taps_of_a_layer_with_few_outputs_become_channels(size, filters, attributes, window, channels):
    text = f"(float[2,{filters[1]},{size}] x) => (float[] y) {{ y = Conv{attributes}(x, w) }}"
    layer = Optimized(text, w=filters).only("conv")
    assert (layer.op.window.size, layer.shape[-1]) == (window, channels)
    assert Optimized(text, strict_math=True, w=filters).only("conv").shape[-1] == filters[0]
