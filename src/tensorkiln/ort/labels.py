"""A classifier's labels. A compiled model has no strings or maps, so it gives numbers for the session to look up."""

import onnx

from tensorkiln.core.errors import UnsupportedError
from tensorkiln.frontend.onnx.ordering import describe, names_read, needed_nodes, stored_tensors
from tensorkiln.frontend.onnx.proto import pb
from tensorkiln.ort.interface import Labels

_CLASSIFIERS = {
    "TreeEnsembleClassifier": "classlabels_int64s",
    "LinearClassifier": "classlabels_ints",
    "SVMClassifier": "classlabels_ints",
}
"""Each with its attribute for labels that are integers."""
_MOVERS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Gather", "ArrayFeatureExtractor")
"""They only pick or arrange the elements of their first input, so they do the same to strings and to positions."""


def number_the_labels(graph: pb.GraphProto) -> dict[str, Labels]:
    """Replace strings by their positions in a list. Gives that list, or the keys of its maps, by the value's name."""
    labels: dict[str, Labels] = {}
    for tensor in graph.initializer:
        if tensor.data_type == pb.TensorProto.STRING:
            labels[tensor.name] = [*map(as_text, tensor.string_data)]
            tensor.data_type = pb.TensorProto.INT64
            tensor.int64_data[:] = range(len(tensor.string_data))
    given = {*stored_tensors(graph), *(value.name for value in graph.input)}
    for node in needed_nodes(graph.node, [value.name for value in graph.output], given):
        read = names_read(node)
        if not labels.keys().isdisjoint(read[1:] if node.op_type in _MOVERS else read):
            raise UnsupportedError(f"{describe(node)}: strings and maps can be outputs, but cannot be computed with")
        if found := (labels.get(read[0]) if read else None) or _own_labels(node):
            labels[node.output[0]] = found
    return labels


def _own_labels(node: pb.NodeProto) -> Labels:
    for attribute in node.attribute if node.op_type in (*_CLASSIFIERS, "ZipMap") else ():
        if attribute.name == "classlabels_strings" and (strings := [*map(as_text, attribute.strings)]):
            if node.op_type in _CLASSIFIERS:
                attribute.CopyFrom(onnx.helper.make_attribute(_CLASSIFIERS[node.op_type], range(len(strings))))
            return strings
        if node.op_type == "ZipMap" and attribute.name == "classlabels_int64s" and attribute.ints:
            return list(attribute.ints)
    return []


def as_text(text: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return text.decode(errors="replace") if isinstance(text, bytes) else text
