"""The forms that calibration data takes, and what is said of bad data."""

from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper
from PIL import Image

from models import normal, parse
from tensorkiln.core.errors import InputError
from tensorkiln.runtime.manifest import Tensor
from tensorkiln.tools.quantize.samples import DataFile, Samples


def convolution(shape="n,3,8,8"):
    return parse(f"(float[{shape}] x) => (float[?,?,?,?] y) {{ y = Conv(x, w) }}", w=normal(2, 3, 1, 1))


def samples(shapes, *files):
    inputs = [Tensor(name, np.dtype(np.float32), shape) for name, shape in shapes.items()]
    return Samples(inputs, [DataFile(Path("file"), file.copy, len(files) > 1) for file in files])


def input_range(model):
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    return [float(stored["x_scale"] * (level - int(stored["x_zero_point"]))) for level in (0, 255)]


@pytest.mark.parametrize(
    ("declared", "given", "rows"),
    [
        (("n", 2), [(3, 2)], [[0], [1], [2]]),
        ((1, 2), [(2, 1, 2)], [[0], [1]]),
        (("n", 2), [(2, 2, 2)], [[0, 1], [2, 3]]),
        ((2, 2), [(4, 2)], [[0, 1], [2, 3]]),
        ((3, 2), [(5, 2)], [[0, 1, 2], [3, 4, 3]]),
        ((2, 2), [(2,), (1, 2), (2, 2)], [[0, 1], [2, 3]]),
        ((2,), [(2, 2)], [[0], [1]]),
    ],
)
def test_samples_are_cut_into_runs(declared, given, rows):
    numbers = iter(range(100))
    files = [{"x": np.fromiter(numbers, np.float32, np.prod(shape)).reshape(shape)} for shape in given]
    feeds = [feed["x"] for feed in samples({"x": declared}, *files)]
    assert [(x.ravel()[::2] // 2).tolist() for x in feeds] == rows
    assert {x.ndim for x in feeds} == {len(declared)}


def test_several_inputs_go_together_and_only_sizes_that_vary_stay_symbolic():
    shapes = {"x": ("batch", "length"), "state": (2, "batch", 4), "rate": ()}
    files = [{"x": normal(3, length), "state": normal(2, 3, 4), "rate": np.float32(8)} for length in (5, 6)]
    data = samples(shapes, *files)
    assert (len(data), data.shapes) == (6, {"x": (1, "length"), "state": (2, 1, 4), "rate": ()})
    np.testing.assert_array_equal(list(data)[4]["state"], files[1]["state"][:, 1:2])


@pytest.mark.parametrize(
    ("y", "message"), [(normal(4, 5), "different numbers of samples"), (normal(3, 6), "with length=5 as in input 'x'")]
)
def test_inputs_that_disagree_are_refused(y, message):
    with pytest.raises(InputError, match=message):
        samples(dict.fromkeys("xy", ("n", "length")), {"x": normal(3, 5), "y": y})


def with_one(value):
    x = normal(4, 3, 8, 8)
    x[2, 1, 0, 5] = value
    return {"x": x}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({}, "data.npz: it holds no arrays"),
        ({"x": normal(0, 3, 8, 8)}, "'x' is float32[0, 3, 8, 8], which is empty"),
        ({"x": normal(4, 8, 8, 3)}, "so N samples are float32[N, 3, 8, 8] or float32[N, n, 3, 8, 8]"),
        ({"x": normal(3, 8, 8)}, "'x' is float32[3, 8, 8], but the input is float32[n, 3, 8, 8]"),
        ({"x": np.ones((4, 3, 8, 8))}, "is float64[4, 3, 8, 8], but the input is float32[n, 3, 8, 8]; save it as"),
        ({"x": np.array([None])}, "is not an .npz file of numbers"),
        ({"image": normal(4, 3, 8, 8)}, "unknown input 'image', missing input 'x'"),
        (with_one(np.nan), "data.npz: 'x' holds NaN at [2, 1, 0, 5]"),
        (with_one(-np.inf), "'x' holds infinity at [2, 1, 0, 5]"),
        ("absent.npz", "cannot read absent.npz"),
        ("model.onnx", "model.onnx is not an .npz file"),
        (".", "holds no images and no .npy or .npz files"),
    ],
)
def test_bad_data_is_named(quantize, data, message):
    quantize(convolution(), data).fails_with(message)


def test_a_folder_of_arrays_may_mix_sizes(quantize):
    Path("data/inner").mkdir(parents=True)
    np.save("data/a.npy", np.full((3, 4, 4), -1, np.float32))
    np.savez("data/inner/b.npz", x=np.full((2, 3, 6, 5), 4, np.float32))
    Path("data/._a.npy").write_text("attributes")
    outcome = quantize(convolution("n,3,h,w"), "data", "--method minmax --json")
    assert (outcome.report["runs"], input_range(outcome.model)) == (3, pytest.approx([-1, 4]))


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        ("n,3,8,8", "", [0, 0.8]),
        ("2,3,8,8", "--range 0:255 --mean 255,0,0 --std 2 --resize 10", [-102, 102]),
        ("1,3,h,w", "--range 0:255 --mean 255,0,0 --bgr", [-51, 102]),
    ],
)
def test_a_folder_of_images_is_prepared_as_the_options_say(quantize, shape, options, expected):
    Path("data").mkdir()
    Path("data/labels.txt").write_text("blue")
    for name, size in (("a.png", (20, 14)), ("b.BMP", (9, 30))):
        Image.new("RGB", size, (51, 102, 204)).save(f"data/{name}")
    assert input_range(quantize(convolution(shape), "data", f"--method minmax {options}").model) == pytest.approx(
        expected, rel=0.005
    )


def test_a_damaged_image_is_named(quantize):
    Path("data").mkdir()
    Path("data/a.png").write_text("not a picture")
    quantize(convolution(), "data").fails_with("data/a.png: it is damaged")


@pytest.mark.parametrize(
    ("options", "message"), [("--mean 0.5", "need a folder of images"), ("--max-error inf", "expected a number")]
)
def test_misused_options_are_refused(quantize, options, message):
    quantize(convolution(), {"x": normal(1, 3, 8, 8)}, options).fails_with(message, status=2)
