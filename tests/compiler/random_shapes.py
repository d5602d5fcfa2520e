"""Random ONNX graphs that compute with their own symbolic sizes, as exports with dynamic axes do.

They pad, slice, partition into windows and broadcast by formulas, between the layers of `random_graphs`. Each is valid
at all of its settings, which include sizes of 1. Some sizes pass through the data, so that only a run finds them out.
"""

import math
from dataclasses import replace

import numpy as np
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from compiler.onnx_builder import OPSET, NotApplicable, Tensor
from compiler.random_graphs import Grower, grown

_END = 2**63 - 1
_LARGEST_SIZE = 10_000


def random_shape_graph(seed):
    return grown(_ShapeGrower(seed))


class _ShapeGrower(Grower):
    settings = 8

    def __init__(self, seed):
        super().__init__(seed)
        self.least = self.pick(1, 1, 1, 4, 12)
        self.hides_sizes = self.chance(0.25)

    def size(self, most=None):
        if self.chance(0.15):
            return self.pick(1, 1, 2, most or 6)
        least, most = (1, most + 1) if most else (self.least, self.least + 20)
        sizes = self.random.permutation([least, *self.random.integers(least, most + 1, self.settings - 1)])
        return self.dimension(self.pick("batch", "n") if most < 12 else self.pick("h", "w", "i0"), sizes.tolist())

    def step(self):
        return self.pick(*_STEPS) if self.chance(0.65) else super().step()

    def formula(self, op_type, *operands, **attributes):
        """A node on sizes, whose value is known at every setting."""
        tensors = [x if isinstance(x, Tensor) else self.constant(x) for x in operands]
        result = self(op_type, *tensors, **attributes)
        evaluator = ReferenceEvaluator(self.nodes[-1], opsets={"": OPSET})
        feeds = ({x.name: x.values[setting] for x in tensors} for setting in range(self.settings))
        values = tuple(np.asarray(evaluator.run(None, feed)[0]) for feed in feeds)
        if op_type != "Concat" and any(np.abs(value).max() > _LARGEST_SIZE for value in values):
            raise NotApplicable
        return replace(result, values=values)

    def extent(self, x, axis):
        """As a vector of one element."""
        if self.chance(0.5):
            size = self("Shape", x, start=axis, end=axis + 1)
        else:
            size = self("Unsqueeze", self("Gather", self("Shape", x), axis), [0])
        if self.hides_sizes and self.chance(0.4):
            flat = self("Reshape", self.values[0], [-1])
            first = self("Gather", flat, [0]) if self.chance(0.9) else self("Slice", flat, [0], [1])
            size = self("Add", size, self("Cast", self("Greater", first, 1e9), to=TensorProto.INT64))
        return replace(size, values=tuple(np.array([shape[axis]]) for shape in x.shapes))

    def long_axis(self, x):
        """Most often a symbolic one."""
        symbolic = [axis for axis in range(x.rank) if not x.is_fixed(axis)]
        return self.pick(*symbolic) if symbolic and self.chance(0.85) else self.axis(x)

    def vector(self, *sizes):
        return self.formula("Concat", *(size if isinstance(size, Tensor) else [size] for size in sizes), axis=0)

    def reshaped(self, x, *sizes):
        """Now and then one size is left to be inferred."""
        shapes = tuple(tuple(value.tolist()) for value in self.vector(*sizes).values)
        assert list(map(math.prod, shapes)) == list(map(math.prod, x.shapes))
        inferred = self.random.integers(len(sizes)) if self.chance(0.6) else None
        written = self.vector(*(-1 if axis == inferred else size for axis, size in enumerate(sizes)))
        return self("Reshape", x, written, shapes=shapes)

    def sliced(self, x, axis, start, stop, step=1):
        return self("Slice", x, self.vector(start), self.vector(stop), [axis], [step])


def _arithmetic(g, x, depth=2):
    """Of any sign."""
    size = g.extent(x, g.long_axis(x))
    for _ in range(g.pick(1, 1, 2, 3)):
        number = [g.pick(2, 2, 3, 4, 7)]
        other = _arithmetic(g, x, depth - 1) if depth and g.chance(0.25) else number
        match g.pick("divide", "divide", "divide by a size", "combine", "combine", "sign", "choose", "float", "int32"):
            case "divide":
                size = _divided(g, size, [g.pick(1, 1, 1, -1) * number[0]])
            case "divide by a size":
                size = _divided(g, size, g.extent(x, g.axis(x)))
            case "combine":
                size = g.formula(
                    g.pick("Add", "Sub", "Sub", "Mul", "Min", "Max"), *g.pick((size, other), (other, size))
                )
            case "sign":
                size = g.formula(g.pick("Neg", "Abs"), size)
            case "choose":
                test = g.formula(g.pick("Less", "Equal", "GreaterOrEqual"), size, other)
                size = g.formula("Where", g.formula("Not", test) if g.chance(0.3) else test, size, number)
            case "float":
                scaled = g.formula("Div", g.formula("Cast", size, to=TensorProto.FLOAT), float(number[0]))
                size = g.formula("Cast", g.formula(g.pick("Floor", "Ceil", "Identity"), scaled), to=TensorProto.INT64)
            case "int32":
                size = g.formula("Cast", g.formula("Cast", size, to=TensorProto.INT32), to=TensorProto.INT64)
    return size


def _divided(g, size, divisor):
    return g.formula("Div", size, divisor) if g.chance(0.5) else g.formula("Mod", size, divisor, fmod=g.pick(0, 0, 1))


def _count(g, x):
    """From 1 to a few."""
    size = _arithmetic(g, x)
    if g.chance(0.5):
        return g.formula("Add", g.formula("Mod", size, [g.pick(2, 3, 5)]), [1])
    return g.formula("Min", g.formula("Max", size, [1]), [g.pick(3, 6)])


def _padded_to_multiple(g, x, axis, multiple):
    size, m = g.extent(x, axis), [multiple]
    match g.pick("twice", "negated", "rounded", "always", "chosen"):
        case "twice":
            amount = g.formula("Mod", g.formula("Sub", m, g.formula("Mod", size, m)), m)
        case "negated":
            amount = g.formula("Mod", g.formula("Neg", size), m)
        case "rounded":
            windows = g.formula("Div", g.formula("Add", size, [multiple - 1]), m)
            amount = g.formula("Sub", g.formula("Mul", windows, m), size)
        case "always":
            amount = g.formula("Sub", m, g.formula("Mod", size, m))
        case "chosen":
            rest = g.formula("Mod", size, m)
            amount = g.formula("Where", g.formula("Equal", rest, [0]), [0], g.formula("Sub", m, rest))
    return g("Pad", x, g.vector(0, amount), None, [axis], mode=g.pick("constant", "constant", "edge"))


def _windows(g, x):
    """Pad, partition, mix within each window, merge and crop, on one or two axes."""
    axes = sorted({g.long_axis(x) for _ in range(g.pick(1, 2, 2))})
    side, padded, before = g.pick(2, 3, 4, 7), x, [g.extent(x, axis) for axis in axes]
    for axis in axes:
        padded = _padded_to_multiple(g, padded, axis, side)
    if g.chance(0.3):
        padded = _roll(g, padded)
    whole, split, inner = [g.extent(padded, axis) for axis in range(x.rank)], [], []
    for axis, size in enumerate(whole):
        split += [g.formula("Div", size, [side]), side] if axis in axes else [size]
        inner += [len(split) - 1] * (axis in axes)
    order = [axis for axis in range(len(split)) if axis not in inner] + inner
    moved = g("Transpose", g.reshaped(padded, *split), perm=order)
    area = side ** len(axes)
    windows = g("Reshape", moved, [-1, area])
    mixed = g.pick(g("MatMul", windows, g.weights(area, area, terms=area)), g("Softmax", windows))
    back = g("Transpose", g.reshaped(mixed, *(split[axis] for axis in order)), perm=np.argsort(order).tolist())
    merged = g.reshaped(back, *whole)
    cropped = g("Slice", merged, [0] * len(axes), g.vector(*before), axes)
    return g.pick(cropped, g("Add", cropped, x), merged)


def _roll(g, x):
    axis, shift = g.long_axis(x), g.pick(1, -1, 3, -2)
    return g("Concat", g.sliced(x, axis, shift, _END), g.sliced(x, axis, 0, shift), axis=axis)


def _crops(g, x):
    axis = g.long_axis(x)
    for _ in range(g.pick(1, 2, 3, 6)):
        start, stop = g.pick(0, 0, 1, 1, 2, -2, -5, -9), g.pick(_END, _END, -1, -1, -2, 3, 8)
        x = g.sliced(x, axis, start, stop, g.pick(1, 1, 1, 2)) if g.chance(0.85) else g.sliced(x, axis, -1, -_END, -1)
        x = g("Pad", x, [g.pick(0, 1), g.pick(0, 2)], None, [axis]) if g.chance(0.2) else x
    return x


def _one_element(g, x):
    """An axis of size 1 whose size is still a formula."""
    axis = g.long_axis(x)
    one = g.sliced(x, axis, *g.pick((-1, _END), (-1, _END), (0, 1)))
    return g.pick(one, one, g("Sub", x, one), g("Concat", x, one, axis=axis), g("Squeeze", one, [axis]))


def _computed_slice(g, x):
    size, axis = _arithmetic(g, x), g.long_axis(x)
    bounds = g.pick((0, size, 1), (size, _END, 1), (size, _arithmetic(g, x), g.pick(1, 2, -1)), (size, -_END, -2))
    return g.sliced(x, axis, *bounds)


def _computed_pad(g, x):
    amounts = g.vector(g.pick(0, 1, _count(g, x)), _count(g, x))
    return g("Pad", x, amounts, None, [g.long_axis(x)], mode=g.pick("constant", "edge", "wrap"))


def _halves(g, x):
    axis = g.long_axis(x)
    size = g.extent(x, axis)
    half = g.formula("Div", g.formula("Add", size, [1]), [2])
    return g("Add", g.sliced(x, axis, 0, half), g.sliced(x, axis, g.formula("Neg", half), _END))


def _repeat(g, x):
    axis, count = g.axis(x), _count(g, x)
    sizes = g.vector(*(count if other == axis else 1 for other in range(x.rank)))
    if g.chance(0.5) or x.rank > 4:
        return g("Tile", x, sizes)
    return g("ReduceMean", g("Expand", g("Unsqueeze", x, [axis]), g.vector(sizes, 1)), [g.axis(x)], keepdims=0)


def _merge_axes(g, x):
    axis = g.axis(x)
    if axis + 1 == x.rank:
        raise NotApplicable
    sizes = [g.extent(x, other) for other in range(x.rank)]
    merged = g.reshaped(x, *sizes[:axis], g.formula("Mul", *sizes[axis : axis + 2]), *sizes[axis + 2 :])
    return g.reshaped(g("Softmax", merged, axis=axis), *sizes) if g.chance(0.6) else merged


def _positions(g, x):
    axis = g.long_axis(x)
    size = g.extent(x, axis)
    count = g.formula("Squeeze", g.pick(size, _count(g, x)), [0])
    places = g("Mod", g("Mul", g("Range", 0, count, 1), g.pick(1, 2, -3)), size)
    return g("Gather", x, places, axis=axis)


_STEPS = (
    *(_windows, _crops, _one_element, _computed_slice) * 2,
    *(_roll, _computed_pad, _halves, _repeat, _merge_axes, _positions),
)
