"""The files that users give to commands, and those that commands write."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from models import i64, normal, onnxruntime_outputs, parse
from tensorkiln import InputError
from tensorkiln.cli.arrays import read_archive, read_array
from tensorkiln.cli.text_files import read_labels


@pytest.mark.parametrize(
    "text", ["Käfer\ncafé\u2028noir", "\ufeffKäfer\r\ncafé\u2028noir\r\n\r\n", "Käfer \rcafé\u2028noir\t\r"]
)
def test_labels_are_the_same_however_an_editor_saved_them(tmp_path, text):
    (path := tmp_path / "labels").write_bytes(text.encode())
    assert read_labels(path) == ["Käfer", "café\u2028noir"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("cat\nKäfer".encode("cp1252"), "not UTF-8 text: line 2 has the byte 0xe4"),
        ("cat\ndog".encode("utf-16"), "not UTF-8 text: line 1 has the byte 0xff"),
        ("cat\ndog".encode("utf-16-le"), "not UTF-8 text: it has zero bytes"),
        (b"\n", "no labels"),
    ],
)
def test_labels_that_cannot_be_read_are_not_guessed_at(tmp_path, content, cause):
    (path := tmp_path / "labels").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_labels(path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_damage_to_any_byte_of_an_array_file_is_explained_in_one_line(tmp_path, save):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    with (path := tmp_path / "file").open("wb") as file:
        save(file, x)
    whole, refusals = path.read_bytes(), 0
    for place in range(len(whole)):
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]):
            path.write_bytes(damaged)
            try:
                arrays = read_array(path) if save is np.save else read_archive(path)
            except InputError as error:
                assert str(path) in str(error) and "\n" not in str(error)
                refusals += 1
            else:  # Only an archive has a checksum.
                assert save is np.save or all(np.array_equal(array, x) for array in arrays.values())
    assert refusals > len(whole)


def test_an_archives_checksum_is_compared_even_if_the_header_asks_for_less(tmp_path):
    np.savez(path := tmp_path / "x.npz", x=normal(9000))
    path.write_bytes(path.read_bytes().replace(b"(9000,)", b"(1000,)"))
    with pytest.raises(InputError, match="CRC"):
        read_archive(path)


@pytest.mark.parametrize(
    "line", ["run net.onnx -i x.npz -o kept", "compile net.onnx -o out --trace kept", "build --junit kept"]
)
def test_a_failed_write_leaves_the_earlier_file(tensorkiln, layers, monkeypatch, line):
    def fill_the_disk(descriptor):
        if Path(f"/proc/self/fd/{descriptor}").readlink().parent == Path.cwd():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    shutil.copy(layers, "net.onnx")
    np.savez("x.npz", x=normal(1, 32))
    Path("tensorkiln.toml").write_text('[[model]]\nsource = "absent.onnx"')
    Path("kept").write_text("earlier")
    monkeypatch.setattr(os, "fsync", fill_the_disk)
    status, _, err = tensorkiln(line)
    assert (status, err.splitlines()[-1]) == (1, "error: cannot write kept: No space left on device")
    assert Path("kept").read_text() == "earlier" and not [*Path().glob(".tensorkiln-*")]


def test_a_bundles_own_files_are_not_overwritten_but_others_in_its_folder_may_be(tensorkiln, layers):
    np.savez("x.npz", x=normal(1, 32))
    assert tensorkiln(f"compile {layers} -o out").status == 0
    for line in ("run out -i x.npz -o out/layers.weights", f"compile {layers} -o out --trace out/manifest.json"):
        assert tensorkiln(line).status == 2
    for _ in range(2):
        assert tensorkiln("run out -i x.npz -o out/y.npz").status == 0
    assert list(np.load("out/y.npz")) == ["y", "z"]


@pytest.mark.parametrize("length", [0, 5])
def test_run_takes_a_state_pair(tensorkiln, decoder, length):
    np.savez("feed.npz", **(feed := {"x": normal(1, 128), "past": normal(length, 128)}))
    assert tensorkiln(f"run {decoder} --state past=present -i feed.npz -o y.npz").status == 0
    for got, expected in zip(np.load("y.npz").values(), onnxruntime_outputs(onnx.load(decoder), feed), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-4)


def test_verify_searches_a_model_with_a_state_pair(tensorkiln, decoder):
    outcome = tensorkiln(f"verify {decoder} --state past=present --against interpreter --tolerance 0 --json")
    assert json.loads(outcome.out)["first_difference"]["value"] == "key"


@pytest.mark.parametrize("command", ["verify", "bench"])
def test_generated_inputs_that_do_not_fit_are_blamed_and_given_ones_are_not(tensorkiln, command):
    onnx.save(parse("(float[n] x) => (float[m, 7] y) { y = Reshape(x, rows) }", rows=i64([-1, 7])), "net.onnx")
    status, _, err = tensorkiln(f"{command} net.onnx")
    assert status == 1 and all(part in err for part in ("cannot reshape", "'x': float32[128]", "--shape", "--input"))
    np.save("x.npy", normal(8))
    status, _, err = tensorkiln(f"{command} net.onnx -i x=x.npy")
    assert status == 1 and "cannot reshape" in err and "generated" not in err


def test_verify_takes_a_model_from_the_hub_with_its_external_data(tensorkiln, layers, monkeypatch):
    def download(spec):
        link = Path("snapshot", Path(spec).name)
        if not link.exists():
            link.symlink_to(Path("../blobs", link.name))
        return link

    Path("snapshot").mkdir()
    Path("blobs").mkdir()
    onnx.save(onnx.load(layers), "blobs/net.onnx", save_as_external_data=True, location="net.data")
    monkeypatch.setattr("tensorkiln.frontend.hub.fetch", download)
    outcome = tensorkiln("verify hf:org/repo/net.onnx --against onnxruntime")
    assert outcome.status == 0, outcome.err


@pytest.mark.slow
def test_verify_can_cut_a_quantised_model_short(tensorkiln):
    text = "(float[1, 32, 8, 8] x) => (float[1, 32, 4, 4] y) { a = Conv(x, w) b = Relu(a) y = Conv(b, v) }"
    onnx.save(parse(text, w=normal(32, 32, 3, 3), v=normal(32, 32, 3, 3, seed=1)), "net.onnx")
    np.savez("x.npz", x=normal(1, 32, 8, 8))
    assert tensorkiln("quantize net.onnx --calibration x.npz -o small.onnx").status == 0
    # ONNX Runtime's optimiser fails on a model that ends in a weight, as a trial of the search may.
    graph = onnx.load("small.onnx").graph
    stored = {tensor.name for tensor in graph.initializer}
    weight = next(node.output[0] for node in graph.node if node.input[0] in stored)
    outcome = tensorkiln(f"verify small.onnx --keep {weight}")
    assert outcome.status == 0, outcome.err
