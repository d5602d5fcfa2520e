from typing import NamedTuple

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

from tensorkiln.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def tensorkiln(capsys, tmp_path, monkeypatch):
    """Runs a command line in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        with pytest.raises(SystemExit) as exit:
            main(line.split())
        return Outcome(exit.value.code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def layers(tmp_path_factory):
    """A model file whose first node has a name that is also markup."""
    model = parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        net (float[batch, 32] x) => (float[batch, 16] y, float[batch, 16] z) {
            hidden = MatMul(x, first)
            positive = Relu(hidden)
            y = MatMul(positive, second)
            z = Neg(y)
        }""")
    model.graph.node[0].name = "</script><script>document.title = 'ran'</script><img src=missing.png>"
    random = np.random.default_rng(0)
    for name, shape in {"first": (32, 64), "second": (64, 16)}.items():
        model.graph.initializer.append(numpy_helper.from_array(random.standard_normal(shape, np.float32), name))
    path = tmp_path_factory.mktemp("models") / "layers.onnx"
    onnx.save(model, path)
    return path
