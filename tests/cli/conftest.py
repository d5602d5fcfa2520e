from typing import NamedTuple

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

from models import normal, parse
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
def looping(tmp_path_factory):
    """A model file that multiplies `passes` times, and then takes one of two branches."""
    model = parse(
        """(float[64, 32] x, int64 passes, bool up) => (float[64, 32] y) {
            last = Loop(passes, , x) <body = body (int64 i, bool go, float[64, 32] v) => (bool on, float[64, 32] next) {
                on = Identity(go)
                next = MatMul(v, w)
            }>
            y = If(up) <then_branch = a () => (float[64, 32] taken) { taken = Tanh(last) },
                        else_branch = b () => (float[64, 32] skipped) { skipped = Softmax(last) }>
        }""",
        w=normal(32, 32) / 8,
    )
    path = tmp_path_factory.mktemp("models") / "looping.onnx"
    onnx.save(model, path)
    return path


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


@pytest.fixture(scope="session")
def decoder(tmp_path_factory):
    """A model file with a cache, and a matrix that is large enough for `--weights`."""
    model = parse(
        """(float[1, 128] x, float[before, 128] past) => (float[after, 128] present, float[1, 128] y) {
            key = MatMul(x, w)
            present = Concat<axis = 0>(past, key)
            y = ReduceMax<axes = [0]>(present)
        }""",
        w=normal(128, 128),
    )
    path = tmp_path_factory.mktemp("models") / "decoder.onnx"
    onnx.save(model, path)
    return path
