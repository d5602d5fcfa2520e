"""Networks with the layers of well-known ones for phones and microcontrollers, and random weights."""

import numpy as np

from models import parse

_INVERTED_RESIDUALS = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]
"""The expansion, the channels, the repeats and the first one's stride."""
_SEPARABLE = [(16, 1), (32, 2), (32, 1), (64, 2), (64, 1), (128, 2), *[(128, 1)] * 5, (256, 2), (256, 1)]
"""The channels and the stride."""


class _Network:
    def __init__(self):
        self.random, self.lines, self.constants = np.random.default_rng(0), [], {}

    def node(self, operator, *operands):
        """Its result's name. An operand that is not a name is a constant."""
        names = [x if isinstance(x, str) else f"c{len(self.lines)}_{n}" for n, x in enumerate(operands)]
        self.constants |= {name: x for name, x in zip(names, operands, strict=True) if not isinstance(x, str)}
        self.lines.append(f"v{len(self.lines)} = {operator}({', '.join(names)})")
        return f"v{len(self.lines) - 1}"

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32) * np.float32((2 / np.prod(shape[1:])) ** 0.5)

    def model(self, ports, result):
        return parse(f"{ports} {{ {' '.join(self.lines)} y = Identity({result}) }}", **self.constants)


def mobilenet_v2(size):
    net = _Network()

    def conv(x, inputs, outputs, window=1, stride=1, groups=1, clips=True):
        operator = f"Conv<pads={[window // 2] * 4}, strides={[stride] * 2}, group={groups}>"
        y = net.node(operator, x, net.normal(outputs, inputs // groups, window, window), net.normal(outputs) / 10)
        return net.node("Clip", y, np.float32(0), np.float32(6)) if clips else y

    x, channels = conv("x", 3, 32, 3, 2), 32
    for expansion, outputs, repeats, first_stride in _INVERTED_RESIDUALS:
        for stride in (first_stride, *[1] * (repeats - 1)):
            wide = channels * expansion
            y = conv(x, channels, wide) if expansion > 1 else x
            y = conv(conv(y, wide, wide, 3, stride, wide), wide, outputs, clips=False)
            x, channels = net.node("Add", x, y) if (stride, channels) == (1, outputs) else y, outputs
    pooled = net.node("Flatten", net.node("GlobalAveragePool", conv(x, channels, 1280)))
    logits = net.node("Gemm<transB=1>", pooled, net.normal(1000, 1280))
    feed = {"x": net.random.standard_normal((1, 3, size, size), np.float32)}
    return net.model(f"(float[1,3,{size},{size}] x) => (float[1,1000] y)", logits), feed


def person_detector():
    """MobileNet in int8 at a quarter of its width, on 96 x 96 pixels. It gives the last layer's bytes."""
    net, zero = _Network(), np.int8(-128)

    def conv(x, inputs, outputs, window=1, stride=1, groups=1):
        """The scales are powers of two, so no way of rounding floats changes a result."""
        pads, terms = [window // 2 // stride] * 2 + [window // 2] * 2, window * window * inputs // groups
        filters = net.random.integers(-127, 128, (outputs, inputs // groups, window, window), np.int8)
        scales = np.float32(2.0) ** -(net.random.integers(0, 2, outputs) + round(np.log2(30 * terms**0.5)))
        bias = net.random.integers(-2000, 2000, outputs, np.int32)
        operands = (
            x,
            np.float32(1),
            zero,
            filters,
            np.float32(scales),
            np.zeros(outputs, np.int8),
            np.float32(1),
            zero,
        )
        return net.node(f"QLinearConv<pads={pads}, strides={[stride] * 2}, group={groups}>", *operands, bias)

    x, channels = conv(net.node("Transpose<perm=[0,3,1,2]>", "x"), 3, 8, 3, 2), 8
    for outputs, stride in _SEPARABLE:
        x, channels = conv(conv(x, channels, channels, 3, stride, channels), channels, outputs), outputs
    features = net.node("Transpose<perm=[0,2,3,1]>", x)
    feed = {"x": net.random.integers(-128, 128, (1, 96, 96, 3), np.int8)}
    return net.model("(int8[1,96,96,3] x) => (int8[1,3,3,256] y)", features), feed
