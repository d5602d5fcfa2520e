"""A model as steps that could run in 8 bits, and the choice of those that do."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import onnx

from tensorkiln.core.dtypes import Array
from tensorkiln.frontend.onnx.ordering import names_read
from tensorkiln.frontend.source import import_model
from tensorkiln.graph.interpreter import interpret
from tensorkiln.tools.quantize.layers import FOLDABLE, WEIGHTED, Layer, as_layer
from tensorkiln.tools.quantize.source import FloatModel, attribute, is_constant, operator_of

_MOVING = {
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "DepthToSpace", "SpaceToDepth"),
    *("Slice", "Split", "Gather", "Expand", "Tile", "MaxPool", "GlobalMaxPool"),
}
_COMBINING = {"Add", "Concat"}
_RESCALING = {"AveragePool", "GlobalAveragePool", "ReduceMean", "Resize", "Pad", "Relu", "Clip", *_COMBINING}


class Role(Enum):
    LAYER = auto()
    MOVES = auto()
    """Its results hold elements of its operand, so they keep that one's scale."""
    RESCALES = auto()
    """It can work on 8-bit operands, and its result has a range of its own."""
    FLOAT = auto()


@dataclass(frozen=True)
class Clamp:
    """A Relu or a Clip."""

    node: onnx.NodeProto
    low: float
    high: float


@dataclass(frozen=True, eq=False)
class Step:
    node: onnx.NodeProto
    role: Role
    layer: Layer | None = None
    clamp: Clamp | None = None

    @property
    def operands(self) -> list[str]:
        """The inputs that are data, as against weights, axes and sizes."""
        return list(self.node.input if self.node.op_type in _COMBINING else self.node.input[:1])

    @property
    def results(self) -> list[str]:
        if self.clamp:
            return list(self.clamp.node.output)
        return [self.layer.result] if self.layer else [name for name in self.node.output if name]


@dataclass(frozen=True)
class Placement:
    integer: frozenset[Step]
    """These read their operands in 8 bits."""
    rounded: frozenset[Step]
    """Of those, the ones whose results exist only in 8 bits."""


def find_steps(model: FloatModel) -> list[Step]:
    """In order. A step takes in the nodes that fold into it, and a clamp that follows."""
    constants = model.constants | _computed_constants(model)
    readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
    for node in model.nodes:
        for name in names_read(node):
            readers[name].append(node)
    only_reader = {name: nodes[0] for name, nodes in readers.items() if len(nodes) == 1 and name not in model.outputs}
    steps, taken = [], set[int]()
    for node in model.nodes:
        if id(node) in taken:
            continue
        layer = as_layer(node, constants)
        while layer and (reader := only_reader.get(layer.result)) and (folded := layer.followed_by(reader, constants)):
            taken.add(id(reader))
            layer = folded
        role, clamp = Role.LAYER if layer else _role(node, constants), None
        result = layer.result if layer else node.output[0]
        if role in (Role.LAYER, Role.RESCALES) and (reader := only_reader.get(result)):
            clamp = _as_clamp(reader, constants)
        if clamp:
            taken.add(id(clamp.node))
        steps.append(Step(layer.node if layer else node, role, layer, clamp))
    return steps


def _computed_constants(model: FloatModel) -> dict[str, Array]:
    """Weights and bounds that nodes compute from constants alone: a Constant, or a stored matrix transposed."""
    fixed = set(model.constants)
    for node in model.nodes:
        if is_constant(node, fixed):
            fixed.update(node.output)
    users = [node for node in model.nodes if operator_of(node) in (*WEIGHTED, *FOLDABLE, "Clip", "Pad")]
    wanted = sorted({name for node in users for name in node.input if name and name in fixed} - model.constants.keys())
    if not wanted:
        return {}
    part = model.assemble(model.nodes, model.constants, wanted)
    part.graph.ClearField("input")
    return dict(interpret(import_model(part, outputs=wanted), {}))


def _role(node: onnx.NodeProto, constants: Mapping[str, Array]) -> Role:
    operator = operator_of(node)
    if operator == "MaxPool" and len(node.output) > 1:
        return Role.FLOAT
    if operator == "Resize" and attribute(node, "mode", b"nearest") == b"nearest":
        return Role.RESCALES if attribute(node, "extrapolation_value", 0) else Role.MOVES
    if operator == "Pad" and all(name in constants and not constants[name].any() for name in node.input[2:3] if name):
        return Role.MOVES
    return Role.MOVES if operator in _MOVING else Role.RESCALES if operator in _RESCALING else Role.FLOAT


def _as_clamp(node: onnx.NodeProto, constants: Mapping[str, Array]) -> Clamp | None:
    if operator_of(node) == "Relu":
        return Clamp(node, 0, math.inf)
    if operator_of(node) != "Clip" or not all(name in constants for name in node.input[1:] if name):
        return None
    low, high = [*node.input[1:], "", ""][:2]
    return Clamp(node, constants[low].item() if low else -math.inf, constants[high].item() if high else math.inf)


def place(steps: Sequence[Step], outputs: Collection[str], in_float: Collection[Step] = ()) -> Placement:
    """Every layer but those `in_float` is integer. So is a step that lies between layers, on 8-bit values alone."""
    layers = {step for step in steps if step.layer and step not in in_float}
    available = {name for step in layers for name in (*step.operands, *step.results)}
    able = set()
    for step in steps:
        if step.role in (Role.MOVES, Role.RESCALES) and available.issuperset(step.operands):
            able.add(step)
            available.update(step.results)

    integer, read_in_bytes, read_in_float = set(), set[str](), set(outputs)
    for step in reversed(steps):
        if step in layers or (step in able and not read_in_bytes.isdisjoint(step.results)):
            integer.add(step)
            read_in_bytes.update(step.operands)
        else:
            read_in_float.update(names_read(step.node))
    exact = {s for s in layers if s.layer and s.layer.may_give_floats and not read_in_float.isdisjoint(s.results)}
    return Placement(frozenset(integer), frozenset(integer - exact))
