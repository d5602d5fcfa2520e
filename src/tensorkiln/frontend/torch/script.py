"""TorchScript modules, exported so that they take the same way as any other program."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from tensorkiln.core.dtypes import F32, I64, DType
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.symbolic import typical
from tensorkiln.frontend.custom import CustomOperators
from tensorkiln.frontend.inputs import DeclaredInput, InputOptions, quoted
from tensorkiln.frontend.torch.program import Program
from tensorkiln.frontend.torch.reader import calling_torch
from tensorkiln.frontend.torch.replay import replay
from tensorkiln.frontend.torch.tensors import as_tensor, element_type
from tensorkiln.graph.graph import Graph, Value

_MOST_GUESSES = 16


def import_script(
    module: Any, options: InputOptions, outputs: Iterable[str] | None, operators: CustomOperators
) -> Graph:
    """Where the file has no type for an input, a float is tried before an integer."""
    usual = next((element_type(x.dtype) for x in module.parameters() if x.is_floating_point()), F32)
    arguments = _tensor_arguments(module, options)
    options.check_names(arguments)
    defaults = [each.default_value for each in module.forward.schema.arguments[len(arguments) + 1 :]]
    with calling_torch(UnsupportedError, "PyTorch cannot freeze the TorchScript module"):
        frozen = torch._C._freeze_module(module._c)

    class Replayed(torch.nn.Module):
        def forward(self, given: dict[str, torch.Tensor]) -> Any:
            return replay(frozen._get_method("forward").graph, (frozen, *given.values(), *defaults))[0]

    choices = [_candidates(name, kind, usual) for name, kind in arguments.items()]
    failures = []
    for declared in itertools.islice(itertools.product(*choices), _MOST_GUESSES):
        values = options.bind(Graph(), declared)
        try:
            exported = _export(Replayed(), {name: values[name] for name in arguments})
        except ModelError as error:
            failures.append(error)
        else:
            return Program(exported, operators, [*arguments]).to_graph(options, outputs, operators)
    raise failures[0]


def _export(module: torch.nn.Module, inputs: Mapping[str, Value]) -> torch.export.ExportedProgram:
    samples, dynamic = {}, {}
    for name, value in inputs.items():
        # An export takes an axis of size 1 to be fixed.
        shape = [size if isinstance(size, int) else max(typical(size), 2) for size in value.shape]
        samples[name] = as_tensor(np.zeros(shape, value.dtype.numpy))
        dynamic[name] = {n: torch.export.Dim.AUTO for n, size in enumerate(value.shape) if not isinstance(size, int)}
    with calling_torch(ModelError, "the TorchScript module cannot be traced at these shapes"), torch.no_grad():
        return torch.export.export(module, (samples,), dynamic_shapes=(dynamic,), strict=False)


def _tensor_arguments(module: Any, options: InputOptions) -> Mapping[str, Any]:
    """Their types. Those that have defaults keep them, unless an option names them."""
    arguments = list(zip(module.forward.schema.arguments, module.forward.graph.inputs(), strict=True))[1:]
    while arguments and arguments[-1][0].has_default_value():
        if arguments[-1][0].name in (*options.shapes, *options.constants):
            break
        arguments.pop()
    kinds = {argument.name: value.type() for argument, value in arguments}
    kinds |= {name: kind.getElementType() for name, kind in kinds.items() if isinstance(kind, torch.OptionalType)}
    if others := [name for name, kind in kinds.items() if not isinstance(kind, torch.TensorType)]:
        raise UnsupportedError(f"the arguments of a TorchScript module must be tensors, unlike {quoted(others)}")
    return kinds


def _candidates(name: str, kind: Any, usual: DType) -> list[DeclaredInput]:
    sizes, dtype = kind.sizes(), kind.dtype()
    dtypes = [usual, I64] if dtype is None else [element_type(dtype)]
    return [DeclaredInput(name, each, None if sizes is None else tuple(sizes)) for each in dtypes]
