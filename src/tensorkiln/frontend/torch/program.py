"""An exported program, made functional and decomposed into the operators that have translations."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.frontend.custom import REGISTERED_WITH_TORCH, CustomOperators
from tensorkiln.frontend.inputs import InputOptions, chosen_outputs
from tensorkiln.frontend.torch.buffers import with_buffers_for_written_constants
from tensorkiln.frontend.torch.decompositions import decompositions
from tensorkiln.frontend.torch.dimensions import Example, add_inputs, require_guards, with_empty_caches
from tensorkiln.frontend.torch.importer import Importer, returned
from tensorkiln.frontend.torch.keys import Keys
from tensorkiln.frontend.torch.layouts import restore_layouts
from tensorkiln.frontend.torch.names import distinct, input_names, origin, output_names
from tensorkiln.frontend.torch.piecewise import decomposed_piecewise
from tensorkiln.frontend.torch.reader import calling_torch
from tensorkiln.graph.graph import Graph, Value

_WEIGHT_CHANGES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
"""A compiled model keeps nothing between runs, so a buffer that the program writes to becomes an input."""


class Program:
    def __init__(self, exported: ExportedProgram, kept_whole: Iterable[str] = (), inputs: Sequence[str] = ()) -> None:
        """`kept_whole` names the custom operators, and `inputs` renames the inputs. `exported` stays as it is."""
        functional, self._module = _decomposed(exported, {*kept_whole, *REGISTERED_WITH_TORCH})
        self._ranges = with_empty_caches(exported.range_constraints, self._module.graph)
        self._guards = exported._guards_code
        self._examples = {node.name: node.meta.get("val") for node in exported.graph.nodes}

        stored = {**functional.state_dict, **functional.constants}
        placeholders = self._module.graph.find_nodes(op="placeholder")
        specs = dict(zip(placeholders, functional.graph_signature.input_specs, strict=True))
        self._leaves = {node: stored.get(spec.target or "", node.meta.get("val")) for node, spec in specs.items()}
        users = [node for node, spec in specs.items() if spec.kind is InputKind.USER_INPUT]
        names = dict(zip(users, inputs or input_names(exported), strict=True))
        changed = {spec.target for spec in functional.graph_signature.output_specs if spec.kind in _WEIGHT_CHANGES}
        state = {node: spec.target for node, spec in specs.items() if spec.target and spec.target in changed}
        names = dict(zip([*names, *state], distinct([*names.values(), *state.values()]), strict=True))
        self._inputs = {name: node for node, name in names.items() if isinstance(node.meta.get("val"), Example)}
        # A strict export's guards go by the inputs' positions.
        self._positions = {name: f"flat_args_{number}" for number, name in enumerate(names.values())}

        results = list(zip(functional.graph_signature.output_specs, returned(self._module), strict=True))
        own = [result for spec, result in results if spec.kind is OutputKind.USER_OUTPUT]
        named = zip(output_names(exported.call_spec.out_spec), own, strict=True)
        self._outputs = {name: result for name, result in named if isinstance(result, fx.Node | int | float)}
        self.updates: dict[str, str] = {}
        """For each input that the program writes to, the output that has its new value."""
        for spec, result in results:
            if spec.kind in (OutputKind.USER_INPUT_MUTATION, *_WEIGHT_CHANGES):
                is_weight = spec.kind in _WEIGHT_CHANGES
                name = next(
                    names[node] for node in names if (state.get(node) if is_weight else node.name) == spec.target
                )
                self.updates[name] = distinct([*self._outputs, f"{name}_updated"])[-1]
                self._outputs[self.updates[name]] = result

    @property
    def inputs(self) -> dict[str, Example]:
        """Tensors and dynamic integers. Any other argument was fixed by the export."""
        return {name: node.meta["val"] for name, node in self._inputs.items()}

    @property
    def has_outputs(self) -> bool:
        return bool(self._outputs)

    def to_graph(
        self,
        options: InputOptions,
        outputs: Iterable[str] | None,
        operators: CustomOperators,
        weights: Mapping[str, torch.Tensor] | None = None,
        seed_input: str | None = None,
    ) -> Graph:
        """`weights` fixes inputs as `constants` does, but without a copy. See `Keys` for `seed_input`."""
        graph, wanted, weights = Graph(strict_math=options.strict_math), self._wanted(outputs), weights or {}
        variable = {name: example for name, example in self.inputs.items() if name not in weights}
        values = add_inputs(graph, variable, self._ranges, options)
        require_guards(graph, self._guards, {self._positions[name]: x for name, x in values.items()} | values)
        given: dict[str, Value | torch.Tensor] = {**values, **weights}
        leaves = self._leaves | {node: given[name] for name, node in self._inputs.items()}
        importer = Importer(operators, Keys(graph, seed_input))
        results = importer.import_module(graph, self._module, [*leaves.values()], [*wanted.values()])
        for name, value in zip(wanted, results, strict=True):
            graph.add_output(name, value)
        return graph

    def _wanted(self, outputs: Iterable[str] | None) -> dict[str, Any]:
        if outputs is None:
            if not self._outputs:
                raise ModelError("the program has no outputs")
            return self._outputs
        # Of the nodes that one was decomposed into, the last of its type is its result.
        nodes = self._module.graph.nodes
        inner = {origin(x): x for x in nodes if _is_alike(x.meta.get("val"), self._examples.get(origin(x)))}
        known = inner | self._inputs | self._outputs
        return {name: known[name] for name in chosen_outputs(outputs, known, self._outputs)}


def _decomposed(exported: ExportedProgram, custom: set[str]) -> tuple[ExportedProgram, fx.GraphModule]:
    """The program that has the signature and the weights, and the graph to import."""
    with calling_torch(UnsupportedError, "PyTorch cannot decompose the program"):
        if quick := decomposed_piecewise(exported.graph_module, custom):
            return exported, quick
        functional: ExportedProgram = with_buffers_for_written_constants(exported).run_decompositions(
            decompositions(custom, _hidden_views(exported.graph))
        )
    restore_layouts(functional.graph, exported.graph)
    for module in functional.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            _unwrap_checks(module.graph)
    return functional, functional.graph_module


def _hidden_views(graph: fx.Graph) -> list[OpOverload]:
    """`einsum` of one tensor may be a view of it. PyTorch follows writes through that only if it is decomposed."""
    einsum = torch.ops.aten.einsum.default
    return [einsum] * any(len(node.args[1]) == 1 for node in graph.find_nodes(op="call_function", target=einsum))


def _unwrap_checks(graph: fx.Graph) -> None:
    """PyTorch orders its checks of matrices by a token, as it does prints. Here they become plain assertions."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects):
        if node.args[1] is torch.ops.aten._linalg_check_errors.default:
            with graph.inserting_after(node):
                check = graph.call_function(node.args[1], node.args[2:], node.kwargs)
            check.meta["from_node"] = node.meta.get("from_node")


def _is_alike(a: object, b: object) -> bool:
    are_tensors = isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)
    return are_tensors and (a.dtype, a.dim()) == (b.dtype, b.dim())  # type: ignore[attr-defined]
