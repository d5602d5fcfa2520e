"""A graph that dynamo captured: what each argument is, and how it becomes a compiled model."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

import tensorkiln
from tensorkiln.core.dim import Dim
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.frontend.custom import GraphSource
from tensorkiln.frontend.inputs import InputOptions
from tensorkiln.frontend.torch.dimensions import declare_inputs
from tensorkiln.frontend.torch.layouts import is_symbolic
from tensorkiln.frontend.torch.program import Program
from tensorkiln.frontend.torch.reader import calling_torch, export
from tensorkiln.frontend.torch.tensors import as_array, as_tensor
from tensorkiln.graph.graph import Graph
from tensorkiln.runtime.model import Model
from tensorkiln.torch.aliases import Overlap, OverlappingRun, stand_in
from tensorkiln.torch.results import Results

_SEED = "seed"


@dataclass(frozen=True)
class Compiled:
    model: Model | None
    """None if the graph only takes views of its arguments."""
    inputs: Mapping[str, int]
    """The argument for each of the model's inputs."""
    outputs: Sequence[str]
    """The name of each result. One that is None is not among the model's outputs."""
    updates: Mapping[int, str]
    """For an argument that the graph writes to, the output that has its new value."""
    is_random: bool = False

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        given = {name: arguments[number] for name, number in self.inputs.items()}
        if self.is_random:
            # Taken from PyTorch's generator, so that torch.manual_seed repeats the numbers.
            given[_SEED] = torch.empty((), dtype=torch.int64).random_()
        arrays = {name: as_array(x) if isinstance(x, torch.Tensor) else x for name, x in given.items()}
        results = self.model.run(arrays) if self.model else {}
        for number, name in self.updates.items():
            arguments[number].detach().copy_(as_tensor(results[name]))
        return [as_tensor(results[name]) if name in results else None for name in self.outputs]


class Captured:
    def __init__(self, module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any]) -> None:
        self._module, self._options = module, dict(options)
        self._programs: dict[object, Program] = {}
        self._exporting = threading.Lock()
        self._nodes = module.graph.find_nodes(op="placeholder")
        self._examples = [node.meta["example_value"] for node in self._nodes]
        self._devices = {x.device.type for node in module.graph.nodes for x in _tensors(node.meta.get("example_value"))}

        self.floats = [n for n, node in enumerate(self._nodes) if _is_wrapped_float(node)]
        """The arguments that are Python floats. They are compiled in, since most operators need them so."""
        self.weights = [n for n, node in enumerate(self._nodes) if _is_weight(node, examples[n], self._examples[n])]
        self._written: frozenset[int] | None = None
        self.results = Results(module)
        switches = module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
        self.grad_mode = switches[-1].args[0] if switches else None
        """That which the graph leaves behind, if it sets any."""

    def written(self, arguments: Sequence[Any]) -> frozenset[int]:
        """The arguments that the graph writes to."""
        if self._written is None:
            self._written = frozenset(map(_argument_of, self._program(arguments, ()).updates))
        return self._written

    def compile(self, arguments: Sequence[Any], overlaps: Sequence[Overlap], export_again: bool) -> Compiled:
        """The arguments have the memory of each overlap in the place of its first member."""
        program = self._program(arguments, overlaps, export_again)
        outputs = [f"output_{n}" for n in range(self.results.count)]
        if not program.has_outputs:
            return Compiled(None, {}, outputs, {})
        numbers = {name: _argument_of(name) for name in program.inputs}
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
        inputs = {x.name: numbers[x.name] for x in model.inputs if x.name != _SEED}
        updates = {numbers[name]: output for name, output in program.updates.items()}
        return Compiled(model, inputs, outputs, updates, is_random=len(inputs) < len(model.inputs))

    def _program(self, arguments: Sequence[Any], overlaps: Sequence[Overlap], export_again: bool = False) -> Program:
        if others := sorted(self._devices - {"cpu"}):
            raise UnsupportedError(f"the tensorkiln backend takes tensors on the CPU, not on {' and '.join(others)}")
        floats = {number: arguments[number].item() for number in self.floats}
        key = (*floats.values(), *overlaps)
        with self._exporting:
            if export_again or key not in self._programs:
                self._programs[key] = self._export(arguments, floats, overlaps)
            return self._programs[key]

    def _export(self, arguments: Sequence[Any], floats: Mapping[int, float], overlaps: Sequence[Overlap]) -> Program:
        """Dynamo passes each dynamic size as an argument too. Here it is read from a tensor that has it."""
        members = {member.argument for overlap in overlaps for member in overlap.members}
        tensors = {n: x for n, x in enumerate(self._examples) if torch.is_tensor(x) and n not in (*floats, *members)}
        axes = {str(size): (n, axis) for n, x in tensors.items() for axis, size in enumerate(x.shape)}
        integers = {n: x for n, x in enumerate(self._examples) if isinstance(x, torch.SymInt)}
        sizes = {n: axes[str(x)] for n, x in integers.items() if str(x) in axes}
        given: dict[int, Any] = {n: stand_in(arguments[n]) for n in tensors}
        dynamic: dict[int, Any] = {
            n: {axis: torch.export.Dim.AUTO for axis, size in enumerate(x.shape) if is_symbolic(size)}
            for n, x in tensors.items()
        }
        for number in integers:
            if self._nodes[number].users and number not in sizes:
                given[number], dynamic[number] = arguments[number], torch.export.Dim.AUTO
        for overlap in overlaps:
            given[overlap.argument], dynamic[overlap.argument] = torch.empty_like(arguments[overlap.argument]), {}
        module, count, results = self._module, len(arguments), self.results

        class Flat(torch.nn.Module):
            def forward(self, argument: dict[int, Any]) -> Any:
                every = argument | {number: argument[n].shape[axis] for number, (n, axis) in sizes.items()}
                every |= {number: torch.tensor(value, dtype=torch.float64) for number, value in floats.items()}
                run = OverlappingRun(module, overlaps, [*map(every.get, range(count))])
                return results.to_compute(run.run(*run.arguments) if overlaps else module.forward(*run.arguments))

        # Tensors that are made in inference mode do not count their versions.
        exporting = calling_torch(UnsupportedError, "PyTorch cannot export the graph")
        with exporting, torch.inference_mode(False), torch.no_grad():
            return Program(export(Flat(), (given,), dynamic_shapes=(dynamic,), strict=False))


class _Source(GraphSource):
    name = "model"

    def __init__(self, program: Program, weights: Mapping[str, torch.Tensor]) -> None:
        self._program, self._weights = program, weights

    def _build(self, options: InputOptions, outputs: Iterable[str] | None) -> Graph:
        return self._program.to_graph(options, outputs, {}, self._weights, _SEED)


def _argument_of(input_name: str) -> int:
    return int(input_name.rpartition("_")[2])


def _tensors(example: object) -> list[torch.Tensor]:
    return [x for x in (example if isinstance(example, list | tuple) else [example]) if isinstance(x, torch.Tensor)]


def _is_wrapped_float(node: fx.Node) -> bool:
    argument = node.meta["grapharg"]
    return bool(argument.pass_arg_as_tensor) and node.meta["example_value"].is_floating_point()


def _is_weight(node: fx.Node, given: Any, example: Any) -> bool:
    """One that was made in inference mode counts no versions, so it has to be read at each call."""
    is_static = isinstance(given, torch.nn.Parameter) or "_dynamo_static_input_type" in node.meta.get("tensor_dict", ())
    return is_static and not given.is_inference() and not any(map(is_symbolic, example.shape))
