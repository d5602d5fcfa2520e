"""The receptive field, and that tiles give the result of the whole picture."""

from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from images.pictures import PICTURE, by_hand, distance, files_in, filters, noise, read, save, scene
from models import f32, i64, parse
from tensorkiln import images
from tensorkiln.frontend.source import import_model
from tensorkiln.graph.types import Dimensions
from tensorkiln.images import tiles
from tensorkiln.images.field import Field, NotLocal, field_along

CONSTANTS = {
    "w": filters(3, 3),
    "wide": filters(12, 3),
    "deep": filters(12, 12),
    "narrow": filters(3, 12),
    "joined": filters(3, 6),
    "up": filters(3, 3, 4) * 4,
    "twice": f32([1, 1, 2, 2]),
    "margins": i64([0, 0, 2, 2, 0, 0, 3, 3]),
    "one": f32([1, 1, 1]),
    "zero": f32([0, 0, 0]),
    **{
        name: i64([number])
        for name, number in {"rows": 2, "five": 5, "back": -1, "end": 2**40, "start": -(2**40)}.items()
    },
}
SAME = "Conv<pads=[1,1,1,1]>"
HALVED = "Conv<pads=[1,1,1,1], strides=[2,2]>"


def model(body, signature=PICTURE):
    used = {name: data for name, data in CONSTANTS.items() if f" {name}," in body or f" {name})" in body}
    return parse(f"{signature.replace(' w]', ' width]')} {{ {body} }}", 19, **used)


def field_of_rows(body):
    graph = import_model(model(body), pixels=images.Pixels())
    return field_along(graph, 1, Dimensions(dict(zip(graph.dimensions, (1, 96, 16), strict=True))))


@pytest.mark.parametrize(
    ("body", "stride", "scale", "before", "after"),
    [
        ("y = Relu(x)", 1, 1, 0, 0),
        (f"a = {SAME}(x, w) b = Conv<pads=[4,4,4,4], dilations=[4,4]>(a, w) y = Add(b, x)", 1, 1, 5, 5),
        ("y = Conv(x, w)", 1, 1, 0, 0),
        (f"y = {HALVED}(x, w)", 2, Fraction(1, 2), 1, 0),
        (f"a = {SAME}(x, wide) y = DepthToSpace<blocksize=2>(a)", 1, 2, 2, 2),
        (f"a = SpaceToDepth<blocksize=2>(x) y = {SAME}(a, narrow)", 2, Fraction(1, 2), 1, 1),
        ("y = ConvTranspose<pads=[1,1,1,1], strides=[2,2]>(x, up)", 1, 2, 1, 1),
        ('y = Resize<mode="linear">(x, , twice)', 1, 2, 1, 1),
        ('y = Pad<mode="reflect">(x, margins)', 1, 1, 2, 3),
        ("y = AveragePool<kernel_shape=[5,5], pads=[2,2,2,2]>(x)", 1, 1, 2, 2),
        (f"a = Slice(x, five, end, rows) y = {SAME}(a, w)", 1, 1, 1, 1),
        ("y = Softmax<axis=1>(x)", 1, 1, 0, 0),
    ],
)
def test_the_field_follows_from_the_graph(body, stride, scale, before, after):
    assert field_of_rows(body) == Field(stride, scale, before, after)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = InstanceNormalization(x, one, zero)", "any distance apart"),
        ('y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, , twice)', "each position"),
        ('y = Pad<mode="wrap">(x, margins)', "wraps around"),
        ("y = Slice(x, back, start, rows, back)", "in order"),
        ("y = Transpose<perm=[0,1,3,2]>(x)", "not those of the picture"),
    ],
)
def test_a_graph_with_no_finite_field_says_why(body, reason):
    with pytest.raises(NotLocal, match=reason):
        field_of_rows(body)


def whole_and_tiled(tmp_path, network, pictures, tile, **settings):
    for number, pixels in enumerate(pictures):
        save(tmp_path / "in" / f"{number}.png", pixels)
    reports = [images.process(network, tmp_path / "in", tmp_path / str(n), tile=n, **settings) for n in (None, tile)]
    assert [(report.done, report.failures) for report in reports] == [(len(pictures), {})] * 2
    whole, tiled = ([read(tmp_path / str(n) / name) for name in files_in(tmp_path / "in")] for n in (None, tile))
    return whole, tiled, reports[1].notes


@pytest.mark.parametrize(
    "body",
    [
        'a = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, w) b = Conv(a, w) y = Resize<mode="linear">(b, , twice)',
        'a = Pad<mode="reflect">(x, margins) b = Conv<strides=[3,3]>(a, w) y = ConvTranspose<strides=[2,2]>(b, up)',
    ],
)
def test_with_strict_math_tiles_give_the_same_bytes(tmp_path, body):
    pictures = [noise(*size) for size in [(90, 131), (91, 130), (20, 101), (92, 33)]]
    whole, tiled, notes = whole_and_tiled(tmp_path, model(body), pictures, 32, strict_math=True)
    assert not notes
    for pixels, expected, result in zip(pictures, whole, tiled, strict=True):
        assert distance(result, expected) == 0
        assert distance(result, by_hand(model(body), pixels)) <= 1


def test_by_default_a_rare_pixel_may_round_the_other_way(tmp_path, monkeypatch):
    network = model(f"a = {SAME}(x, wide) b = {SAME}(a, deep) y = DepthToSpace<blocksize=2>(b)")
    (whole,), (tiled,), notes = whole_and_tiled(tmp_path, network, [noise(150, 170)], 50)
    assert distance(tiled, whole) <= 1
    assert np.mean(tiled != whole) < 0.001
    assert not notes

    shapes, run = [], images.engine.Engine._run
    monkeypatch.setattr(tiles, "EXACT_TILE_BYTES", 1 << 18)
    monkeypatch.setattr(images.engine.Engine, "_run", lambda self, x, out: shapes.append(x.shape) or run(self, x, out))
    images.process(network, tmp_path / "in", tmp_path / "bounded")
    assert distance(read(tmp_path / "bounded/0.png"), whole) <= 1
    assert max(height * width for _, height, width, _ in shapes) * 12 * 4 <= 1 << 18


def test_sizes_are_padded_to_what_the_model_accepts(tmp_path):
    network = model(
        f'a = {HALVED}(x, w) b = {HALVED}(a, w) c = Resize<mode="nearest">(b, , twice) '
        f'd = Resize<mode="nearest">(c, , twice) e = Concat<axis=1>(d, x) y = {SAME}(e, joined)'
    )
    pictures = [noise(*size) for size in [(64, 100), (81, 99), (1, 1), (3, 70)]]
    whole, tiled, notes = whole_and_tiled(tmp_path, network, pictures, 30, strict_math=True)
    assert not notes
    for pixels, expected, result in zip(pictures, whole, tiled, strict=True):
        height, width, _ = pixels.shape
        padded = np.pad(pixels, [(0, -height % 4), (0, -width % 4), (0, 0)], "edge")
        assert distance(expected, by_hand(network, padded)[:height, :width]) <= 1
        assert distance(result, expected) == 0

    report = images.process(
        network, tmp_path / "in", tmp_path / "small", pixels=images.Pixels(resize=40), max_pixels=10**4
    )
    assert report.failures == {"3.png": "resized, its 933x40 pixels are more than the limit of 10,000"}
    resized = np.asarray(Image.fromarray(pictures[0]).resize((62, 40), Image.Resampling.BILINEAR))
    expected = by_hand(network, np.pad(resized, [(0, 0), (0, 2), (0, 0)], "edge"))[:, :62]
    assert distance(read(tmp_path / "small/0.png"), expected) <= 1


def test_a_model_of_a_fixed_size_is_tiled_at_that_size(tmp_path):
    body = f"a = {SAME}(x, wide) y = DepthToSpace<blocksize=2>(a)"
    pictures = [noise(50, 61), noise(16, 24), noise(7, 40)]
    results, _, notes = whole_and_tiled(tmp_path, model(body, PICTURE.replace("h, w", "16, 24")), pictures, 16)
    assert not notes
    for pixels, result in zip(pictures, results, strict=True):
        padded = np.pad(pixels, [(0, max(16 - len(pixels), 0)), (0, 0), (0, 0)], "edge")
        assert distance(result, by_hand(model(body), padded)[: 2 * len(pixels)]) <= 1


def test_without_a_finite_field_tiles_are_blended_and_the_report_says_so(tmp_path):
    network = model("a = GlobalAveragePool(x) y = Mul(x, a)")
    (whole,), (tiled,), (note,) = whole_and_tiled(tmp_path, network, [scene(200, 300)], 128)
    assert distance(whole, by_hand(network, scene(200, 300))) <= 1
    assert "blended" in note
    assert "'a' may combine pixels" in note
    # The tiles' means differ by dozens of levels, and no seam shows that.
    assert distance(tiled, whole) > 40
    assert max(distance(tiled[1:], tiled[:-1]), distance(tiled[:, 1:], tiled[:, :-1])) < 12
