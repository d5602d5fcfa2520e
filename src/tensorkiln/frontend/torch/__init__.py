"""PyTorch's exported programs and TorchScript to graphs. PyTorch itself is imported only once a source is its own."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterable
from typing import TYPE_CHECKING

from tensorkiln.core.errors import UnsupportedError
from tensorkiln.frontend.torch.formats import Format, format_of, locate

if TYPE_CHECKING:
    from tensorkiln.frontend.custom import CustomOperators
    from tensorkiln.frontend.inputs import InputOptions
    from tensorkiln.graph.graph import Graph

__all__ = ["import_torch", "is_torch_source", "torch_operators"]


def is_torch_source(source: object) -> bool:
    return format_of(locate(source)) is not None


def import_torch(
    source: object, options: InputOptions, outputs: Iterable[str] | None, operators: CustomOperators
) -> Graph:
    source, found = _readable(source)
    from tensorkiln.frontend.torch import program, reader, script

    if found is Format.TORCHSCRIPT:
        return script.import_script(reader.read_script(source), options, outputs, operators)
    return program.Program(reader.read_exported(source), operators).to_graph(options, outputs, operators)


def torch_operators(source: object) -> list[str]:
    """The operator of each node, as the source has it."""
    source, found = _readable(source)
    from tensorkiln.frontend.torch import importer, reader

    if found is Format.TORCHSCRIPT:
        kinds = [node.kind() for node in reader.read_script(source).inlined_graph.nodes()]
        return [kind for kind in kinds if kind not in ("prim::Constant", "prim::GetAttr")]
    nodes = reader.read_exported(source).graph.nodes
    return [importer.operator_name(node.target) for node in nodes if node.op == "call_function"]


def _readable(source: object) -> tuple[object, Format]:
    source = locate(source)
    found = format_of(source)
    assert found
    found.require_program(source)
    if importlib.util.find_spec("torch") is None:
        raise UnsupportedError("a PyTorch model needs PyTorch to be read: pip install 'tensorkiln[torch]'")
    return source, found
