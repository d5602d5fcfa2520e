"""Parses a TFLite file with LiteRT's schema, and checks what a flat buffer does not: that its indices are in range."""

from __future__ import annotations

import importlib
import re
import struct
from collections.abc import Sequence
from functools import cache, partial
from graphlib import CycleError, TopologicalSorter
from typing import Any, TypeVar

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import DamagedModelError, UnsupportedError
from tensorkiln.frontend.tflite import constants
from tensorkiln.frontend.tflite.model import Entry, Model, Operator, Subgraph, Tensor, distinct_names

_T = TypeVar("_T")

_SCHEMA_VERSION = 3
_DEEPEST_CALLS = 32
PARSING_ERRORS = (struct.error, ArithmeticError, AssertionError, LookupError, TypeError, ValueError, RecursionError)
"""What the flatbuffers package raises where an offset or a length leads astray."""
_ENUMERATIONS = {
    "fused_activation_function": "ActivationFunctionType",
    "kernel_type": "LSTMKernelType",
    "mode": "MirrorPadMode",
    "padding": "Padding",
    "weights_format": "FullyConnectedOptionsWeightsFormat",
}


def litert_schema() -> Any:
    try:
        return importlib.import_module("ai_edge_litert.schema_py_generated")
    except ImportError:
        raise UnsupportedError("a TFLite model needs LiteRT's schema: pip install 'tensorkiln[tflite]'") from None


@cache
def names_in(enumeration: str) -> dict[int, str]:
    return {number: name for name, number in vars(getattr(litert_schema(), enumeration)).items() if name[0] != "_"}


def read_model(content: Array, label: str) -> Model:
    schema = litert_schema()
    try:
        # The schema's parser checks no bounds, but Python does.
        parsed = schema.ModelT.InitFromPackedBuf(content.data)
    except PARSING_ERRORS:
        raise DamagedModelError(f"{label} is a TFLite model that is truncated or damaged") from None
    if parsed.version != _SCHEMA_VERSION:
        raise DamagedModelError(f"{label} has version {parsed.version} of the TFLite schema, and only 3 exists")
    try:
        return _Reader(parsed, content).model()
    except DamagedModelError as error:
        raise DamagedModelError(f"{label} is a TFLite model that is truncated or damaged: {error}") from None


def _listed(vector: Any) -> list[Any]:
    return [] if vector is None else vector.tolist() if isinstance(vector, np.ndarray) else list(vector)


def _text(string: bytes | None) -> str:
    return (string or b"").decode(errors="replace")


def _item(items: Sequence[_T], number: int, kind: str) -> _T:
    if not 0 <= number < len(items):
        raise DamagedModelError(f"it refers to {kind} {number}, of {len(items)}")
    return items[number]


class _Reader:
    def __init__(self, parsed: Any, content: Array) -> None:
        self._parsed, self._content = parsed, content
        self._buffers, self._codes = _listed(parsed.buffers), _listed(parsed.operatorCodes)

    def model(self) -> Model:
        subgraphs = tuple(map(self._subgraph, _listed(self._parsed.subgraphs)))
        main = _item(subgraphs, 0, "subgraph")
        _check_calls(subgraphs)
        entries = [
            _entry(_item(subgraphs, x.subgraphIndex, "subgraph"), x) for x in _listed(self._parsed.signatureDefs)
        ]
        first = next((entry for entry in entries if entry.subgraph is main), None)
        return Model(subgraphs, first or _entry(main, None), {entry.signature or "": entry for entry in entries})

    def _subgraph(self, subgraph: Any) -> Subgraph:
        stored = _listed(subgraph.tensors)
        names = distinct_names(_text(each.name) for each in stored)
        tensors = tuple(self._tensor(each, name, stored) for each, name in zip(stored, names, strict=True))
        operators = tuple(self._operator(each, tensors) for each in _listed(subgraph.operators))
        return Subgraph(tensors, _chosen(tensors, subgraph.inputs), _chosen(tensors, subgraph.outputs), operators)

    def _tensor(self, tensor: Any, name: str, neighbours: Sequence[Any]) -> Tensor:
        type_name = names_in("TensorType").get(tensor.type, f"number {tensor.type}").lower()
        shape, signature = tuple(_listed(tensor.shape)), _listed(tensor.shapeSignature)
        if min(shape, default=0) < -1:
            raise DamagedModelError(f"the tensor {name!r} has the shape {list(shape)}")
        axes = tuple(None if size < 0 else size for size in (signature if len(signature) == len(shape) else shape))
        read, read_encoding, quantization = self._elements(tensor, type_name), None, tensor.quantization
        if quantization and quantization.details is not None:

            def sibling(number: int) -> Array:
                other = _item(neighbours, number, "tensor")
                if not (read := self._elements(other, names_in("TensorType").get(other.type, "").lower())):
                    raise DamagedModelError("the scales of its blocks are not constant")
                return read()

            read_encoding = cache(partial(constants.block_encoding, quantization.details, type_name, shape, sibling))
        elif quantization and "int" in type_name and np.any(_listed(quantization.scale)):
            read_encoding = cache(partial(constants.encoding, quantization, type_name, shape))
        return Tensor(name, type_name, shape, axes, bool(tensor.isVariable), read, read_encoding)

    def _elements(self, tensor: Any, type_name: str) -> partial[Array] | None:
        if tensor.externalBuffer:
            return partial(constants.refuse_external)
        if not tensor.buffer:
            return None
        buffer = _item(self._buffers, tensor.buffer, "buffer")
        data = self._bytes(buffer.data, buffer.offset, buffer.size)
        return (
            partial(constants.elements, data, type_name, _listed(tensor.shape), tensor.sparsity) if data.size else None
        )

    def _bytes(self, inline: Array | None, offset: int, size: int) -> Array:
        """A file of over 2 GB keeps its data after the flat buffer."""
        if offset <= 1:
            return np.empty(0, np.uint8) if inline is None else inline
        if offset + size > self._content.size:
            raise DamagedModelError(f"it has data up to byte {offset + size}, of {self._content.size}")
        return self._content[offset : offset + size]

    def _operator(self, operator: Any, tensors: Sequence[Tensor]) -> Operator:
        code = _item(self._codes, operator.opcodeIndex, "operator code")
        number = max(code.builtinCode, code.deprecatedBuiltinCode)
        kind = names_in("BuiltinOperator").get(number, f"operator {number}")
        if is_custom := kind == "CUSTOM":
            data = self._bytes(
                operator.customOptions, operator.largeCustomOptionsOffset, operator.largeCustomOptionsSize
            )
            name = _text(code.customCode)
            kind, options = name if name.isprintable() and name else repr(name), {"custom_options": data.tobytes()}
        else:
            options = _options(operator.builtinOptions) | _options(operator.builtinOptions2)
        inputs = tuple(None if each == -1 else _item(tensors, each, "tensor") for each in _listed(operator.inputs))
        outputs, intermediates = _chosen(tensors, operator.outputs), _chosen(tensors, operator.intermediates)
        name = next((tensor.name for tensor in (*outputs, *inputs) if tensor), "")
        return Operator(kind, name, inputs, outputs, intermediates, options, is_custom)


def _chosen(tensors: Sequence[Tensor], numbers: Any) -> tuple[Tensor, ...]:
    return tuple(_item(tensors, number, "tensor") for number in _listed(numbers))


def _options(table: Any) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for field, setting in (vars(table) if table else {}).items():
        name = re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), field)
        if name in _ENUMERATIONS:
            options[name] = names_in(_ENUMERATIONS[name]).get(setting, f"number {setting}")
        elif isinstance(setting, np.ndarray):
            options[name] = tuple(setting.tolist())
        elif setting is not None:
            options[name] = _text(setting) if isinstance(setting, bytes) else setting
    return options


def flexible_options(data: bytes) -> dict[str, Any]:
    """Those of a custom operator, which are by convention a FlexBuffer's map."""
    flexbuffers = importlib.import_module("flatbuffers.flexbuffers")
    try:
        options = flexbuffers.Loads(data) if data else {}
    except PARSING_ERRORS:
        options = None
    if not isinstance(options, dict):
        raise DamagedModelError("its options are not a FlexBuffer's map")
    return options


def _check_calls(subgraphs: Sequence[Subgraph]) -> None:
    callees = {
        caller: {_item(subgraphs, number, "subgraph") for each in caller.operators for number in each.callees.values()}
        for caller in subgraphs
    }
    depths: dict[Subgraph, int] = {}
    try:
        for subgraph in TopologicalSorter(callees).static_order():
            depths[subgraph] = 1 + max((depths[callee] for callee in callees[subgraph]), default=0)
    except CycleError:
        raise DamagedModelError("a subgraph calls itself") from None
    if max(depths.values()) > _DEEPEST_CALLS:
        raise UnsupportedError(f"subgraphs may be nested at most {_DEEPEST_CALLS} deep")


def _entry(subgraph: Subgraph, signature: Any) -> Entry:
    def ports(tensors: Sequence[Tensor], aliases: Any) -> dict[str, Tensor]:
        pairs = [(_text(each.name), _item(subgraph.tensors, each.tensorIndex, "tensor")) for each in _listed(aliases)]
        unused = {tensor: iter([alias for alias, other in pairs if other is tensor]) for tensor in tensors}
        return dict(zip(distinct_names(next(unused[tensor], tensor.name) for tensor in tensors), tensors, strict=True))

    if len(set(subgraph.inputs)) < len(subgraph.inputs):
        raise DamagedModelError("it lists an input twice")
    inputs, outputs = (signature.inputs, signature.outputs) if signature else (None, None)
    key = _text(signature.signatureKey) if signature else None
    return Entry(key, subgraph, ports(subgraph.inputs, inputs), ports(subgraph.outputs, outputs))
