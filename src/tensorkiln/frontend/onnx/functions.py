"""The function bodies by which the ONNX standard defines some operators in terms of others."""

from collections.abc import Mapping, Sequence
from typing import Any

from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.frontend.onnx.proto import pb
from tensorkiln.frontend.onnx.tensors import TYPE_CODES
from tensorkiln.graph.graph import Value


def standard_body(
    node: pb.NodeProto, opset: int, attributes: Mapping[str, pb.AttributeProto], inputs: Sequence[Value | None]
) -> pb.FunctionProto:
    """The body for this node, with the operator's defaults as its own."""
    # The whole package is slow to load, so only the models that get here pay for it.
    from onnx import defs

    try:
        # Its type stubs leave out the function bodies.
        schema: Any = defs.get_schema(node.op_type, opset)
    except defs.SchemaError:
        raise UnsupportedError("the installed onnx package is too old to define it; upgrade onnx") from None
    if schema.has_context_dependent_function:
        resolved = pb.NodeProto(op_type=node.op_type, output=node.output)
        resolved.input.extend(name if value else "" for name, value in zip(node.input, inputs, strict=True))
        for name, attribute in attributes.items():
            resolved.attribute.append(attribute)
            resolved.attribute[-1].name = name
        version = _closest(schema.context_dependent_function_opset_versions, opset)
        types = [_type_of(value).SerializeToString() for value in inputs]
        text = schema.get_context_dependent_function_with_opset_version(version, resolved.SerializeToString(), types)
    else:
        text = schema.get_function_with_opset_version(_closest(schema.function_opset_versions, opset))
    if not text:
        raise ModelError("the standard gives it no meaning with these inputs and attributes")
    body = pb.FunctionProto.FromString(text)
    body.attribute.extend(schema.attributes)
    body.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.name)
    return body


def _closest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _type_of(value: Value | None) -> pb.TypeProto:
    described = pb.TypeProto()
    if value is not None:
        described.tensor_type.elem_type = TYPE_CODES[value.dtype]
        described.tensor_type.shape.SetInParent()
        for size in value.shape:
            described.tensor_type.shape.dim.add(dim_value=size if isinstance(size, int) else None)
    return described
