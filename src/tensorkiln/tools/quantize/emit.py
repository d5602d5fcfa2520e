"""Writes steps as ONNX nodes: in float, or between QuantizeLinear and DequantizeLinear."""

import hashlib
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper

from tensorkiln.core.dtypes import Array
from tensorkiln.frontend.onnx.ordering import stored_tensors
from tensorkiln.tools.quantize.layers import Layer
from tensorkiln.tools.quantize.measure import Calibration
from tensorkiln.tools.quantize.ranges import Grid
from tensorkiln.tools.quantize.source import FloatModel, all_nodes
from tensorkiln.tools.quantize.steps import Placement, Role, Step
from tensorkiln.tools.quantize.weights import quantize_weights


def quantized_model(
    source: FloatModel, steps: Sequence[Step], placement: Placement, calibration: Calibration
) -> onnx.ModelProto:
    """The results of the steps keep their names."""
    writer = _Writer(source, calibration)
    for step in steps:
        if step in placement.integer:
            writer.add_integer(step, step.results, step in placement.rounded)
        else:
            writer.add_float(step, step.results)
    return writer.finish()


def switched_model(source: FloatModel, steps: Sequence[Step], calibration: Calibration) -> onnx.ModelProto:
    """The float model with one more input, the last: the number of the one layer whose quantised form is used."""
    writer = _Writer(source, calibration)
    switch, layers = writer.fresh("quantized_layer"), [step for step in steps if step.layer]
    for step in steps:
        if not step.layer:
            writer.add_float(step, step.results)
            continue
        chosen, integer, exact = (writer.fresh(f"{step.results[0]}_{end}") for end in ("chosen", "integer", "exact"))
        writer.add_integer(step, [integer], rounded=not step.layer.may_give_floats)
        writer.add_float(step, [exact])
        writer.add("Equal", [switch, writer.constant("layer", np.array(layers.index(step), np.int64))], chosen)
        writer.add("Where", [chosen, integer, exact], step.results[0])
    return writer.finish(helper.make_tensor_value_info(switch, onnx.TensorProto.INT64, []))


class _Writer:
    def __init__(self, source: FloatModel, calibration: Calibration) -> None:
        self._source, self._calibration = source, calibration
        self._nodes: list[onnx.NodeProto] = []
        self._constants = dict(source.constants)
        self._by_content: dict[tuple[object, ...], str] = {}
        self._in_bytes: dict[str, tuple[str, Grid]] = {}
        """For a value, the result of the DequantizeLinear that stands for it."""
        nodes = list(all_nodes(source.nodes))
        graphs = [source.frame.graph, *(attribute.g for node in nodes for attribute in node.attribute)]
        self._taken = {*source.constants, *(name for node in nodes for name in (*node.output, node.name))}
        self._taken.update(name for g in graphs for name in (*stored_tensors(g), *(value.name for value in g.input)))

    def finish(self, *inputs: onnx.ValueInfoProto) -> onnx.ModelProto:
        return self._source.with_inputs(inputs).assemble(self._nodes, self._constants, self._source.outputs)

    def fresh(self, stem: str) -> str:
        name, number = stem, 1
        while name in self._taken:
            name = f"{stem}_{(number := number + 1)}"
        self._taken.add(name)
        return name

    def constant(self, stem: str, array: Array) -> str:
        self._constants[name := self.fresh(stem)] = array
        return name

    def add(self, operator: str, inputs: Sequence[str], result: str, axis: int | None = None) -> str:
        self._nodes.append(helper.make_node(operator, inputs, [result], axis=axis))
        return result

    def add_float(self, step: Step, results: Sequence[str]) -> None:
        inputs, layer = list(step.node.input), step.layer
        if layer:
            inputs[1:] = [self._shared(inputs[1], layer.weights)]
            inputs += [] if layer.bias is None else [self.constant(f"{layer.result}_bias", layer.bias)]
        self._add_step(step, inputs, results, with_clamp=True)

    def add_integer(self, step: Step, results: Sequence[str], rounded: bool) -> None:
        operands, grids = zip(*map(self._read_in_bytes, step.operands), strict=True)
        others = step.node.input[len(operands) :]
        inputs = [
            *operands,
            *(self._weights(step.layer, grids[0], self._calibration.means[step]) if step.layer else others),
        ]
        if not rounded:
            self._add_step(step, inputs, results, with_clamp=True)
            return
        own = [grids[0] if step.role is Role.MOVES else self._calibration.grids[name] for name in step.results]
        unrounded = [self.fresh(f"{name}_unrounded") for name in results]
        absorbed = step.clamp and own[0].clamps_to(step.clamp.low, step.clamp.high)
        self._add_step(step, inputs, unrounded, with_clamp=not absorbed)
        for before, name, grid in zip(unrounded, results, own, strict=True):
            self._in_bytes[name] = self._round(before, name, name, grid), grid

    def _add_step(self, step: Step, inputs: Sequence[str], results: Sequence[str], with_clamp: bool) -> None:
        clamp = step.clamp if with_clamp else None
        own = [self.fresh(f"{results[0]}_unclamped")] if clamp else results
        if step.layer and step.node.op_type == "MatMul" and len(inputs) > 2:
            product = self.fresh(f"{results[0]}_product")
            self._copy(step.node, inputs[:2], [product])
            self.add("Add", [product, inputs[2]], own[0])
        else:
            names = iter(own)
            self._copy(step.node, inputs, [name and next(names) for name in step.node.output])
        if clamp:
            self._copy(clamp.node, [*own, *clamp.node.input[1:]], results)

    def _copy(self, node: onnx.NodeProto, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self._nodes.append(copy := onnx.NodeProto())
        copy.CopyFrom(node)
        copy.input[:], copy.output[:] = inputs, outputs

    def _read_in_bytes(self, name: str) -> tuple[str, Grid]:
        """A value that is computed in float stays so for its other readers."""
        if name not in self._in_bytes:
            grid = self._calibration.grids[name]
            self._in_bytes[name] = self._round(name, self.fresh(f"{name}_rounded"), name, grid), grid
        return self._in_bytes[name]

    def _round(self, value: str, result: str, stem: str, grid: Grid) -> str:
        scale = self.constant(f"{stem}_scale", np.array(grid.scale, np.float32))
        zero = self.constant(f"{stem}_zero_point", np.array(grid.zero, np.uint8))
        in_bytes = self.add("QuantizeLinear", [value, scale, zero], self.fresh(f"{stem}_quantized"))
        return self.add("DequantizeLinear", [in_bytes, scale, zero], result)

    def _weights(self, layer: Layer, grid: Grid, means: Array) -> list[str]:
        integers, stem = quantize_weights(layer, grid, means), layer.node.input[1]
        weights = self._shared(f"{stem}_quantized", integers.weights)
        scales = self.constant(f"{stem}_scale", integers.scales[: layer.scale_count])
        zeros = self.constant(f"{stem}_zero_point", np.zeros(layer.scale_count, np.int8))
        names = [self.add("DequantizeLinear", [weights, scales, zeros], self.fresh(f"{stem}_rounded"), layer.axis)]
        if integers.bias is not None:
            stem = f"{layer.result}_bias"
            parts = [
                self.constant(f"{stem}_quantized", integers.bias),
                self.constant(f"{stem}_scale", integers.bias_scales),
            ]
            names.append(self.add("DequantizeLinear", parts, self.fresh(stem), axis=0))
        return names

    def _shared(self, stem: str, weights: Array) -> str:
        """Weights that several layers use are stored once."""
        if self._constants.get(stem) is weights:
            return stem
        key = (weights.dtype, weights.shape, hashlib.sha256(np.ascontiguousarray(weights).data).digest())
        if key not in self._by_content:
            self._by_content[key] = self.constant(stem, weights)
        return self._by_content[key]
