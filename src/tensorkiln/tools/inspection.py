"""What a model holds and what the compiler makes of it, found without generating any code."""

from collections import Counter
from dataclasses import dataclass, field

from tensorkiln.compiler.options import Options
from tensorkiln.compiler.partitions import partitions_of
from tensorkiln.compiler.pipeline import optimize
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.progress import Progress
from tensorkiln.core.target import find_target
from tensorkiln.frontend.protocol import Port
from tensorkiln.frontend.refusals import listed_in
from tensorkiln.frontend.source import Source, frontend_for
from tensorkiln.graph.graph import Value
from tensorkiln.graph.rewrite import NearMiss
from tensorkiln.tools.kernels import kernel_names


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
    partitions: list[FusedGroup] = field(default_factory=list)
    """Each is named by its provider. There are none if the target's own kernels do everything."""


def inspect_model(source: Source, options: Options, progress: Progress) -> Inspection:
    """Raises only if the source cannot be read. If it cannot be compiled, the ports are those that it declares."""
    frontend = frontend_for(source)
    operators = dict(Counter(frontend.operator_names()).most_common())
    try:
        optimized = optimize(source, options, progress)
    except UnsupportedError as error:
        return Inspection(*frontend.declared_ports(), operators, unsupported=listed_in(error))
    except ModelError as error:
        return Inspection(*frontend.declared_ports(), operators, error=str(error))
    partitions = partitions_of(optimized.graph, optimized.groups, find_target(options.target).device)
    return Inspection(
        [_inferred(name, value) for name, value in optimized.graph.inputs.items()],
        [_inferred(name, value) for name, value in optimized.graph.outputs.items()],
        operators,
        kernels=[FusedGroup(name, group.origins) for group, name in kernel_names(optimized.groups).items()],
        near_misses=list(dict.fromkeys(optimized.near_misses)),
        partitions=[FusedGroup(each.provider, each.nodes) for each in partitions],
    )


def _inferred(name: str, value: Value) -> Port:
    shape = tuple(size if isinstance(size, int) else str(size) for size in value.shape)
    return Port(name, value.dtype.numpy.name, shape)
