import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

from models import f32, parse
from tensorkiln import ort
from tensorkiln.ort import compiling, source

WIDTH = 2048


def save(path, weight, **options):
    """Only the weights differ, so the file's size stays, and its C is compiled once."""
    text = f"(float[n, {WIDTH}] x, float[{WIDTH}] w) => (float[n, {WIDTH}] y) {{ y = Mul(x, w) }}"
    onnx.save(parse(text, w=f32(weight + np.arange(WIDTH))), path, **options)
    return path


def weight_of(path, options=None):
    (y,) = ort.InferenceSession(path, options).run(None, {"x": np.ones((1, WIDTH), np.float32)})
    assert y[0].tolist() == (y[0, 0] + np.arange(WIDTH)).tolist()
    return y[0, 0]


@pytest.fixture
def compiles(monkeypatch):
    noted, compile_variant = [], compiling.compile_variant
    monkeypatch.setattr(compiling, "compile_variant", lambda *given: noted.append(given) or compile_variant(*given))
    return noted


def test_a_model_is_known_by_its_content_and_its_options(tmp_path, compiles):
    path = save(tmp_path / "a.onnx", 2)
    assert [weight_of(path), weight_of(path.read_bytes()), weight_of(save(tmp_path / "b.onnx", 2))] == [2, 2, 2]
    assert len(compiles) == 1
    before = path.stat()
    os.utime(save(path, 3), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert weight_of(path) == 3
    (options := ort.SessionOptions()).add_session_config_entry("tensorkiln.strict_math", "1")
    assert weight_of(path, options) == 3
    assert [settings.compile_options["strict_math"] for _, settings, _ in compiles] == [False, False, True]


def test_external_data_is_part_of_the_content(tmp_path):
    for weight in (2, 3):
        (tmp_path / "data").unlink(missing_ok=True)
        path = save(tmp_path / "a.onnx", weight, save_as_external_data=True, location="data")
        assert weight_of(path) == weight
    with pytest.raises(ort.InvalidGraph, match="pass the model's path"):
        weight_of(path.read_bytes())
    (options := ort.SessionOptions()).add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(tmp_path)
    )
    assert weight_of(path.read_bytes(), options) == 3


def test_a_damaged_entry_is_made_again(tmp_path, sessions, compiles):
    weight_of(path := save(tmp_path / "a.onnx", 2))
    (entry,) = sessions.iterdir()
    whole = entry.read_bytes()
    places = (100, 3 * WIDTH * 4, len(whole) - 99, len(whole) - 48, len(whole) - 40)
    flipped = [whole[:at] + bytes([whole[at] ^ 64]) + whole[at + 1 :] for at in places]
    for count, damaged in enumerate([b"", whole[:-1], bytes(len(whole)), *flipped], 2):
        entry.write_bytes(damaged)
        assert (weight_of(path), len(compiles), entry.read_bytes()) == (2, count, whole)


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, sessions):
    sessions.parent.write_text("a file")
    assert weight_of(save(tmp_path / "a.onnx", 2)) == 2


def test_the_cache_keeps_within_its_bound(tmp_path, sessions, monkeypatch):
    sessions.mkdir(parents=True)
    (sessions / "old").write_bytes(bytes(1 << 20))
    os.utime(sessions / "old", (0, 0))
    for limit, weight, entries in (("1", 2, 1), ("0", 3, 0)):
        monkeypatch.setenv("TENSORKILN_SESSION_CACHE_MIB", limit)
        assert (weight_of(save(tmp_path / "a.onnx", weight)), len(os.listdir(sessions))) == (weight, entries)
    assert not (sessions / "old").exists()


def test_a_later_variant_is_of_the_model_that_the_session_was_made_from(tmp_path, monkeypatch):
    feed = {"x": np.ones((1, WIDTH), np.float32), "w": np.zeros(WIDTH, np.float32)}
    small = ort.InferenceSession(path := save(tmp_path / "a.onnx", 2))
    monkeypatch.setattr(source, "_KEPT_BYTES", 0)
    large = ort.InferenceSession(path)
    save(path, 3)
    with pytest.raises(ort.Fail, match="has changed since the session was made"):
        large.run(None, feed)
    path.unlink()
    assert not small.run(None, feed)[0].any()


def test_processes_that_start_together_compile_once_and_never_load_onnx_runtime(tmp_path, sessions):
    program = f"""
import importlib.metadata, importlib.util, pathlib, sys, numpy
import tensorkiln.ort
tensorkiln.ort.store.cache_folder = lambda: pathlib.Path({str(sessions.parent)!r})
tensorkiln.ort.install()
import onnxruntime.capi.onnxruntime_pybind11_state
from onnxruntime.capi._pybind_state import InvalidArgument
assert onnxruntime is tensorkiln.ort and importlib.util.find_spec("onnxruntime")
session = onnxruntime.InferenceSession({str(save(tmp_path / "a.onnx", 2))!r})
print(session.run(None, {{"x": numpy.ones((1, {WIDTH}), "f")}})[0][0, 1], "tensorkiln.ort.compiling" in sys.modules)
files = [getattr(module, "__file__", None) or "" for module in list(sys.modules.values())]
assert not [file for file in files if "onnxruntime" in pathlib.Path(file).parts]
"""
    processes = [subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert sorted(process.communicate()[0] for process in processes) == ["3.0 False\n", "3.0 False\n", "3.0 True\n"]
    assert [process.returncode for process in processes] == [0, 0, 0]


def test_a_refused_model_leaves_nothing(sessions):
    with pytest.raises(ort.NotImplemented):
        ort.InferenceSession(parse("(float[2] x) => (float[2] y) { y = Invented(x) }").SerializeToString())
    assert not os.listdir(sessions)


def test_a_thread_makes_a_session_after_the_main_one_has_returned(tmp_path, sessions):
    program = f"""
import pathlib, threading, tensorkiln.ort as ort
ort.store.cache_folder = lambda: pathlib.Path({str(sessions.parent)!r})
ort.pieces._PIECE_BYTES = 4096
def serve():
    threading.main_thread().join()
    session = ort.InferenceSession({str(save(tmp_path / "a.onnx", 2))!r})
    session.run_async(None, {{"x": [[1] * {WIDTH}]}}, lambda results, *_: print(results[0][0, 1]), None)
threading.Thread(target=serve).start()
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "3.0\n"


def test_it_passes_for_the_distribution_where_that_is_not_installed():
    program = """
import importlib.metadata, sys, tensorkiln.ort
sys.path.clear()
tensorkiln.ort.install()
assert importlib.metadata.version("onnxruntime") == tensorkiln.ort.__version__
assert [each.name for each in importlib.metadata.distributions()] == ["onnxruntime"]
assert not list(importlib.metadata.distributions(name="onnxruntime-gpu"))
"""
    subprocess.run([sys.executable, "-c", program], check=True)
