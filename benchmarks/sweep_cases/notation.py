"""A notation for small models whose tensors can be made at any scale."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

USUAL_OPSET = 21
"""ONNX Runtime lacks several operators in the next."""
MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"


@dataclass(frozen=True)
class Free:
    """An axis that is symbolic in the symbolic model. Equal ones are one dimension."""

    size: int
    grows: bool = True

    @property
    def name(self) -> str:
        return f"{'growing' if self.grows else 'steady'}{self.size}"


def steady(size: int) -> Free:
    return Free(size, grows=False)


Axis = int | Free


def scaled(axis: Axis, scale: int) -> int:
    return axis.size * (scale if axis.grows else 1) if isinstance(axis, Free) else axis


@dataclass(frozen=True)
class Tensor:
    shape: tuple[Axis, ...]
    make: Callable[[np.random.Generator, tuple[int, ...], int], np.ndarray]
    """From a generator, the shape and the scale."""
    is_constant: bool = False

    def at(self, scale: int, random: np.random.Generator) -> np.ndarray:
        return np.asarray(self.make(random, tuple(scaled(axis, scale) for axis in self.shape), scale))

    def then(self, change: Callable[[np.ndarray], np.ndarray]) -> "Tensor":
        return replace(self, make=lambda *arguments: change(self.make(*arguments)))

    @property
    def constant(self) -> "Tensor":
        return replace(self, is_constant=True)


def uniform(*shape: Axis, low: float = 0.0, high: float = 1.0) -> Tensor:
    return Tensor(shape, lambda random, shape, _: np.float32(random.random(shape, np.float32) * (high - low) + low))


def floats(*shape: Axis) -> Tensor:
    return uniform(*shape, low=-2, high=2)


def weights(*shape: int) -> Tensor:
    return uniform(*shape, low=-0.05, high=0.05).constant


def integers(*shape: Axis, below: Axis, dtype: type = np.int64) -> Tensor:
    return Tensor(shape, lambda random, shape, scale: random.integers(0, scaled(below, scale), shape, dtype))


def octets(*shape: Axis) -> Tensor:
    return integers(*shape, below=256, dtype=np.uint8)


def byte_weights(*shape: int) -> Tensor:
    """Of 7 bits, with which ONNX Runtime's products saturate on no CPU."""
    return integers(*shape, below=127, dtype=np.int8).then(lambda x: x - 63).constant


def booleans(*shape: Axis, share: float = 0.5) -> Tensor:
    return uniform(*shape).then(lambda x: x < share)


def size_of(axis: Axis, *shape: Axis, dtype: type = np.int64) -> Tensor:
    """An input that is filled with the size of an axis."""
    return Tensor(shape, lambda _, shape, scale: np.full(shape, scaled(axis, scale), dtype))


def _as_tensor(value: object) -> Tensor:
    if isinstance(value, Tensor):
        return value
    array = np.asarray(value)
    array = array.astype(np.float32) if array.dtype == np.float64 else array
    return Tensor(array.shape, lambda *_: array, is_constant=True)


@dataclass(frozen=True)
class Case:
    name: str
    nodes: tuple[onnx.NodeProto, ...]
    tensors: dict[str, Tensor]
    outputs: tuple[str, ...]
    opset: int

    @property
    def operators(self) -> set[tuple[str, str]]:
        return {(each.domain, each.op_type) for each in _with_nested(self.nodes)}

    @property
    def is_random(self) -> bool:
        return self.name.startswith(("Random", "Bernoulli", "Multinomial"))

    def arrays(self, scale: int) -> dict[str, np.ndarray]:
        """The constants are the same at every scale."""
        tensors = enumerate(self.tensors.items())
        return {name: tensor.at(scale, np.random.default_rng(seed)) for seed, (name, tensor) in tensors}

    def feed(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {name: array for name, array in arrays.items() if not self.tensors[name].is_constant}

    def model(self, arrays: dict[str, np.ndarray], is_symbolic: bool) -> onnx.ModelProto:
        graph = helper.make_graph(self.nodes, "case", [], list(map(helper.make_empty_tensor_value_info, self.outputs)))
        for name, array in arrays.items():
            if self.tensors[name].is_constant:
                graph.initializer.append(numpy_helper.from_array(array, name))
                continue
            symbolic = [axis.name if isinstance(axis, Free) else axis for axis in self.tensors[name].shape]
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            graph.input.append(helper.make_tensor_value_info(name, kind, symbolic if is_symbolic else array.shape))
        opsets = [helper.make_opsetid(*each) for each in {"": self.opset, MICROSOFT: 1, ML: 5}.items()]
        if any(each.op_type in ("TreeEnsembleClassifier", "TreeEnsembleRegressor") for each in self.nodes):
            opsets[-1].version = 3  # The last that has them.
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def _with_nested(nodes: tuple[onnx.NodeProto, ...]) -> Iterator[onnx.NodeProto]:
    for each in nodes:
        yield each
        for attribute in each.attribute:
            yield from _with_nested(tuple(attribute.g.node))


def node(name: str, *inputs: object, outputs: int = 1, opset: int = USUAL_OPSET, **attributes: object) -> Case:
    """The name is the operator's, with its domain if it has one, and then perhaps a remark after a space.

    An input is a `Tensor`, None if it is left out, or else a constant.
    """
    domain, _, operator = name.split()[0].rpartition(".")
    tensors = {f"x{place}": _as_tensor(value) for place, value in enumerate(inputs) if value is not None}
    operands = ["" if value is None else f"x{place}" for place, value in enumerate(inputs)]
    results = tuple(f"y{place}" for place in range(outputs))
    made = helper.make_node(operator, operands, results, domain=domain, **attributes)
    return Case(name.replace(MICROSOFT, "ms").removeprefix(f"{ML}."), (made,), tensors, results, opset)


def graph(name: str, text: str, opset: int = USUAL_OPSET, **tensors: object) -> Case:
    """Nodes in ONNX's text syntax, whose result is `y`."""
    nodes = tuple(onnx.parser.parse_graph(f"case () => () {{ {text} }}").node)
    return Case(name, nodes, {key: _as_tensor(value) for key, value in tensors.items()}, ("y",), opset)


BATCH, HEIGHT, WIDTH, TOKENS = steady(1), Free(40), steady(40), Free(128)
MAP = (BATCH, 64, HEIGHT, WIDTH)
"""A convolutional network's activations."""
TEXT = (BATCH, TOKENS, 768)
"""A transformer's."""
STEP = (0.05, np.uint8(128))
"""The scale and the zero point of quantised activations."""
