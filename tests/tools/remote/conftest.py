import shlex
import tempfile

import numpy as np
import onnx
import pytest

from cli.conftest import Outcome
from compiler.networks import network
from compiler.targets.runners import FEED
from tensorkiln.cli import main


@pytest.fixture
def tensorkiln(capsys, tmp_path, monkeypatch):
    """Runs a command line in a folder that has net.onnx and feed.npz. It must leave no temporary file."""
    monkeypatch.chdir(tmp_path)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setenv("TMPDIR", str(scratch))
    onnx.save(network(), "net.onnx")
    np.savez("feed.npz", **FEED)

    def run(line):
        with pytest.raises(SystemExit) as exit:
            main(shlex.split(line))
        assert list(scratch.iterdir()) == []
        return Outcome(exit.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def script(tmp_path):
    def write(name, text):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)
        return path

    return write
