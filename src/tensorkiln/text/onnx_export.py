"""A decoder that optimum or onnxruntime-genai exported, edited to keep the convention of `decoder.py`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from tensorkiln.core.dim import Dim
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.frontend.source import ModelPass
from tensorkiln.text.settings import Settings
from tensorkiln.text.sources import GENAI_CONFIG, Imported, Network, chosen_context, decoder_dimensions, read_json

_IDS, _MASK, _POSITIONS, _BRANCH, _LOGITS = "input_ids", "attention_mask", "position_ids", "use_cache_branch", "logits"
_PAST, _PRESENT = "past_key_values.", "present."
_LAST_LOGITS = "last_logits"
_BY_POSITION = ("Add", "Cast", "Div", "Identity", "MatMul", "MatMulNBits", "Mul", "Tanh")
"""If their other operands are weights, these treat each position of their first on its own."""


def import_export(file: Path, folder: Path, context: int | None, passes: Sequence[ModelPass]) -> Imported:
    config, genai = read_json(folder / "config.json"), read_json(folder / GENAI_CONFIG)
    described = genai.get("model", {})
    limit = described.get("context_length") or config.get("max_position_embeddings") or config.get("n_positions")
    rotary = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if rotary.get("rope_type", rotary.get("type")) == "longrope":  # Its frequencies change past this length.
        limit = (config | rotary).get("original_max_position_embeddings", limit)
    context = chosen_context(context, limit)
    generation = config | read_json(folder / "generation_config.json") | described | genai.get("search", {})

    inputs, outputs = _interface(file)
    state = {name: name.replace(_PAST, _PRESENT) for name in inputs if name.startswith(_PAST)}
    if not state or _IDS not in inputs or not {_LOGITS, *state.values()} <= outputs:
        raise ModelError(f"{file} is not a decoder with a cache: it needs {_IDS}, {_PAST}*, {_LOGITS} and {_PRESENT}*")
    if others := inputs.keys() - {_IDS, _MASK, _POSITIONS, _BRANCH, *state}:
        raise UnsupportedError(f"{file} takes {min(others)}, which generating cannot supply; compile its checkpoint")
    if [axis.dim_value for axis in inputs[_IDS].type.tensor_type.shape.dim][1:] == [1]:
        raise UnsupportedError(f"{file} takes one token at a time, so it cannot read a prompt; compile its checkpoint")
    tokens, past = decoder_dimensions(context)
    head_size = described.get("decoder", {}).get("head_size")
    options = {
        "shapes": {_IDS: (1, tokens), **{name: _cache_shape(inputs[name], past, head_size) for name in state}},
        "constants": {_BRANCH: [True]} if _BRANCH in inputs else None,
        "outputs": [_LAST_LOGITS, *state.values()],
        "state": state,
        "passes": (*passes, _count_positions, _keep_last_logits),
    }
    return Imported(Settings.from_generation_config(context, generation), Network(file, options))


def _interface(file: Path) -> tuple[dict[str, onnx.ValueInfoProto], set[str]]:
    try:
        graph = onnx.load(file, load_external_data=False).graph
    except (OSError, DecodeError) as error:
        raise ModelError(f"cannot read {file}: {error}") from error
    weights = {tensor.name for tensor in graph.initializer}
    return {x.name: x for x in graph.input if x.name not in weights}, {x.name for x in graph.output}


def _cache_shape(cache: onnx.ValueInfoProto, past: Dim, head_size: int | None) -> tuple[int | Dim, ...]:
    match [axis.dim_value for axis in cache.type.tensor_type.shape.dim]:
        case [_, heads, 0, declared] if heads and (size := declared or head_size):
            return 1, heads, past, size
    raise UnsupportedError(f"{cache.name} must be [batch, heads, any length, head size], with the last known")


class _Nodes:
    """New nodes, whose results are named after `prefix`."""

    def __init__(self, prefix: str) -> None:
        self._prefix = f"tensorkiln/{prefix}/"
        self.made: list[onnx.NodeProto] = []

    def add(self, operator: str, *operands: str, name: str = "", **attributes: Any) -> str:
        name = name or f"{self._prefix}{len(self.made)}"
        self.made.append(helper.make_node(operator, operands, [name], **attributes))
        return name

    def integers(self, values: int | list[int]) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(values, np.int64)))

    def size(self, tensor: str, axis: int) -> str:
        return self.add("Gather", self.add("Shape", tensor), self.integers(axis))

    def row(self, start: str, stop: str) -> str:
        return self.add("Reshape", self.add("Range", start, stop, self.integers(1)), self.integers([1, -1]))

    def insert(self, graph: onnx.GraphProto, place: int) -> None:
        for node in reversed(self.made):
            graph.node.insert(place, node)


def _count_positions(model: onnx.ModelProto) -> onnx.ModelProto:
    """One sequence has no padding, so its mask and its positions follow from the lengths."""
    graph, nodes = model.graph, _Nodes("positions")
    inputs = {x.name: x for x in graph.input}
    past = nodes.size(next(name for name in inputs if name.startswith(_PAST)), 2)
    total = nodes.add("Add", past, nodes.size(_IDS, 1))
    ones = nodes.add("Expand", nodes.integers([1]), nodes.add("Shape", nodes.row(nodes.integers(0), total)))
    for name, value in ((_MASK, ones), (_POSITIONS, nodes.row(past, total))):
        if name in inputs:
            nodes.add("Cast", value, name=name, to=inputs[name].type.tensor_type.elem_type)
            graph.input.remove(inputs[name])
    nodes.insert(graph, 0)
    graph.input.sort(key=lambda x: x.name != _IDS)
    graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    return model


def _keep_last_logits(model: onnx.ModelProto) -> onnx.ModelProto:
    graph, nodes = model.graph, _Nodes("logits")
    _cut_before_head(graph, _LOGITS, frozenset())
    last = nodes.add("Reshape", _LOGITS, nodes.integers([-1]))
    nodes.add("Cast", last, name=_LAST_LOGITS, to=onnx.TensorProto.FLOAT)
    nodes.insert(graph, len(graph.node))
    graph.output.append(helper.make_tensor_value_info(_LAST_LOGITS, onnx.TensorProto.FLOAT, [None]))
    return model


def _cut_before_head(graph: onnx.GraphProto, logits: str, outer_weights: frozenset[str]) -> None:
    """Takes the last position before the product that gives the logits, or else as near to that as is safe."""
    weights = outer_weights | {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        if not any(each.HasField("g") for each in node.attribute) and weights >= {*filter(None, node.input)}:
            weights |= {*node.output}
    places = {name: place for place, node in enumerate(graph.node) for name in node.output}
    if (node := graph.node[places[logits]]).op_type == "If":
        for branch in node.attribute:
            _cut_before_head(branch.g, branch.g.output[[*node.output].index(logits)].name, weights)
        return
    # An Identity gives the walk a node to start from.
    whole = node.output[[*node.output].index(logits)] = f"tensorkiln/{graph.name}/all logits"
    places[whole] = places[logits]
    graph.node.insert(place := places[logits] + 1, helper.make_node("Identity", [whole], [logits]))
    while not (reader := graph.node[place]).op_type.startswith("MatMul") and reader.input[0] in places:
        earlier = graph.node[places[reader.input[0]]]
        if earlier.op_type not in _BY_POSITION or not weights >= {*filter(None, earlier.input[1:])}:
            break
        place = places[reader.input[0]]
    nodes, hidden = _Nodes(f"{graph.name}/last"), reader.input[0]
    end = nodes.add("Reshape", nodes.size(hidden, 1), nodes.integers([1]))
    reader.input[0] = nodes.add("Slice", hidden, nodes.add("Sub", end, nodes.integers([1])), end, nodes.integers([1]))
    nodes.insert(graph, place)
