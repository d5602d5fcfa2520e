"""Mistakes that every command treats alike."""

import io
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tensorkiln.cli.display import format_table


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run net.onnx -i x.npz -o net.onnx", "is an input"),
        ("run net.onnx -i x.npz -o ./x.npz", "is an input"),
        ("profile net.onnx --html net.onnx", "is an input"),
        ("compile net.onnx -o out --trace net.onnx", "is an input"),
        ("build net.onnx --junit net.onnx", "is an input"),
        ("run net.onnx -i x.npz -o link.npz", "is an input"),
        ("run apart.onnx -i x.npz -o apart.data", "is an input"),
        ("run net.onnx --constant x=x.npy -o x.npy", "is an input"),
        ("run net.onnx -i x.npz --records results.jsonl -o results.jsonl", "is an input"),
        ("compile apart.onnx -o out --trace apart.data", "is an input"),
        ("profile net.onnx --constant x=x.npy --trace x.npy", "is an input"),
        ("verify net.onnx -i reference.npz --dump-tensors .", "is an input"),
        ("images net.onnx . -o results.jsonl --labels results.jsonl", "is an input"),
        ("images net.onnx pictures -o . --labels results.jsonl", "is an input"),
        ("images apart.onnx . -o apart.data", "is an input"),
        ("images net.onnx . --constant x=x.npy -o x.npy", "is an input"),
        *((f"build --junit {file}", "is an input") for file in ("apart.onnx", "apart.data", "x.npy", "results.jsonl")),
        ("profile net.onnx --html report --trace ./report", "another output"),
        ("compile net.onnx -o out --trace out", "another output"),
        ("run net.onnx -i x.npz -o absent/y.npz", "no folder absent"),
        ("quantize net.onnx --calibration x.npz -o x.npz/small.onnx", "no folder x.npz"),
        ("build --junit .", "is a folder"),
        ("run net.onnx -i x=x.npz", "as in --input x.npz"),
        ("compile net.onnx -o out --dump out/dump", "outside the bundle"),
        ("compile net.onnx -o out --name 1st", "no digit first"),
        ("compile net.onnx -o out --target x86", "x86_64-linux"),
        ("bench net.onnx --target x86 --via env", "x86_64-linux"),
        ("profile .", "cannot use a bundle"),
    ],
)
def test_wrong_usage_changes_nothing(tensorkiln, layers, line, message):
    shutil.copy(layers, "net.onnx")
    np.savez("x.npz", x=np.zeros((1, 32), np.float32))
    shutil.copy("x.npz", "reference.npz")
    Path("link.npz").symlink_to("x.npz")
    np.save("x.npy", np.zeros((1, 32), np.float32))
    onnx.save(onnx.load(layers), "apart.onnx", save_as_external_data=True, location="apart.data")
    Path("results.jsonl").write_text("\n")
    Path("tensorkiln.toml").write_text('[[model]]\nsource="apart.onnx"\nrecords="results.jsonl"\nconstants.x="x.npy"')
    before = {file: file.read_bytes() for file in Path().iterdir()}
    status, _, err = tensorkiln(line)
    assert status == 2 and message in err
    assert {file: file.read_bytes() for file in Path().iterdir()} == before


def test_a_system_error_names_its_file(tensorkiln, layers):
    assert tensorkiln(f"images {layers} . -o out --labels absent").err == "error: absent: No such file or directory\n"


def test_a_report_survives_a_name_that_stdout_cannot_encode(tensorkiln, layers, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii", write_through=True))
    assert tensorkiln(f"compile {layers} -o größe").status == 0
    assert rb"gr\xf6\xdfe" in written.getvalue()


def test_wide_characters_take_two_columns():
    assert list(format_table([("入力", "1"), ("x", "22")])) == ["入力   1", "x     22"]
