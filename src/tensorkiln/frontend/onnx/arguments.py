"""A node's inputs and attributes as the arguments that its translation asks for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from inspect import Parameter
from typing import Any, Literal, get_args, get_origin

import numpy as np

from tensorkiln.core.dtypes import Array, DType
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.symbolic import Shape, Size
from tensorkiln.frontend.inputs import not_known, quoted
from tensorkiln.frontend.onnx.proto import pb
from tensorkiln.frontend.onnx.registry import (
    FloatArray,
    Floats,
    IntArray,
    Ints,
    Node,
    Operator,
    Strings,
    Subgraph,
    Withheld,
)
from tensorkiln.frontend.onnx.tensors import TensorReader, read_dtype
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.ops.analysis.measured import measured_sizes
from tensorkiln.ops.composites.optionals import unwrapped
from tensorkiln.ops.composites.sequence_flow import Carried
from tensorkiln.ops.composites.sequences import TensorSequence

_Attribute = pb.AttributeProto


def _also_optional(table: Mapping[Any, Any]) -> dict[object, Any]:
    return {hint: entry for kind, entry in table.items() for hint in (kind, kind | None)}


_ATTRIBUTE_TYPES = _also_optional(
    {
        bool: [_Attribute.INT],
        int: [_Attribute.INT],
        DType: [_Attribute.INT],
        float: [_Attribute.FLOAT],
        str: [_Attribute.STRING],
        Ints: [_Attribute.INTS],
        Shape: [_Attribute.INTS],
        Floats: [_Attribute.FLOATS],
        IntArray: [_Attribute.INTS],
        FloatArray: [_Attribute.FLOATS],
        Array: [_Attribute.TENSOR, _Attribute.SPARSE_TENSOR],
        Strings: [_Attribute.STRINGS],
        Subgraph: [_Attribute.GRAPH],
        pb.TypeProto: [_Attribute.TYPE_PROTO],
    }
)


def read_attribute(
    operator: Operator,
    name: str,
    attribute: pb.AttributeProto,
    tensors: TensorReader,
    import_subgraph: Callable[[pb.GraphProto, Graph, Sequence[Carried]], Sequence[Carried]],
) -> object:
    hint = operator.parameters[name].annotation if name in operator.parameters else None
    choices = get_args(hint) if get_origin(hint) is Literal else ()
    expected = _ATTRIBUTE_TYPES.get(type(choices[0]) if choices else hint)
    if expected is None:
        raise UnsupportedError(f"the attribute {name!r} is not implemented")
    if attribute.type not in expected:
        wanted, found = (_Attribute.AttributeType.Name(kind).lower() for kind in (expected[0], attribute.type))
        raise ModelError(f"the attribute {name!r} must be of type {wanted}, not {found}")
    match attribute.type:
        case _Attribute.GRAPH:
            return partial(import_subgraph, attribute.g)
        case _Attribute.TYPE_PROTO:
            return attribute.tp
        case _Attribute.STRINGS:
            # A forest repeats a few words millions of times.
            return tuple(map(cache(partial(bytes.decode, errors="replace")), attribute.strings))
        case _Attribute.TENSOR:
            return tensors.read(attribute.t)
        case _Attribute.SPARSE_TENSOR:
            return tensors.read(attribute.sparse_tensor)
        case _Attribute.INTS if hint in (IntArray, IntArray | None):
            return np.array(attribute.ints, np.int64)
        case _Attribute.FLOATS if hint in (FloatArray, FloatArray | None):
            return np.array(attribute.floats, np.float32)
        case _Attribute.INTS | _Attribute.FLOATS:
            return tuple(attribute.ints or attribute.floats)
        case _Attribute.FLOAT:
            return attribute.f
    if hint in (DType, DType | None):
        return read_dtype(attribute.i) if attribute.i or hint is DType else None
    setting = attribute.i if attribute.type == _Attribute.INT else attribute.s.decode(errors="replace")
    if choices and setting not in choices:
        raise UnsupportedError(f"{name}={setting!r} is not implemented, only {quoted(choices)}")
    return bool(setting) if hint is bool else setting


def call(
    operator: Operator, node: Node, inputs: Sequence[Carried | None], settings: dict[str, object]
) -> list[Carried | Withheld]:
    """Run a translation. An omitted input is None."""
    assert operator.translate is not None
    remaining, named = list(inputs), settings | {"node": node}
    positional: list[object] = []
    keywords: dict[str, object] = {}
    for name, parameter in operator.parameters.items():
        if parameter.kind is Parameter.VAR_POSITIONAL:
            if not inputs or None in remaining:
                raise ModelError("an input is missing")
            positional, remaining = [*positional, *(_read_operand(parameter, x) for x in remaining if x)], []
            continue
        given = remaining.pop(0) if remaining and parameter.kind is not Parameter.KEYWORD_ONLY else None
        argument = named.get(name, parameter.default) if given is None else _read_operand(parameter, given)
        if argument is Parameter.empty and parameter.annotation == Value | None:
            argument = None  # An optional input that comes before a required one cannot have a default.
        if argument is Parameter.empty:
            raise ModelError(f"{name!r} is missing")
        if parameter.kind is Parameter.KEYWORD_ONLY:
            keywords[name] = argument
        else:
            positional.append(argument)
    if any(remaining):
        raise ModelError(f"it cannot take {len(inputs)} inputs")
    results = operator.translate(*positional, **keywords)
    return [results] if isinstance(results, Carried) else list(results)


def _read_operand(parameter: Parameter, given: Carried) -> object:
    if parameter.annotation in (Carried, Carried | None):
        return given
    # A value that is optional on one path through a loop is so after it, although the model may take it for a tensor.
    value = unwrapped(given)
    if isinstance(value, TensorSequence):
        if TensorSequence not in (parameter.annotation, *get_args(parameter.annotation)):
            raise ModelError(f"{parameter.name!r} must be a tensor, not a sequence")
        return value
    if parameter.annotation is TensorSequence:
        raise ModelError(f"{parameter.name!r} must be a sequence, not {value.type}")
    if parameter.annotation in (Value, Value | None, Value | TensorSequence):
        return value
    kind = _OPERAND_KINDS[parameter.annotation]
    known = value.known_sizes if value.data is None and kind in (Shape, Size) else value.data
    if known is None and kind in (Shape, Size) and value.dtype.is_integer:
        known = np.array(measured_sizes(value, "size"), object)
    if known is None:
        raise not_known(parameter.name, value)
    if value.dtype.is_float and kind not in (float, Floats):
        raise ModelError(f"{parameter.name!r} must hold integers, not {value.type}")
    elements = tuple(known.ravel().tolist())
    if kind in (Shape, Ints, Floats):
        return elements
    if len(elements) != 1:
        raise ModelError(f"{parameter.name!r} must be a single number, not {value.type}")
    return elements[0]


_OPERAND_KINDS = _also_optional({kind: kind for kind in (bool, int, float, Size, Ints, Floats, Shape)})
