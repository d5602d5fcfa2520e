"""A new format is one subclass of Frontend and one entry in the list."""

import numpy as np
import pytest

from tensorkiln.compiler.options import Options
from tensorkiln.core.dtypes import F32
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.core.progress import Progress
from tensorkiln.frontend import source
from tensorkiln.frontend.inputs import DeclaredInput
from tensorkiln.frontend.protocol import Frontend
from tensorkiln.frontend.refusals import Refusals
from tensorkiln.graph.graph import Graph
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.tools.bench.engines import REFERENCES
from tensorkiln.tools.inspection import inspect_model
from tensorkiln.tools.model_files import ModelFiles
from tensorkiln.tools.quantize.source import read_float_model
from tensorkiln.tools.verify import verify


class ChainFrontend(Frontend):
    """A text file of functions, which are applied in turn."""

    format = "chain"

    @classmethod
    def recognize(cls, given):
        return cls(given) if str(given).endswith(".chain") else None

    def operator_names(self):
        with open(self.source) as file:
            return file.read().split()

    def to_graph(self, options, outputs, operators):
        graph, refusals = Graph(), Refusals()
        x = options.bind(graph, [DeclaredInput("x", F32, (3,))])["x"]
        with refusals.reporting():
            for number, name in enumerate(self.operator_names()):
                with refusals.blaming(name, f"step{number}"):
                    if not hasattr(ew, name):
                        raise UnsupportedError("no such function")
                    x = getattr(ew, name)(x)
        graph.add_output("y", x)
        return graph


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "FRONTENDS", (ChainFrontend, *source.FRONTENDS))
    (tmp_path / "my net.chain").write_text("negate tanh")
    return tmp_path / "my net.chain"


def test_the_tools_take_a_new_format(path):
    x = np.float32([1, 2, 3])
    assert source.default_name(path) == "my_net"
    assert ModelFiles.of(str(path)).paths == {path.name: path}
    assert inspect_model(path, Options(), Progress()).operators == {"negate": 1, "tanh": 1}
    (output,) = verify(path, Options(), {"x": x}, 1, None, None, Progress()).outputs
    assert output.matches and np.allclose(output.got, np.tanh(-x))


def test_a_new_format_is_not_mistaken_for_onnx(path):
    with pytest.raises(UnsupportedError, match="ONNX Runtime cannot run this chain file"):
        verify(path, Options(), {}, 1, REFERENCES["onnxruntime"], None, Progress())
    with pytest.raises(UnsupportedError, match="is a chain file, and quantize reads ONNX"):
        read_float_model(str(path))


def test_all_its_refusals_are_listed(path):
    path.write_text("fold tanh twist fold")
    assert inspect_model(path, Options(), Progress()).unsupported == [
        "fold 'step0', 'step3': no such function",
        "twist 'step2': no such function",
    ]
