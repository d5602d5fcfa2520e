"""An ONNX model in the making, which knows every value's shape at a few settings of its symbolic dimensions."""

from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper

from models import with_graph

OPSET = 20
_MOST_ELEMENTS = 60_000


class NotApplicable(Exception):
    """The operator does not apply to its operands at every setting."""


@dataclass(frozen=True)
class Tensor:
    name: str
    element_type: int
    shapes: tuple[tuple[int, ...], ...]
    """One for each setting."""
    values: tuple[np.ndarray, ...] | None = field(default=None, compare=False)
    """Likewise, for a constant or for arithmetic on sizes."""

    @property
    def rank(self):
        return len(self.shapes[0])

    def fixed(self, axis):
        """The size of an axis, which must be the same at every setting."""
        if not -self.rank <= axis < self.rank or not self.is_fixed(axis):
            raise NotApplicable
        return self.shapes[0][axis]

    def is_fixed(self, axis):
        return len({shape[axis] for shape in self.shapes}) == 1


class OnnxBuilder:
    settings = 3

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.dimensions, self.inputs, self.constants, self.nodes = {}, {}, {}, []

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def chance(self, probability):
        return self.random.random() < probability

    def dimension(self, name, sizes):
        self.dimensions.setdefault(name, sizes)
        return name

    def input(self, *shape, dtype=np.float32):
        name = f"x{len(self.inputs)}"
        self.inputs[name] = (np.dtype(dtype), shape)
        shapes = tuple(self._shape_at(shape, self.setting(number)) for number in range(self.settings))
        return Tensor(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shapes)

    def constant(self, data):
        array = np.asarray(data)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        name = f"c{len(self.constants)}"
        self.constants[name] = array
        element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        return Tensor(name, element_type, (array.shape,) * self.settings, (array,) * self.settings)

    def weights(self, *shape, terms=1):
        """Scaled so that a sum of `terms` products keeps the magnitude of its inputs."""
        return self.constant(self.random.standard_normal(shape) / terms**0.5)

    def __call__(self, op_type, *operands, shapes=None, **attributes):
        """Adds a node. Numbers and lists become constants. `shapes` is for where ONNX cannot infer them."""
        tensors = [x if x is None or isinstance(x, Tensor) else self.constant(x) for x in operands]
        name = f"v{len(self.nodes)}"
        node = helper.make_node(op_type, [x.name if x else "" for x in tensors], [name], name, **attributes)
        types = [self._infer(node, [x for x in tensors if x], number) for number in range(self.settings)]
        shapes = shapes or tuple(tuple(size.dim_value for size in type.shape.dim) for type in types)
        if any(min(shape, default=1) < 1 or np.prod(shape) > _MOST_ELEMENTS for shape in shapes):
            raise NotApplicable
        self.nodes.append(node)
        return Tensor(name, types[0].elem_type, shapes)

    def _infer(self, node, operands, setting):
        types = {x.name: helper.make_tensor_type_proto(x.element_type, x.shapes[setting]) for x in operands}
        data = {x.name: numpy_helper.from_array(x.values[setting]) for x in operands if x.values}
        try:
            schema = onnx.defs.get_schema(node.op_type, OPSET)
            return onnx.shape_inference.infer_node_outputs(schema, node, types, data)[node.name].tensor_type
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise NotApplicable from error

    def model(self, outputs):
        """Without the nodes and constants that the outputs do not need."""
        needed, nodes = {x.name for x in outputs}, []
        for node in reversed(self.nodes):
            if node.name in needed:
                needed.update(node.input)
                nodes.insert(0, node)
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
            for name, (dtype, shape) in self.inputs.items()
        ]
        results = [helper.make_tensor_value_info(x.name, x.element_type, None) for x in outputs]
        constants = {name: data for name, data in self.constants.items() if name in needed}
        return with_graph(helper.make_graph(nodes, "random", inputs, results), OPSET, constants)

    def setting(self, number):
        return {name: sizes[number] for name, sizes in self.dimensions.items()}

    def feed(self, setting):
        """Integers are small enough to be indices on any axis."""

        def draw(dtype, shape):
            data = self.random.standard_normal(shape) if dtype.kind == "f" else self.random.integers(-1, 1, shape)
            return np.asarray(data).astype(dtype)

        return {name: draw(dtype, self._shape_at(shape, setting)) for name, (dtype, shape) in self.inputs.items()}

    @staticmethod
    def _shape_at(shape, setting):
        return tuple(setting.get(size, size) for size in shape)
