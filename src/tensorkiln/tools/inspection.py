"""What a model holds and what the compiler makes of it, found without generating any code."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from tensorkiln.compiler.pipeline import Options, optimize
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.progress import Progress
from tensorkiln.frontend.onnx.ordering import stored_tensors
from tensorkiln.frontend.onnx.proto import pb
from tensorkiln.frontend.onnx.reader import read_model
from tensorkiln.frontend.source import Source
from tensorkiln.frontend.torch import is_torch_source, torch_operators
from tensorkiln.graph.graph import Value
from tensorkiln.graph.rewrite import NearMiss
from tensorkiln.tools.kernels import kernel_names

_NUMPY_NAMES = {"float": "float32", "double": "float64"}


@dataclass(frozen=True)
class Port:
    name: str
    dtype: str
    shape: tuple[int | str, ...] | None
    """None where the model does not say."""


@dataclass(frozen=True)
class FusedGroup:
    name: str
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class Inspection:
    inputs: list[Port]
    outputs: list[Port]
    operators: dict[str, int]
    """How many nodes of each type the source has, the commonest first."""
    unsupported: list[str] = field(default_factory=list)
    error: str | None = None
    """A fault in the model or the options that stopped the import."""
    kernels: list[FusedGroup] = field(default_factory=list)
    near_misses: list[NearMiss] = field(default_factory=list)


def inspect_model(source: Source, options: Options, progress: Progress) -> Inspection:
    """Raises only if the source cannot be read. If it cannot be compiled, the ports are those that ONNX declares."""
    is_torch = is_torch_source(source)
    declared = pb.GraphProto() if is_torch else read_model(source)[0].graph
    operators = dict(Counter(torch_operators(source) if is_torch else _operator_names(declared)).most_common())
    try:
        optimized = optimize(source, options, progress)
    except UnsupportedError as error:
        # Several refusals come as indented lines under a heading.
        heading, *refusals = str(error).split("\n  ")
        return Inspection(*_declared_ports(declared), operators, unsupported=refusals or [heading])
    except ModelError as error:
        return Inspection(*_declared_ports(declared), operators, error=str(error))
    return Inspection(
        [_inferred(name, value) for name, value in optimized.graph.inputs.items()],
        [_inferred(name, value) for name, value in optimized.graph.outputs.items()],
        operators,
        kernels=[FusedGroup(name, group.origins) for group, name in kernel_names(optimized.groups).items()],
        near_misses=list(dict.fromkeys(optimized.near_misses)),
    )


def _operator_names(graph: pb.GraphProto) -> Iterator[str]:
    for node in graph.node:
        yield str(node.op_type) if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        for attribute in node.attribute:
            yield from _operator_names(attribute.g)


def _inferred(name: str, value: Value) -> Port:
    shape = tuple(size if isinstance(size, int) else str(size) for size in value.shape)
    return Port(name, value.dtype.numpy.name, shape)


def _declared_ports(graph: pb.GraphProto) -> tuple[list[Port], list[Port]]:
    weights = stored_tensors(graph)
    return [_declared(value) for value in graph.input if value.name not in weights], [*map(_declared, graph.output)]


def _declared(value: pb.ValueInfoProto) -> Port:
    name, kind, tensor = str(value.name), value.type.WhichOneof("value"), value.type.tensor_type
    if kind != "tensor_type":
        return Port(name, (kind or "unknown").removesuffix("_type"), None)
    is_known = tensor.elem_type in pb.TensorProto.DataType.values()
    dtype = pb.TensorProto.DataType.Name(tensor.elem_type).lower() if is_known else "unknown"
    shape = tuple(d.dim_value if d.HasField("dim_value") else str(d.dim_param or "?") for d in tensor.shape.dim)
    return Port(name, _NUMPY_NAMES.get(dtype, dtype), shape if tensor.HasField("shape") else None)
