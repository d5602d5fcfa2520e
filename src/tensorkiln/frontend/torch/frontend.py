"""PyTorch programs as sources. PyTorch itself is imported only once a source of its own is read."""

import importlib.util
from collections.abc import Iterable
from typing import Self

from tensorkiln.core.errors import UnsupportedError
from tensorkiln.frontend.custom import CustomOperators
from tensorkiln.frontend.inputs import InputOptions
from tensorkiln.frontend.protocol import Frontend
from tensorkiln.frontend.torch.formats import Format, format_of, locate
from tensorkiln.graph.graph import Graph


class TorchFrontend(Frontend):
    format = "PyTorch"
    onnx_converter = "torch.onnx.export"
    reader_bytes = 400_000_000

    def __init__(self, source: object, located: object, found: Format) -> None:
        super().__init__(source)
        self._located, self._found = located, found

    @classmethod
    def recognize(cls, source: object) -> Self | None:
        located = locate(source)
        return cls(source, located, found) if (found := format_of(located)) else None

    def to_graph(self, options: InputOptions, outputs: Iterable[str] | None, operators: CustomOperators) -> Graph:
        self._require_readable()
        from tensorkiln.frontend.torch import program, reader, script

        if self._found is Format.TORCHSCRIPT:
            return script.import_script(reader.read_script(self._located), options, outputs, operators)
        return program.Program(reader.read_exported(self._located), operators).to_graph(options, outputs, operators)

    def operator_names(self) -> Iterable[str]:
        self._require_readable()
        from tensorkiln.frontend.torch import reader, registry

        if self._found is Format.TORCHSCRIPT:
            kinds = [node.kind() for node in reader.read_script(self._located).inlined_graph.nodes()]
            return [kind for kind in kinds if kind not in ("prim::Constant", "prim::GetAttr")]
        nodes = reader.read_exported(self._located).graph.nodes
        return [registry.operator_name(node.target) for node in nodes if node.op == "call_function"]

    def _require_readable(self) -> None:
        self._found.require_program(self._located)
        if importlib.util.find_spec("torch") is None:
            raise UnsupportedError("a PyTorch model needs PyTorch to be read: pip install 'tensorkiln[torch]'")
