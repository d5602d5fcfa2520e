"""Random ONNX graphs: mixed operators, awkward and symbolic shapes, shared values, and the passes' patterns.

Every step is continuous and keeps values near 1, so that two right engines agree closely. Only inputs, which
are the same in every engine, are ever compared with a threshold.
"""

import contextlib
from typing import NamedTuple

import numpy as np
import onnx

import tensorkiln as tk
from compiler.onnx_builder import NotApplicable, OnnxBuilder

_SIZES = (1, 2, 3, 4, 5, 7, 8, 9, 12, 13, 16, 17, 24, 33)
# Some are names that the compiler gives to its own indices.
_DIMENSION_NAMES = ("batch", "i0", "i1", "k", "lane", "a + b")


class RandomGraph(NamedTuple):
    model: onnx.ModelProto
    feeds: list[dict[str, np.ndarray]]
    doubtful_feed: dict[str, np.ndarray]
    """One dimension is 0 or 1, which the model may not allow."""
    shapes: dict[str, list[int | tk.Dim]]
    """The inputs' shapes, with promises about the dimensions that every feed keeps."""


def random_graph(seed):
    return grown(Grower(seed))


def grown(builder):
    outputs = builder.grow()
    feeds = [builder.feed(builder.setting(number)) for number in range(builder.settings if builder.dimensions else 1)]
    shrunk = {builder.pick(*builder.dimensions): builder.pick(0, 0, 1)} if builder.dimensions else {}
    dims = {
        name: builder.promise(name, [*sizes, shrunk.get(name, sizes[0])]) for name, sizes in builder.dimensions.items()
    }
    shapes = {name: [dims.get(size, size) for size in shape] for name, (_, shape) in builder.inputs.items()}
    return RandomGraph(builder.model(outputs), feeds, builder.feed(builder.setting(0) | shrunk), shapes)


class Grower(OnnxBuilder):
    def __init__(self, seed):
        super().__init__(seed)
        self.is_symbolic = self.chance(0.5)
        self.values = []

    def grow(self):
        image = [self.pick(1, self.size(2)), self.pick(3, 8, 9, 16, 24), self.size(), self.size()]
        sequence = [self.size(2), self.size(), self.pick(4, 8, 12, 18, 32)]
        shape = self.pick(image, image, sequence, sequence, [self.size() for _ in range(self.pick(1, 2, 3, 5))])
        self.values += [self.input(*shape) for _ in range(self.pick(1, 2))]
        start, length = len(self.values), self.pick(3, 6, 10, 14)
        while len(self.values) < start + length:
            x = self.values[-1] if self.chance(0.8) else self.pick(*self.values)
            with contextlib.suppress(NotApplicable):
                self.values.append(self.step()(self, x))
        used = {name for node in self.nodes for name in node.input}
        return list(dict.fromkeys(x for x in self.values[start:] if x.name not in used or self.chance(0.08))) or [x]

    def step(self):
        return self.pick(*_STEPS)

    def __call__(self, *arguments, **attributes):
        result = super().__call__(*arguments, **attributes)
        # A pattern's inner value that is used elsewhere must survive the pattern's rewriting.
        if result.element_type == onnx.TensorProto.FLOAT and arguments[0] in _LEAKING and self.chance(0.04):
            self.values.append(result)
        return result

    def size(self, most=None):
        sizes = [size for size in _SIZES if size <= (most or size)]
        if not self.is_symbolic or self.chance(0.3):
            return self.pick(*sizes)
        return self.dimension(
            self.pick(*_DIMENSION_NAMES), (self.pick(*sizes[1:]), self.pick(*sizes), sizes[-1] // 3 + 1)
        )

    def promise(self, name, sizes):
        """The compiler relies on bounds and is steered by the typical size, so both vary."""
        bounds = {"min": self.pick(0, min(sizes)), "max": self.pick(None, max(sizes))}
        return tk.Dim(name, **bounds, typical=self.pick(None, *sizes))

    def axis(self, x):
        if not x.rank:
            raise NotApplicable
        return int(self.random.integers(x.rank))

    def nearly(self, number):
        """Now and then another number, so that a pattern must not match."""
        return float(number) * (self.pick(1.25, 0.5) if self.chance(0.06) else 1)

    def either_way(self, op_type, a, b):
        return self(op_type, *self.pick((a, b), (b, a)))

    def partner(self, x):
        """An earlier value that broadcasts with `x`."""
        for index in self.random.permutation(len(self.values)):
            other = self.values[index]
            with contextlib.suppress(ValueError):
                if tuple(map(np.broadcast_shapes, x.shapes, other.shapes)) == x.shapes and other is not x:
                    return other
        return x

    def spread(self, x):
        """A constant that broadcasts to `x`, most often along one axis."""
        chosen = self.pick({self.axis(x)}, {1}, {x.rank - 1}, set(range(x.rank)), set())
        shape = [x.fixed(axis) if axis in chosen and x.is_fixed(axis) else 1 for axis in range(x.rank)]
        return self.constant(self.random.uniform(0.5, 1.5, shape) * self.pick(1, 1, -1))

    def reshaped_like(self, x, like):
        return self("Reshape", x, self("Shape", like), shapes=like.shapes, allowzero=1)


_LEAKING = {"Conv", "MatMul", "Softmax", "Erf", "Tanh", "Sub", "Add", "Concat", "Resize"}


def _unary(g, x):
    return g(g.pick("Relu", "Relu", "Tanh", "Sigmoid", "Neg", "Abs", "LeakyRelu", "HardSwish", "Gelu", "Identity"), x)


def _binary(g, x):
    op_type, other = g.pick("Add", "Add", "Sub", "Mul", "Max", "Min"), g.partner(x)
    return g.either_way(op_type, x, g("Tanh", other) if op_type == "Mul" else other)


def _affine(g, x):
    return g.pick(g.either_way, g)(g.pick("Add", "Mul"), x, g.spread(x)) if g.chance(0.8) else g("Div", x, g.spread(x))


def _select(g, x):
    return g("Where", g("Less", g.values[0], 0.3), x, g.pick(g.partner(x), 0.5))


def _through_double(g, x):
    wide = g("Cast", x, to=onnx.TensorProto.DOUBLE)
    return g("Cast", g("Add", wide, g("ReduceMax", wide, [g.axis(x)])), to=onnx.TensorProto.FLOAT)


def _through_integers(g, x):
    whole = g("Cast", g("Floor", g("Mul", g.values[0], 4.0)), to=onnx.TensorProto.INT64)
    match g.pick("divide", "total", "position", "product"):
        case "divide":
            whole = g(g.pick("Div", "Mod"), whole, g.pick(3, -2))
        case "total":
            whole = g(g.pick("ReduceSum", "ReduceMax"), whole, [g.axis(whole)])
        case "position":
            whole = g("ArgMax", whole, axis=g.axis(whole), select_last_index=g.pick(0, 1))
        case "product":
            whole = g("MatMul", whole, g.random.integers(-2, 3, (whole.fixed(-1),) * 2))
    narrow = g("Cast", whole, to=g.pick(onnx.TensorProto.INT8, onnx.TensorProto.INT32, onnx.TensorProto.BOOL))
    return g("Add", x, g("Tanh", g("Mul", g("Cast", narrow, to=onnx.TensorProto.FLOAT), 0.2)))


def _scale_by_size(g, x):
    size = g("Cast", g("Gather", g("Shape", x), g.axis(x)), to=onnx.TensorProto.FLOAT)
    return g("Div", x, g("Sqrt", g("Sqrt", size)))


def _window(g, x, size=None):
    if not 3 <= x.rank <= 5:
        raise NotApplicable
    size = size or g.pick([3] * 3, [3] * 3, [1] * 3, [g.pick(1, 2, 3, 5) for _ in range(3)])
    size = size[: x.rank - 2]
    pads = g.pick(*[[(n - 1) // 2 for n in size] + [n // 2 for n in size]] * 3, [0] * len(size) + [n - 1 for n in size])
    strides = [g.pick(1, 2, 3) if g.chance(0.2) else 1 for _ in size]
    return {"kernel_shape": size, "pads": pads, "strides": strides}


def _conv(g, x, size=None, groups=None):
    window, channels = _window(g, x, size), x.fixed(1)
    groups = groups or g.pick(1, 1, 1, 1, channels, 2 - channels % 2)
    outputs = groups * g.pick(1, 1, 2) if groups == channels > 1 else groups * g.pick(channels, *_SIZES)
    filters = (outputs, channels // groups, *window["kernel_shape"])
    if g.chance(0.1):
        window |= {"dilations": [2] * (x.rank - 2), "pads": [2 * amount for amount in window["pads"]]}
    bias = g.pick(None, g.weights(outputs))
    return g("Conv", x, g.weights(*filters, terms=np.prod(filters[1:])), bias, group=groups, **window)


def _pointwise(g, x):
    return _conv(g, x, [1] * 3, 1)


def _inverted_block(g, x):
    wide = g.pick(_unary, _affine)(g, _pointwise(g, x))
    return _conv(g, wide, groups=wide.fixed(1)) if g.chance(0.7) else _pool(g, wide)


def _transposed_conv(g, x):
    window = _window(g, x) | {"strides": [g.pick(1, 2)] * (x.rank - 2)}
    return g(
        "ConvTranspose", x, g.weights(x.fixed(1), g.pick(1, 3, 8), *window["kernel_shape"], terms=x.fixed(1)), **window
    )


def _pool(g, x):
    window = _window(g, x)
    if g.chance(0.2):
        return g(g.pick("GlobalAveragePool", "GlobalMaxPool"), x)
    return g("MaxPool", x, **window) if g.chance(0.5) else g("AveragePool", x, count_include_pad=g.pick(0, 1), **window)


def _batch_norm(g, x):
    channels = x.fixed(1)
    return g("BatchNormalization", x, *(g.weights(channels) for _ in range(3)), g.random.uniform(0.8, 2, channels))


def _instance_norm(g, x):
    if x.rank < 3:
        raise NotApplicable
    return g("InstanceNormalization", x, g.weights(x.fixed(1)), g.weights(x.fixed(1)), epsilon=0.1)


def _enlarge(g, x):
    if x.rank != 4:
        raise NotApplicable
    scales = [1.0, 1.0, g.pick(1.0, 2.0, 2.0), g.pick(2.0, 3.0)]
    if g.chance(0.2):
        return g("Resize", x, None, scales, mode="linear")
    large = g("Resize", x, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    return _conv(g, large, groups=1) if g.chance(0.7) else large


def _dense(g, x, outputs=None):
    depth = x.fixed(-1)
    outputs = outputs or g.pick(depth, *_SIZES)
    y = g("MatMul", x, g.weights(depth, outputs, terms=depth))
    return g.either_way("Add", y, g.weights(outputs)) if g.chance(0.6) else y


def _weights_first(g, x):
    return g("MatMul", g.weights(g.pick(*_SIZES), x.fixed(-2), terms=x.fixed(-2)), x)


def _shared_weights(g, x):
    depth = x.fixed(-1)
    weights = g.weights(depth, depth, terms=depth)
    y = _affine(g, g("MatMul", x, weights))
    return g(g.pick("MatMul", "MatMul", "Add"), y, g.pick(weights, g("Transpose", weights)))


def _linear_tree(g, x):
    a, b = _dense(g, x, 24), _dense(g, g.partner(x), 24)
    return _dense(g, g.pick(g("Add", a, b), g("Concat", a, g.pick(b, x, a), axis=-1), a), g.pick(2, 5))


def _swap_last(g, x):
    return g("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])


def _gram(g, x):
    return g("Tanh", g("Mul", g("MatMul", x, _swap_last(g, g.partner(x))), 0.1))


def _attention(g, x):
    heads = g.pick(1, 2, 3)
    depth = g.pick(1, 4, 5, 8)

    def project():
        y = _dense(g, x, heads * depth)
        return g("Transpose", g("Reshape", y, [0, 0, heads, depth]), perm=[0, 2, 1, 3]) if x.rank == 3 else y

    queries, keys, values = project(), _swap_last(g, project()), project()
    scores = g("MatMul", g.pick(queries, g("Mul", queries, 0.5)), g.pick(keys, g("Div", keys, 2.0)))
    for _ in range(g.pick(0, 1, 2, 3)):
        scores = g.pick(_affine, _affine, _binary, _unary, _causal)(g, scores)
    weights = g("Softmax", scores, axis=-2 if g.chance(0.1) else -1)
    weights = g("Where", g("IsNaN", weights), 0.0, weights) if g.chance(0.3) else weights
    mixed = g("MatMul", weights, weights if g.chance(0.05) else values)
    return (
        g("Reshape", g("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, mixed.fixed(1) * mixed.fixed(3)])
        if x.rank == 3
        else mixed
    )


def _causal(g, scores):
    ones = g("Expand", True, g("Shape", scores), shapes=scores.shapes)
    return g("Where", g("Trilu", ones, upper=0), scores, -20.0)


def _gelu(g, x):
    if g.chance(0.5):
        curve = g("Erf", g.pick(g("Div", x, g.nearly(2**0.5)), g("Mul", x, g.nearly(0.5**0.5))))
    else:
        cube = g.pick(g("Pow", x, 3.0), g("Mul", g("Mul", x, x), x), g("Mul", x, x))
        curve = g("Tanh", g("Mul", g("Add", x, g("Mul", cube, g.nearly(0.044715))), g.nearly((2 / np.pi) ** 0.5)))
    factors = [x, g.either_way("Add", curve, g.nearly(1)), g.constant(g.nearly(0.5))]
    a, b, c = (factors[index] for index in g.random.permutation(3))
    return g("Mul", g("Mul", a, b), c)


def _hard_swish(g, x):
    ramp = g("Clip", g("Add", g.partner(x) if g.chance(0.1) else x, g.nearly(3)), 0.0, g.nearly(6))
    return g("Div", g.either_way("Mul", x, ramp), g.nearly(6))


def _norm(g, x):
    axes = [g.pick(-1, -1, g.axis(x))]
    if g.chance(0.3):
        return g("LayerNormalization", x, g.weights(x.fixed(-1)), g.weights(x.fixed(-1)), epsilon=0.1)
    deviation = g("Sub", x, g("ReduceMean", g.partner(x) if g.chance(0.1) else x, axes)) if g.chance(0.7) else x
    square = g.pick(g("Pow", deviation, 2.0), g("Mul", deviation, deviation))
    root = g("Sqrt", g("Add", g("ReduceMean", square, [g.axis(x)] if g.chance(0.1) else axes), 0.1))
    return g("Div", deviation, root) if g.chance(0.7) else g("Mul", deviation, g("Reciprocal", root))


def _softmax(g, x):
    return g(g.pick("Softmax", "Softmax", "LogSoftmax"), x, axis=g.pick(-1, g.axis(x)))


def _reduce(g, x):
    axes = sorted({g.axis(x) for _ in range(g.pick(1, 1, 2, 3))})
    total = g(g.pick("ReduceMean", "ReduceMax", "ReduceMin"), x, axes, keepdims=g.pick(0, 1, 1))
    return g("Mul", x, g("Sigmoid", total)) if g.chance(0.6) else total


def _transpose(g, x):
    g.axis(x)
    return g("Transpose", x, perm=g.random.permutation(x.rank).tolist())


def _reshape(g, x):
    axis = g.axis(x)
    match g.pick("flatten", "unsqueeze", "split", "there and back", "shuffle"):
        case "flatten":
            return g("Flatten", x, axis=axis)
        case "unsqueeze" if x.rank < 5:
            return g("Unsqueeze", x, [axis])
        case "split" if x.rank < 5 and x.fixed(-1) % 2 == 0:
            return g("Reshape", x, [0] * (x.rank - 1) + [2, x.fixed(-1) // 2])
        case "shuffle" if x.rank == 4 and x.fixed(1) % 4 == 0:
            return g("DepthToSpace", x, blocksize=2, mode=g.pick("DCR", "CRD"))
    return g.reshaped_like(g.pick(_unary, _transpose, _softmax)(g, g("Flatten", x, axis=axis)), x)


def _slice(g, x):
    start, stop, step = g.pick((1, 2**31, 1), (0, -1, 1), (0, 2**31, 2), (-1, -(2**31), -1), (0, 3, 1), (-2, 2**31, 1))
    return g("Slice", x, [start], [stop], [g.axis(x)], [step])


def _pad(g, x):
    mode, axis = g.pick("constant", "constant", "edge"), g.axis(x)
    return g("Pad", x, [g.pick(0, 1, 2), g.pick(0, 1, 3)], g.pick(None, 0.5), [axis], mode=mode)


def _concat(g, x):
    return g("Concat", *(g.pick(x, g.partner(x), _unary(g, x)) for _ in range(g.pick(2, 2, 3, 5))), axis=g.axis(x))


def _tile(g, x):
    axis = g.axis(x)
    return g("Tile", x, [2 if other == axis else 1 for other in range(x.rank)])


def _gather(g, x):
    axis = g.axis(x)
    if g.chance(0.3):
        return g("Gather", x, g.input(g.size(9), dtype=g.pick(np.int32, np.int64)), axis=axis)
    least = min(shape[axis] for shape in x.shapes)
    return g("Gather", x, g.random.integers(-least, least, g.pick((), (2,), (5,))), axis=axis)


def _two_gathers(g, x):
    count, axis = g.size(9), g.axis(x)
    first, second = (g.input(count, dtype=np.int64) for _ in range(2))
    nested = g("Gather", first, second)
    return g("Sub", g("Gather", x, first, axis=axis), g("Gather", x, g.pick(second, nested), axis=axis))


_STEPS = (
    *(_unary, _binary, _affine, _conv, _dense) * 3,
    *(_pointwise, _inverted_block, _pool, _attention, _transpose, _reshape, _concat) * 2,
    *(_select, _through_double, _transposed_conv, _batch_norm, _enlarge, _shared_weights, _linear_tree, _gram),
    *(_gelu, _hard_swish, _norm, _softmax, _reduce, _slice, _pad, _tile, _gather),
    *(_through_integers, _scale_by_size, _instance_norm, _weights_first, _two_gathers, _enlarge),
)
