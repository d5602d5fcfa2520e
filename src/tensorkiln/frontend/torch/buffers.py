"""Tensors that a program writes to although they are no buffers of its module, as in transformers' static cache."""

from __future__ import annotations

import copy
from dataclasses import replace

import torch
from torch import fx
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind

from tensorkiln.frontend.torch.layouts import is_view


def with_buffers_for_written_constants(exported: ExportedProgram) -> ExportedProgram:
    """The export takes them for constants, and PyTorch then cannot make the writes functional.

    One that is a buffer's memory under another name becomes that buffer. `exported` stays as it is.
    """
    signature, stored = exported.graph_signature, {**exported.state_dict, **exported.constants}
    specs = {spec.arg.name: spec for spec in signature.input_specs}
    inputs = exported.graph.find_nodes(op="placeholder")
    written = [x.name for x in inputs if specs[x.name].kind is InputKind.CONSTANT_TENSOR and _is_written(x)]
    if not written:
        return exported
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    graph.output(graph.graph_copy(exported.graph, copies)).meta = dict(exported.graph.output_node().meta)
    nodes, constants = {x.name: copies[x] for x in inputs}, dict(exported.constants)
    for name in written:
        target = str(specs[name].target)
        buffers = (other for other, spec in specs.items() if spec.kind is InputKind.BUFFER)
        if same := next((other for other in buffers if _are_one(stored[str(specs[other].target)], stored[target])), ""):
            nodes[name].replace_all_uses_with(nodes[same])
            graph.erase_node(nodes.pop(name))
            del specs[name], constants[target]
        else:
            specs[name] = replace(specs[name], kind=InputKind.BUFFER, persistent=False)
            constants[target] = stored[target].detach()
    module = fx.GraphModule(exported.graph_module, graph)
    module.meta = copy.copy(exported.graph_module.meta)
    return exported._update(
        module, ExportGraphSignature([*specs.values()], signature.output_specs), constants=constants
    )


def _is_written(node: fx.Node) -> bool:
    """Directly, or through a view."""
    for user in node.users:
        if isinstance(user.target, OpOverload):
            parameters = user.target._schema.arguments
            given = dict(zip((each.name for each in parameters), user.args, strict=False)) | user.kwargs
            if any(each.is_write and given.get(each.name) is node for each in parameters):
                return True
        if user.op == "call_function" and is_view(user) and _is_written(user):
            return True
    return False


def _are_one(a: object, b: object) -> bool:
    return isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) and a.dtype == b.dtype and a.is_set_to(b)
