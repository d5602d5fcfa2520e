"""Generated models of any size, in the shapes that make compilers slow. benchmarks/scaling.py times them."""

import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

WIDTH = 32


class Builder:
    """`b.Add(x, 1.0)` adds a node. Operands that are not names become constants."""

    def __init__(self):
        self.nodes, self.constants, self._random = [], [], np.random.default_rng(0)

    def __getattr__(self, op_type):
        def add(*operands, results=1, **attributes):
            inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
            outputs = [f"{op_type}_{len(self.nodes)}_{n}" for n in range(results)]
            self.nodes.append(helper.make_node(op_type, inputs, outputs, **attributes))
            return outputs if results > 1 else outputs[0]

        return add

    def constant(self, data):
        data = np.asarray(data)
        data = data.astype(np.float32) if data.dtype.kind == "f" else data
        self.constants.append(numpy_helper.from_array(data, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def normal(self, *shape):
        return self._random.standard_normal(shape)

    def matrix(self, rows, columns):
        return self.normal(rows, columns) / math.sqrt(rows)

    def model(self, result, **shapes):
        inputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in shapes.items()]
        graph = helper.make_graph(self.nodes, "main", inputs, [onnx.ValueInfoProto(name=result)], self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)


def selects(count):
    """Each uses the last result twice, so there are `2 ** count` paths."""
    b, y = Builder(), "x"
    for _ in range(count):
        y = b.Where(b.Greater("x", b.normal()), y, b.Add(y, b.normal()))
    return b.model(y, x=(8, WIDTH))


def atan2(count):
    """As PyTorch's exporter spells it, nested `count` deep."""
    b, y = Builder(), "y"
    for _ in range(count):
        slope = b.Atan(b.Div(y, "x"))
        turned = b.Where(b.Greater(y, 0.0), b.Add(slope, math.pi), b.Sub(slope, math.pi))
        angle = b.Where(b.Less("x", 0.0), turned, slope)
        y = b.Where(b.IsNaN(angle), 0.0, angle)
    return b.model(y, x=(8, WIDTH), y=(8, WIDTH))


def _chain(nodes, shape):
    b, y = Builder(), "x"
    for n in range(nodes // 2):
        y = b.Abs(b.Sub(y, b.normal(*shape))) if n % 2 else b.Neg(b.Mul(y, 1 + b.normal(*shape) / 100))
    return b.model(y, x=(8, WIDTH))


def scalar_chain(nodes):
    """Like those below, it has a distinct constant for every second node."""
    return _chain(nodes, ())


def vector_chain(nodes):
    return _chain(nodes, (WIDTH,))


def irregular_chain(nodes):
    """The operators are in no pattern, so no two kernels are alike."""
    b, y, random = Builder(), "x", np.random.default_rng(1)
    for binary, unary in random.integers(0, 3, (nodes // 2, 2)):
        y = (b.Abs, b.Neg, b.Relu)[unary]((b.Add, b.Sub, b.Max)[binary](y, b.normal()))
    return b.model(y, x=(8, WIDTH))


def wide_sum(nodes):
    b = Builder()
    return b.model(b.Sum(*(b.Relu(b.Add("x", b.normal(WIDTH))) for _ in range(nodes // 2))), x=(8, WIDTH))


def wide_concat(nodes):
    b = Builder()
    parts = [b.Relu(b.Add("x", b.normal(WIDTH))) for _ in range(nodes // 2)]
    return b.model(b.Concat(*parts, axis=1), x=(8, WIDTH))


def wide_layers(nodes):
    """All their results are alive at once."""
    b = Builder()
    parts = [b.Relu(b.MatMul("x", b.matrix(WIDTH, 16))) for _ in range(nodes // 2)]
    return b.model(b.Concat(*parts, axis=1), x=("rows", WIDTH))


def small_layers(nodes):
    b, y = Builder(), "x"
    for _ in range(nodes // 2):
        y = b.Tanh(b.MatMul(y, b.matrix(WIDTH, WIDTH)))
    return b.model(y, x=(8, WIDTH))


def scaled_layers(nodes):
    """Each has a scalar of its own, as the layers of a quantised model do."""
    b, y = Builder(), "x"
    for _ in range(nodes // 4):
        y = b.Tanh(b.Mul(b.Relu(b.MatMul(y, b.matrix(WIDTH, WIDTH))), 2 + b.normal() / 10))
    return b.model(y, x=(8, WIDTH))


def dense_block(layers):
    """Each layer reads the results of all those before it."""
    b, y, growth = Builder(), "x", 8
    for n in range(1, layers + 1):
        normed = b.Relu(b.Add(b.Mul(y, 1 + b.normal(n * growth, 1, 1) / 10), b.normal(n * growth, 1, 1)))
        y = b.Concat(y, b.Conv(normed, b.normal(growth, n * growth, 1, 1) / n / growth), axis=1)
    return b.model(y, x=(1, growth, 7, 7))


def _route(b, experts):
    """The weights of each token's best two experts, and their numbers."""
    weights, chosen = b.TopK(b.Softmax(b.MatMul("x", b.matrix(WIDTH, experts))), [2], results=2)
    return b.Div(weights, b.ReduceSum(weights, [-1])), chosen


def _expert(b, x):
    gate, up = (b.MatMul(x, b.matrix(WIDTH, 2 * WIDTH)) for _ in range(2))
    return b.MatMul(b.Mul(b.Mul(gate, b.Sigmoid(gate)), up), b.matrix(2 * WIDTH, WIDTH))


def masked_experts(experts):
    """Every expert computes every token, and most results get a weight of zero."""
    b, total = Builder(), "x"
    weights, chosen = _route(b, experts)
    for n in range(experts):
        share = b.ReduceSum(b.Mul(weights, b.Cast(b.Equal(chosen, n), to=onnx.TensorProto.FLOAT)), [-1])
        total = b.Add(total, b.Mul(_expert(b, "x"), share))
    return b.model(total, x=("tokens", WIDTH))


def routed_experts(experts):
    """Each expert gathers its own tokens, as a traced Mixtral block does."""
    b, total = Builder(), "x"
    weights, chosen = _route(b, experts)
    masks = b.Transpose(b.OneHot(chosen, experts, [0, 1]), perm=[2, 1, 0])
    for n in range(experts):
        found = b.NonZero(b.Gather(masks, n))
        ranks, tokens = (b.Gather(found, axis) for axis in range(2))
        share = b.Gather(b.Reshape(weights, [-1, 1]), b.Add(b.Mul(tokens, 2), ranks))
        result = b.Mul(_expert(b, b.Gather("x", tokens)), share)
        total = b.ScatterND(total, b.Unsqueeze(tokens, [1]), result, reduction="add")
    return b.model(total, x=("tokens", WIDTH))


def heavy(folder, megabytes, form="plain", layers=12):
    """Writes a model whose weights are in a file beside it, a piece at a time. Returns its path and its width."""
    b, y, width = Builder(), "x", math.isqrt(int(megabytes * 1e6 / 4 / layers))
    size, random = 4 * width * width, np.random.default_rng(0)
    with (folder / "heavy.data").open("wb") as file:
        for n in range(layers):
            ((random.random(width * width, np.float32) - 0.5) * (3 / math.sqrt(width))).tofile(file)
            weights = onnx.TensorProto(name=f"w{n}", data_type=onnx.TensorProto.FLOAT, dims=[width, width])
            weights.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": "heavy.data", "offset": n * size, "length": size}.items():
                weights.external_data.add(key=key, value=str(value))
            b.constants.append(weights)
            y = b.Gemm(y, weights.name, transB=int(form != "plain"))
            if form == "normed":
                y = b.BatchNormalization(y, *(1 + b.normal(width) / 10 for _ in range(4)))
            y = b.Tanh(y)
    onnx.save(b.model(y, x=(4, width)), folder / "heavy.onnx")
    return folder / "heavy.onnx", width


def shuffles(nodes):
    """Views of views, too intricate to merge into one."""
    b = Builder()
    y = b.Neg("x")
    for _ in range(nodes // 2):
        y = b.Reshape(b.Transpose(y), [10, 21])
    return b.model(y, x=(6, 35))


def folded_scales(nodes):
    """All of them end up in one layer's weights and bias."""
    b = Builder()
    y = b.MatMul("x", b.matrix(WIDTH, WIDTH))
    for _ in range(nodes // 2):
        y = b.Add(b.Mul(y, 1 + b.normal(WIDTH) / 100), b.normal(WIDTH))
    return b.model(y, x=(8, WIDTH))
