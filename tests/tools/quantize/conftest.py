import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pytest

from tensorkiln.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def report(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def model(self):
        assert self.status == 0, self.err
        onnx.checker.check_model("out.onnx", full_check=True)
        return onnx.load("out.onnx")

    def fails_with(self, message, status=1):
        assert (self.status, Path("out.onnx").exists()) == (status, False), self.err
        assert message in " ".join(self.err.split())


@pytest.fixture
def quantize(capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder, on a model and data that are each an object or a path."""
    monkeypatch.chdir(tmp_path)

    def run(model, data, options="--json", output="out.onnx"):
        if isinstance(model, onnx.ModelProto):
            onnx.save(model, "model.onnx")
            model = "model.onnx"
        if isinstance(data, dict):
            np.savez("data.npz", **data)
            data = "data.npz"
        with pytest.raises(SystemExit) as exit:
            main(["quantize", model, "--calibration", data, "-o", output, *options.split()])
        return Outcome(exit.value.code, *capsys.readouterr())

    return run
