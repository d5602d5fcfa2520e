import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from models import normal, parse
from tensorkiln.cli import main


class Built(NamedTuple):
    status: int
    report: dict | None
    err: str

    def column(self, field):
        return [job[field] for job in self.report["jobs"]]


class Project:
    """The current folder, with models and a list of them."""

    def __init__(self, capsys):
        self._capsys = capsys

    def save_model(self, file, seed=0):
        """y = x @ w, with the weights in a file of their own."""
        model = parse("(float[2,32] x) => (float[2,16] y) { y = MatMul(x, w) }", w=normal(32, 16, seed=seed))
        Path(file).with_suffix(".data").unlink(missing_ok=True)
        onnx.save(model, file, save_as_external_data=True, location=Path(file).with_suffix(".data").name)

    def list(self, *tables):
        Path("tensorkiln.toml").write_text("".join(f"[[model]]\n{table}\n" for table in tables))

    def run(self, *arguments):
        with pytest.raises(SystemExit) as exit:
            main([*arguments, "--json"])
        out, err = self._capsys.readouterr()
        return Built(exit.value.code, json.loads(out) if out else None, err)

    def build(self, *arguments):
        return self.run("build", *arguments)

    def assert_computes(self, bundle, seed=0):
        with tk.load(bundle) as model:
            np.testing.assert_allclose(model(normal(2, 32)), normal(2, 32) @ normal(32, 16, seed=seed), atol=1e-4)

    def contents(self, bundle):
        return {file.name: file.read_bytes() for file in Path(bundle).iterdir()}


@pytest.fixture
def project(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project = Project(capsys)
    project.save_model("net.onnx")
    project.list('source = "net.onnx"')
    return project
