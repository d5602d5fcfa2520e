"""TorchScript, by way of PyTorch's ONNX exporter: unlike its converter to exported programs, that keeps sizes dynamic."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_flatten

from tensorkiln.core.dtypes import F32, I64, DType
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.symbolic import typical
from tensorkiln.frontend.custom import CustomOperators
from tensorkiln.frontend.inputs import DeclaredInput, InputOptions, quoted
from tensorkiln.frontend.onnx.importer import import_onnx
from tensorkiln.frontend.onnx.reader import read_model
from tensorkiln.frontend.torch.names import distinct, output_names
from tensorkiln.frontend.torch.reader import calling_torch, gist
from tensorkiln.frontend.torch.tensors import as_tensor, element_type
from tensorkiln.graph.graph import Graph

_OPSET = 20
"""The newest that this exporter writes."""
_MOST_GUESSES = 16


def import_script(
    module: torch.jit.ScriptModule, options: InputOptions, outputs: Iterable[str] | None, operators: CustomOperators
) -> Graph:
    """The module is a private copy, and is run once on ones."""
    before = {name: buffer.clone() for name, buffer in module.named_buffers()}
    samples, results = _try_inputs(module, options)
    if changed := [name for name, now in module.named_buffers() if not _is_same(now, before[name])]:
        raise UnsupportedError(f"the module changes its buffer {quoted(changed)}; call model.eval() before saving it")

    # Every axis is exported as dynamic, since `shapes` may have made it so. The declared sizes are put back after.
    axes = {name: {axis: f"{name}_dim{axis}" for axis in range(x.dim())} for name, x in samples.items()}
    with tempfile.TemporaryDirectory(prefix="tensorkiln-") as folder:
        path = Path(folder, "model.onnx")
        with calling_torch(UnsupportedError, "PyTorch cannot convert the TorchScript module"):
            torch.onnx.export(
                module,
                tuple(samples.values()),
                path,
                input_names=[*samples],
                output_names=distinct([*samples, *output_names(tree_flatten(results)[1])])[len(samples) :],
                opset_version=_OPSET,
                dynamo=False,
                dynamic_axes={name: axes[name] for name in samples if name in options.shapes},
                training=torch.onnx.TrainingMode.PRESERVE,
                do_constant_folding=False,
            )
        return import_onnx(*read_model(path), options, outputs, operators)


def _is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a != a)).all())


def _try_inputs(module: torch.jit.ScriptModule, options: InputOptions) -> tuple[dict[str, torch.Tensor], object]:
    """Inputs that the module runs on, and its results. Where the file has no type, floats are tried before integers."""
    weights = (element_type(x.dtype) for x in module.parameters() if x.is_floating_point())
    usual = next(weights, F32)
    choices = [_candidates(name, kind, usual) for name, kind in _tensor_arguments(module, options).items()]
    options.check_names([candidates[0].name for candidates in choices])
    failures = []
    for declared in itertools.islice(itertools.product(*choices), _MOST_GUESSES):
        values = options.bind(Graph(), declared)
        samples = {}
        for each in declared:
            x = values[each.name]
            array = np.ones([*map(typical, x.shape)], x.dtype.numpy) if x.data is None else x.data
            samples[each.name] = as_tensor(array)
        try:
            with torch.no_grad():
                return samples, module(*(sample.clone() for sample in samples.values()))
        except (RuntimeError, IndexError, torch.jit.Error) as error:
            failures.append(gist(error))
    raise ModelError(f"the TorchScript module does not run on inputs of these shapes: {failures[0]}")


def _tensor_arguments(module: torch.jit.ScriptModule, options: InputOptions) -> Mapping[str, torch.TensorType]:
    """Those that have defaults keep them, unless an option names them."""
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


def _candidates(name: str, kind: torch.TensorType, usual: DType) -> list[DeclaredInput]:
    sizes, dtype = kind.sizes(), kind.dtype()
    dtypes = [usual, I64] if dtype is None else [element_type(dtype)]
    return [DeclaredInput(name, each, None if sizes is None else tuple(sizes)) for each in dtypes]
