"""Pre- and postprocessing inside the model."""

import numpy as np
import pytest
from PIL import Image

import tensorkiln as tk
from images.pictures import PICTURE, classifier, distance, filters, noise
from models import f32, load, onnxruntime_outputs, parse
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import optimize
from tensorkiln.core.progress import Progress
from tensorkiln.images import Pixels

SAME = parse(PICTURE + "{ y = Identity(x) }")
NORMALISED = Pixels(range=(-1, 1), mean=(0.1, 0.2, 0.3), std=(0.5, 0.6, 0.7), bgr=True)


def two_layers():
    layers = "{ a = Conv<pads=[1,1,1,1]>(x, first) b = Relu(a) y = Conv<pads=[1,1,1,1]>(b, second) }"
    return parse(PICTURE + layers, first=filters(4, 3), second=16 * filters(3, 4) - 0.4)


def test_colour_order_normalisation_and_clamping_agree_with_numpy():
    pixels, mean, std = noise(19, 37), f32(NORMALISED.mean), f32(NORMALISED.std)
    x = (pixels[..., ::-1] / np.float32(127.5) - 1 - mean) / std
    (y,) = onnxruntime_outputs(two_layers(), {"x": x.transpose(2, 0, 1)[None]})
    expected = np.rint((y[0].transpose(1, 2, 0) * std + mean + 1) * 127.5).clip(0, 255)[..., ::-1]
    result = tk.compile(two_layers(), pixels=NORMALISED)(pixels[None])[0]
    assert (result.dtype, result.min(), result.max()) == (np.uint8, 0, 255)
    assert distance(result, expected) <= 1
    assert np.mean(result != expected) < 0.002


def test_the_processing_needs_no_kernel_of_its_own():
    groups = optimize(two_layers(), Options(pixels=NORMALISED), Progress()).groups
    assert [group.anchor.op.name for group in groups] == ["conv", "conv"]


def test_one_library_resizes_and_crops_any_picture_like_pillow():
    model = tk.compile(SAME, pixels=Pixels(resize=24, crop=(20, 16)))
    for height, width in [(24, 24), (1, 1), (5, 9), (25, 31), (100, 37), (48, 96), (301, 5000)]:
        pixels = noise(height, width)
        rows, columns = (side * 24 // min(height, width) for side in (height, width))
        resized = np.asarray(Image.fromarray(pixels).resize((columns, rows), Image.Resampling.BILINEAR))
        expected = resized[(rows - 16) // 2 :, (columns - 20) // 2 :][:16, :20]
        assert distance(model(pixels[None])[0], expected) <= 1


def test_a_resize_to_a_width_and_a_height():
    pixels = noise(30, 17)
    expected = np.asarray(Image.fromarray(pixels).resize((25, 7), Image.Resampling.BILINEAR))
    assert distance(load(SAME, pixels=Pixels(resize=(25, 7)))({"x": pixels[None]})["y"][0], expected) <= 1


def test_a_crop_alone_copies_and_refuses_a_smaller_picture():
    run, pixels = load(SAME, pixels=Pixels(crop=4)), noise(9, 8)
    assert distance(run({"x": pixels[None]})["y"][0], pixels[2:6, 2:6]) == 0
    with pytest.raises(tk.InputError, match="smaller than the crop"):
        run({"x": pixels[None, :3]})


@pytest.mark.parametrize(
    ("type", "channels"),
    [
        ("float[n,h,w,3]", 3),
        ("float[n,1,h,w]", 1),
        ("float16[n,3,h,w]", 3),
        ("uint8[n,h,w,3]", 3),
        ("float[n,c,h,w]", 3),
    ],
)
def test_every_level_comes_back_whatever_the_layout(type, channels):
    pixels = np.arange(256 * channels).astype(np.uint8).reshape(1, 8, 32, channels)
    run = load(parse(f"({type} x) => ({type} y) {{ y = Identity(x) }}"), pixels=Pixels())
    np.testing.assert_array_equal(run({"x": pixels})["y"], pixels, strict=True)


def test_a_mask_has_the_range_but_no_mean_and_nan_is_black():
    model = parse("(float[n,3,h,w] x) => (float[n,h,w] y) { a = ReduceMax<axes=[1], keepdims=0>(x) y = Sqrt(a) }")
    pixels = np.array([0, 191, 255], np.uint8).repeat(3).reshape(1, 1, 3, 3)
    result = load(model, pixels=Pixels(mean=(0.5, 0.5, 0.5)))({"x": pixels})["y"]
    assert result.tolist() == [[[[0], [127], [180]]]]


def test_scores_stay_floats_and_a_fixed_size_implies_the_crop():
    pixels = np.zeros((1, 16, 64, 3), np.uint8)
    pixels[:, :, 16:48] = (255, 51, 0)
    np.testing.assert_allclose(load(classifier(), pixels=Pixels(resize=8))({"x": pixels})["y"], [[1, 0.2, 0]], 1e-6)


@pytest.mark.parametrize(
    "settings",
    [{"range": (1, 1)}, {"range": "01"}, {"mean": (1, 2)}, {"std": 0}, {"mean": np.nan}, {"resize": 0}, {"crop": 1.5}],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(tk.ModelError, match=f"^{next(iter(settings))} must be"):
        Pixels(**settings)


@pytest.mark.parametrize(
    ("model", "pixels", "message"),
    [
        (parse("(float[n, 5] x) => (float[n, 5] y) { y = Neg(x) }"), Pixels(), "no input is a picture"),
        (classifier(), Pixels(crop=(6, 4)), "takes 8x8 pixels, not 6x4"),
        (classifier("n, 1, 8, 8"), Pixels(mean=(1, 2, 3)), "one channel"),
        (SAME, {"bgr": True}, "must be a tensorkiln.images.Pixels"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(model, pixels, message):
    with pytest.raises(tk.ModelError, match=message):
        tk.compile(model, pixels=pixels)
