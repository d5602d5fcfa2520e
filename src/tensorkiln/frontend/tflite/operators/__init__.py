"""The translations of TFLite's operators. Importing this fills the registry."""

from collections.abc import Sequence

from tensorkiln.core.errors import UnsupportedError
from tensorkiln.frontend.tflite.model import COMPLEX, Operator
from tensorkiln.frontend.tflite.operators import (  # noqa: F401
    activations,
    arithmetic,
    conversions,
    custom,
    detection,
    indexing,
    layers,
    movement,
    random,
    recurrent,
    reductions,
    resampling,
    signals,
)
from tensorkiln.frontend.tflite.registry import BUILTIN, CUSTOM, Meaning, Node, Operand, call, real
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites.quantized.tensors import Quantized
from tensorkiln.ops.primitives.conversions import convert, widened


def meaning_of(operator: Operator) -> Meaning:
    meaning = (CUSTOM if operator.is_custom else BUILTIN).get(operator.kind)
    if meaning is None and operator.is_custom and operator.kind.startswith("Flex"):
        raise UnsupportedError(
            "this operator runs in TensorFlow itself; convert the model with built-in operators only"
        )
    if meaning is None:
        raise UnsupportedError(f"this {'custom ' * operator.is_custom}operator is not implemented; see operators=")
    has_complex = any(tensor.type_name == COMPLEX for tensor in (*operator.reads, *operator.outputs))
    if has_complex and not (meaning.moves or meaning.takes_complex):
        raise UnsupportedError("it is not implemented for complex numbers")
    return meaning


def translate(meaning: Meaning, node: Node, inputs: Sequence[Operand | None]) -> list[Value]:
    outputs = node.operator.outputs
    is_quantized = any(isinstance(x, Quantized) for x in inputs) or any(tensor.read_encoding for tensor in outputs)
    if is_quantized and meaning.on_levels:
        return call(meaning.on_levels, node, inputs)
    if meaning.moves:
        return call(meaning.translate, node, inputs)
    results = call(meaning.translate, node, [x and widened(real(x)) for x in inputs])
    for number, (tensor, result) in enumerate(zip(outputs, results, strict=False)):
        if tensor.read_encoding and result.dtype.is_float:
            results[number] = tensor.read_encoding().quantized(result)
        elif tensor.dtype.is_narrow:
            results[number] = convert(result, tensor.dtype)
    return results
