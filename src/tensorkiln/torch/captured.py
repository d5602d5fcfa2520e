"""A graph that dynamo captured: what each argument is, and how it becomes a compiled model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

import tensorkiln
from tensorkiln.core.dim import Dim
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.frontend.custom import GraphSource
from tensorkiln.frontend.inputs import InputOptions
from tensorkiln.frontend.torch.dimensions import declare_inputs
from tensorkiln.frontend.torch.program import Program
from tensorkiln.frontend.torch.reader import calling_torch
from tensorkiln.frontend.torch.tensors import as_array, as_tensor
from tensorkiln.graph.graph import Graph
from tensorkiln.runtime.model import Model


@dataclass(frozen=True)
class Compiled:
    model: Model
    inputs: Sequence[int]
    """The argument for each of the model's inputs."""
    outputs: Sequence[str]
    """The name of each result. One that is None is not among the model's outputs."""
    updates: Mapping[int, str]
    """For an argument that the graph writes to, the output that has its new value."""

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        given = (arguments[number] for number in self.inputs)
        arrays = [as_array(x) if isinstance(x, torch.Tensor) else x for x in given]
        results = self.model.run({tensor.name: array for tensor, array in zip(self.model.inputs, arrays, strict=True)})
        for number in self.updates:
            if sum(_share_memory(x, arguments[number]) for x in arguments) > 1:
                raise UnsupportedError("the graph writes to a tensor that shares its memory with another input")
        for number, name in self.updates.items():
            arguments[number].detach().copy_(as_tensor(results[name]))
        return [as_tensor(results[name]) if name in results else None for name in self.outputs]


class Captured:
    def __init__(self, module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any]) -> None:
        self._module, self._options = module, dict(options)
        self._programs: dict[tuple[float, ...], Program] = {}
        self._nodes = module.graph.find_nodes(op="placeholder")
        self._examples = [node.meta["example_value"] for node in self._nodes]
        self._results: list[Any] = [x.meta["example_value"] if isinstance(x, fx.Node) else x for x in _returned(module)]
        self._devices = {x.device.type for node in module.graph.nodes for x in _tensors(node.meta.get("example_value"))}

        self.floats = [n for n, node in enumerate(self._nodes) if _is_wrapped_float(node)]
        """The arguments that are Python floats. They are compiled in, since most operators need them so."""
        self.weights = [n for n, node in enumerate(self._nodes) if _is_weight(node, examples[n], self._examples[n])]
        self.differentiable = [n for n, x in enumerate(self._results) if torch.is_tensor(x) and x.requires_grad]
        self._numbers = [n for n, x in enumerate(self._results) if x is not None and not torch.is_tensor(x)]
        self._views = {
            result: source
            for result, view in enumerate(self._results)
            for source, base in enumerate(self._examples)
            if _share_memory(view, base) and view.dtype == base.dtype
        }
        switches = module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
        self._grad_mode = switches[-1].args[0] if switches else None

    def compile(self, arguments: Sequence[Any], export_again: bool) -> Compiled:
        if others := sorted(self._devices - {"cpu"}):
            raise UnsupportedError(f"the tensorkiln backend takes tensors on the CPU, not on {' and '.join(others)}")
        floats = {number: arguments[number].item() for number in self.floats}
        if export_again or (*floats.values(),) not in self._programs:
            self._programs[*floats.values(),] = self._export(arguments, floats)
        program = self._programs[*floats.values(),]
        numbers = {name: int(name.rpartition("_")[2]) for name in program.inputs}
        fixed = {name: arguments[n] for name, n in numbers.items() if n in self.weights and name not in program.updates}
        # The sizes of the first call are the best guess at those of the others.
        dims: dict[str, Dim] = {}
        shapes = {
            each.name: [
                dims.setdefault(axis, Dim(axis, min=min(size, 2), typical=size)) if isinstance(axis, str) else size
                for axis, size in zip(each.axes, arguments[numbers[each.name]].shape, strict=True)
            ]
            for each in declare_inputs(program.inputs)
            if each.axes and each.name not in fixed
        }
        model = tensorkiln.compile(_Source(program, fixed), shapes=shapes, **self._options)
        inputs, outputs = [numbers[x.name] for x in model.inputs], [f"output_{n}" for n in range(len(self._results))]
        return Compiled(model, inputs, outputs, {numbers[name]: output for name, output in program.updates.items()})

    def _export(self, arguments: Sequence[Any], floats: Mapping[int, float]) -> Program:
        """Dynamo passes each dynamic size as an argument too. Here it is read from a tensor that has it."""
        tensors = {n: x for n, x in enumerate(self._examples) if torch.is_tensor(x) and n not in floats}
        axes = {str(size): (n, axis) for n, x in tensors.items() for axis, size in enumerate(x.shape)}
        sizes = {n: axes[str(x)] for n, x in enumerate(self._examples) if n not in tensors and str(x) in axes}
        given: dict[int, Any] = {n: arguments[n].detach() for n in tensors}
        dynamic: dict[int, Any] = {
            n: {axis: torch.export.Dim.AUTO for axis, size in enumerate(x.shape) if _is_symbolic(size)}
            for n, x in tensors.items()
        }
        for number, node in enumerate(self._nodes):
            if node.users and isinstance(self._examples[number], torch.SymInt) and number not in sizes:
                given[number], dynamic[number] = arguments[number], torch.export.Dim.AUTO
        module, count = self._module, len(arguments)

        class Flat(torch.nn.Module):
            def forward(self, argument: dict[int, Any]) -> Any:
                every = argument | {number: argument[n].shape[axis] for number, (n, axis) in sizes.items()}
                every |= {number: torch.tensor(value, dtype=torch.float64) for number, value in floats.items()}
                return module.forward(*map(every.get, range(count)))

        with calling_torch(UnsupportedError, "PyTorch cannot export the graph"), torch.no_grad():
            return Program(torch.export.export(Flat(), (given,), dynamic_shapes=(dynamic,), strict=False))

    def finish(self, results: list[Any], arguments: Sequence[Any]) -> list[Any]:
        """What the graph does besides computing tensors."""
        for number in self._numbers:
            results[number] = results[number].item()
        for result, source in self._views.items():
            results[result] = self._view(self._results[result], source, arguments)
        if self._grad_mode is not None:
            torch.set_grad_enabled(bool(self._grad_mode))
        return results

    def _view(self, example: torch.Tensor, source: int, arguments: Sequence[Any]) -> torch.Tensor:
        """A result that is a view of an argument must be one: what follows a graph break may write to it."""
        known = {x.node.expr: arguments[n] for n, x in enumerate(self._examples) if isinstance(x, torch.SymInt)}

        def actual(sizes: Iterable[Any]) -> list[int]:
            return [int(size.node.expr.xreplace(known)) if isinstance(size, torch.SymInt) else size for size in sizes]

        base: torch.Tensor = arguments[source]
        own, theirs = actual([example.storage_offset(), self._examples[source].storage_offset()])
        return base.as_strided(actual(example.shape), actual(example.stride()), base.storage_offset() + own - theirs)


class _Source(GraphSource):
    name = "model"

    def __init__(self, program: Program, weights: Mapping[str, torch.Tensor]) -> None:
        self._program, self._weights = program, weights

    def _build(self, options: InputOptions, outputs: Iterable[str] | None) -> Graph:
        return self._program.to_graph(options, outputs, {}, self._weights)


def _returned(module: fx.GraphModule) -> Sequence[object]:
    results = module.graph.output_node().args[0]
    assert isinstance(results, Sequence)
    return results


def _tensors(example: object) -> list[torch.Tensor]:
    return [x for x in (example if isinstance(example, list | tuple) else [example]) if isinstance(x, torch.Tensor)]


def _is_symbolic(size: object) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _is_wrapped_float(node: fx.Node) -> bool:
    argument = node.meta["grapharg"]
    return bool(argument.pass_arg_as_tensor) and node.meta["example_value"].is_floating_point()


def _is_weight(node: fx.Node, given: Any, example: Any) -> bool:
    """One that was made in inference mode counts no versions, so it has to be read at each call."""
    is_static = isinstance(given, torch.nn.Parameter) or "_dynamo_static_input_type" in node.meta.get("tensor_dict", ())
    return is_static and not given.is_inference() and not any(map(_is_symbolic, example.shape))


def _share_memory(a: object, b: object) -> bool:
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) and a.layout == b.layout == torch.strided):
        return False
    identity: Any = StorageWeakRef
    return bool(identity(a.untyped_storage()) == identity(b.untyped_storage()))
