import inspect
from pathlib import Path

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.cli.build_file import COMPILE_OPTIONS, parse_memory, read_build_file
from tensorkiln.core.pixels import Pixels

SAMPLE = """version = 1
output = "../bundles"

[[model]]
name = "text-v2"
source = "models/text.onnx"
targets = ["host", "x86_64-linux:avx2"]
strict-math = true
memory = "1.5 GiB"
outputs = ["logits"]
state = "auto"
records = "records.jsonl"
shapes = { ids = ["batch", { name = "seq", max = 512 }], "mask.1" = "batch,seq:max=512", scale = [] }
constants = { rate = 16000, table = "table.npy" }

[[model]]
source = "hf:org/repo/onnx/small.onnx"
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_file_with_everything(tmp_path, encoding, newline):
    np.save(tmp_path / "table.npy", np.arange(3))
    (tmp_path / "list.toml").write_text(SAMPLE, encoding, newline=newline)
    build_file = read_build_file(tmp_path / "list.toml")
    assert build_file.output == tmp_path / "../bundles"
    assert [job.folder for job in build_file.jobs] == ["host/text-v2", "x86_64-linux-avx2/text-v2", "host/small"]
    text, _, small = build_file.jobs
    assert (text.source, small.source) == (str(tmp_path / "models/text.onnx"), "hf:org/repo/onnx/small.onnx")
    assert text.memory_cap == 3 << 29
    shape = ("batch", tk.Dim("seq", max=512))
    np.testing.assert_equal(
        text.options,
        {
            "strict_math": True,
            "outputs": ["logits"],
            "state": "auto",
            "records": tmp_path / "records.jsonl",
            "shapes": {"ids": shape, "mask.1": shape, "scale": ()},
            "constants": {"rate": 16000, "table": np.arange(3)},
        },
    )


@pytest.mark.parametrize(
    "keys",
    [
        "pixels = { range = [0, 255], mean = [1, 2, 3], bgr = true, resize = [64, 48], crop = 32 }",
        'range = "0:255"\nmean = [1, 2, 3]\nbgr = true\nresize = "64x48"\ncrop = 32',
    ],
)
def test_image_options_are_spelled_as_in_python_or_as_flags(tmp_path, keys):
    (tmp_path / "list.toml").write_text(MODEL + keys)
    expected = Pixels(range=(0, 255), mean=(1, 2, 3), bgr=True, resize=(64, 48), crop=32)
    assert read_build_file(tmp_path / "list.toml").jobs[0].options == {"pixels": expected}


def test_every_keyword_of_compile_that_is_data_is_a_key():
    others = {"source", "name", "target", "threads", "operators", "passes"}
    assert COMPILE_OPTIONS.keys() == inspect.signature(tk.compile).parameters.keys() - others


MODEL = '[[model]]\nsource = "a.onnx"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MODEL + "tragets = []", "model 1: unknown key 'tragets'; the nearest is 'targets'"),
        (MODEL + "name = 'a'\nstrictmath = true", "model 'a': unknown key 'strictmath'; the nearest is 'strict_math'"),
        (MODEL + "shape.x = [1]", "unknown key 'shape'; the nearest is 'shapes'"),
        (MODEL + "keep = ['y']", "unknown key 'keep'; write `outputs`"),
        (MODEL + "output = 'out'", "goes above the first"),
        ("[[models]]", "unknown key 'models'; the nearest is 'model'"),
        ("ouput = 'x'\n" + MODEL, "unknown key 'ouput'; the nearest is 'output'"),
        ("targets = []\n" + MODEL, "'targets' belongs in a [[model]] table"),
        ("version = 2\nnovelty = 1", "reads version 1, not 2; upgrade it"),
        ("[model]\nsource = 'a.onnx'", "double brackets"),
        ("[[model]]\nname = 'a'", "'source' is missing"),
        ("[[model]]\nsource = a.onnx", "line 2"),
        ('[[model]]\nsource = "models\\net.onnx"', "a backslash starts an escape"),
        (MODEL + "targets = ['x86_64-linux:axv2']", "the nearest is 'x86_64-linux:avx2'"),
        (MODEL + "targets = []", "the list is empty"),
        (MODEL + "strict_math = 'false'", "strict_math: expected true or false, got 'false'"),
        (MODEL + "strict_math = true\nstrict-math = true", "given twice"),
        (MODEL + "weights = 'in8'", "the nearest is 'int8'"),
        (MODEL + "shapes.x = [1.5]", "shapes: 'x': 1.5 is not a size"),
        (MODEL + "shapes.x = [-1]", "'-1' is not a size"),
        (MODEL + "shapes.x = [{name = 'n', maximum = 4}]", "the nearest is 'max'"),
        (MODEL + "shapes.input.1 = [1]", 'needs quotes: "input.1"'),
        (MODEL + "constants.k = 'gone.npy'", "gone.npy"),
        (MODEL + "pixels.means = 1", "pixels: unknown key 'means'; the nearest is 'mean'"),
        (MODEL + "mean = [1, 2]", "mean must be one number or three"),
        (MODEL + "memory = 'lots'", "memory: 'lots' is not an amount"),
        (MODEL + "name = '../a'", "cannot name a folder"),
        (MODEL + MODEL + "name = 'A'", "an earlier job also writes host/A"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    (tmp_path / "list.toml").write_text(text)
    with pytest.raises(tk.InputError) as error:
        read_build_file(tmp_path / "list.toml")
    assert str(error.value).startswith(str(tmp_path / "list.toml")) and message in str(error.value)


def test_amounts_of_memory():
    texts = ["8G", "8 gb", "512MiB", "1.5e9", 4096]
    assert list(map(parse_memory, texts)) == [8 * 10**9, 8 * 10**9, 512 << 20, 15 * 10**8, 4096]


def test_wrong_usage_builds_nothing(project):
    assert project.build("--memory", "much").status == 2
    missing = project.build("other.toml")
    assert missing.status == 1 and "cannot read other.toml" in missing.err
    assert not Path("out").exists()
