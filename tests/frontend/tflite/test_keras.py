"""Keras files and SavedModels agree with Keras. Those tests are skipped without TensorFlow."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorkiln as tk
from frontend.tflite.builder import assert_agree
from tensorkiln.frontend.source import frontend_for, import_model
from tensorkiln.tools.model_files import ModelFiles


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    if not importlib.util.find_spec("tensorflow"):
        pytest.skip("TensorFlow is not installed")
    folder = tmp_path_factory.mktemp("keras")
    subprocess.run([sys.executable, "-P", Path(__file__).with_name("keras_models.py"), folder], check=True)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "outputs"),
    [
        ("convolutional.keras", ["classes"]),
        ("convolutional.h5", ["classes"]),
        ("convolutional", ["output_0"]),
        ("attention.keras", ["logits", "hidden"]),
        ("recurrent.keras", ["forecast"]),
    ],
)
def test_it_agrees_with_keras(saved, file, outputs):
    name, model = Path(file).stem, tk.compile(saved / file, threads=1)
    feed, expected = (np.load(saved / f"{name}-{ports}.npz") for ports in ("inputs", "outputs"))
    results = model.run(dict(feed))
    assert (model.name, [port.name for port in model.inputs], list(results)) == (name, list(feed), outputs)
    assert_agree(list(results.values()), list(expected.values()))


@pytest.mark.slow
def test_weights_alone_are_refused_in_one_line(saved):
    with pytest.raises(tk.ModelError, match=r"^TensorFlow cannot convert .*only\.weights\.h5: No model config[^\n]*$"):
        import_model(saved / "only.weights.h5")


@pytest.fixture
def saved_model(tmp_path):
    (tmp_path / "net" / "variables").mkdir(parents=True)
    for name in ("saved_model.pb", "variables/variables.index"):
        (tmp_path / "net" / name).write_bytes(b"\x08\x01")
    return tmp_path / "net"


def test_without_tensorflow_the_error_says_what_to_install(saved_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    (file := saved_model.with_suffix(".keras")).write_bytes(b"PK\x03\x04")
    for source in (saved_model, file):
        with pytest.raises(tk.UnsupportedError, match=r"pip install 'tensorkiln\[tensorflow\]'"):
            import_model(source)


def test_a_saved_model_is_its_folder(saved_model):
    assert frontend_for(saved_model).name == frontend_for(saved_model / "saved_model.pb").name == "net"
    assert list(ModelFiles.of(str(saved_model)).paths) == ["saved_model.pb", "variables/variables.index"]


def test_a_file_of_another_kind_is_refused_at_once(tmp_path):
    (file := tmp_path / "model.keras").write_text("<html>")
    with pytest.raises(tk.ModelError, match="is not a Keras file"):
        import_model(file)
