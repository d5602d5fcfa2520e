"""One folder of pictures as people have them, through a model that doubles each pixel."""

import io
import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageDraw, ImageOps

from images.pictures import distance, doubled, doubler, files_in, noise, read, save, scene
from models import parse
from tensorkiln import images
from tensorkiln.images.encoding import encode

RGB = Image.fromarray(scene())
GREY = RGB.convert("L")
ALPHA = np.repeat([[0] * 16 + [128] * 12 + [255] * 12], 24, axis=0).astype(np.uint8)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
LOSSY = 16
"""How far two rounds of JPEG or WebP move the scene. A wrong turn or colour moves it by over 100."""


def linear_grey_profile():
    tags = {b"wtpt": b"XYZ \0\0\0\0" + struct.pack(">3i", 63190, 65536, 54061), b"kTRC": b"curv" + bytes(16)}
    table = b"".join(name + struct.pack(">2I", 156 + 20 * n, 20) for n, name in enumerate(tags))
    header = struct.pack(">I4xI12s12x4s28x12s48x", 196, 0x02100000, b"mntrGRAYXYZ ", b"acsp", tags[b"wtpt"][8:])
    return header + struct.pack(">I", 2) + table + b"".join(tags.values())


def png_of_48_bits(levels):
    """Pillow reads these, but does not write them."""
    rows = b"".join(b"\0" + (row * np.uint16(257)).astype(">u2").tobytes() for row in levels)
    chunks = (
        b"IHDR" + struct.pack(">2I5B", *levels.shape[1::-1], 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(rows),
        b"IEND",
    )
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return {"exif": exif}


OPAQUE = {
    "grey.png": (GREY, {}),
    "grey.jpg": (GREY, {}),
    "bilevel.png": (GREY.convert("1"), {}),
    "palette.png": (RGB.quantize(64), {}),
    "palette.gif": (RGB.quantize(64), {}),
    "cmyk.jpg": (RGB.convert("CMYK"), {}),
    "cmyk.tif": (RGB.convert("CMYK"), {}),
    "progressive.jpg": (RGB, {"progressive": True}),
    "plain.webp": (RGB, {}),
    "plain.bmp": (RGB, {}),
    "UPPER.JPG": (RGB, {}),
    "really a png.jpg": (RGB, {"format": "PNG"}),
    "no extension": (RGB, {"format": "PNG"}),
    "stereo.jpg": (RGB, {"format": "MPO", "save_all": True, "append_images": [RGB]}),
    "été/写真/😀.png": (RGB, {}),
    os.fsdecode(b"latin-\xe9.png"): (RGB, {}),
    "a.png": (RGB, {}),
    "a.jpg": (ImageOps.flip(RGB), {}),
    "deep colour.png": (RGB, {}),
    "dot.png": (RGB.resize((1, 1)), {}),
    **{f"turned/{n}.jpg": (RGB, turned(n)) for n in range(1, 9)},
    **{f"turned/6.{extension}": (RGB, turned(6)) for extension in ("png", "webp", "tif")},
    **{f"profile.{extension}": (RGB, {"icc_profile": SRGB}) for extension in ("jpg", "png", "webp", "tif")},
}
TRANSPARENT = {
    **{f"alpha.{extension}": (Image.fromarray(np.dstack([RGB, ALPHA])), {}) for extension in ("png", "webp", "tif")},
    "grey alpha.png": (Image.fromarray(np.dstack([GREY, ALPHA])), {}),
    "keyed.png": (Image.fromarray(ALPHA).convert("P"), {"transparency": 0}),
    "keyed.gif": (Image.fromarray(ALPHA).convert("P"), {"transparency": 0}),
}
DEEP = dict.fromkeys(("deep.png", "deep.tif", "deep.pgm"), (np.asarray(GREY) * np.uint16(257), {}))
OTHERS = {
    "linear.png": (Image.new("L", (4, 4), 55), {"icc_profile": linear_grey_profile()}),
    "film.gif": (RGB, {"save_all": True, "append_images": [GREY]}),
}
GOOD = OPAQUE | TRANSPARENT | DEEP | OTHERS


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    source, output = tmp_path_factory.mktemp("in"), tmp_path_factory.mktemp("out")
    for name, (picture, settings) in GOOD.items():
        save(source / name, picture, **settings)
    (source / "deep colour.png").write_bytes(png_of_48_bits(scene()))
    save(source / "huge.png", scene(100, 101))
    save(source / "cut.jpg", noise(64, 64))
    os.truncate(source / "cut.jpg", 1500)
    for name, content in {"empty.png": b"", "notes.txt": b"P1 is a plan", "._a.jpg": b"\0\5\26\7"}.items():
        (source / name).write_bytes(content)
    os.mkfifo(source / "pipe")
    (source / "gone.png").symlink_to("nowhere")
    (source / "loop").symlink_to(".")
    return source, output, images.process(doubler(), source, output, max_pixels=10_000, quality=95)


def test_bad_files_are_named_strays_are_ignored_and_the_rest_finish(job):
    _, output, report = job
    assert list(report.failures) == ["cut.jpg", "empty.png", "gone.png", "huge.png"]
    assert "truncated" in report.failures["cut.jpg"]
    assert "101x100 pixels are more than the limit of 10,000" in report.failures["huge.png"]
    assert report.ignored == ["._a.jpg", "notes.txt", "pipe"]
    assert (report.done, files_in(output)) == (len(GOOD), sorted(GOOD))
    assert ["first frame" in note for note in report.notes] == [True]


@pytest.mark.parametrize("name", OPAQUE, ids=ascii)
def test_the_result_is_upright_in_the_same_format_and_with_the_same_profile(job, name):
    with Image.open(job[0] / name) as given, Image.open(job[1] / name) as result:
        assert result.format == given.format.replace("MPO", "JPEG")
        assert result.info.get("icc_profile") == given.info.get("icc_profile")
        assert result.getexif().get(0x0112, 1) == 1
        expected = doubled(np.asarray(ImageOps.exif_transpose(given).convert("RGB")))
        assert distance(np.asarray(result.convert("RGB")), expected) <= LOSSY * (result.format in ("JPEG", "WEBP"))


@pytest.mark.parametrize("name", TRANSPARENT)
def test_alpha_is_kept(job, name):
    expected, result = doubled(read(job[0] / name, "RGBA")), read(job[1] / name, "RGBA")
    away_from_edges = [4, 20, 44, 70]
    assert distance(result[:, away_from_edges, 3], expected[:, away_from_edges, 3]) == 0
    assert distance(result[:, 40:, :3], expected[:, 40:, :3]) <= LOSSY * name.endswith("webp")


@pytest.mark.parametrize("name", DEEP)
def test_sixteen_bits_are_scaled_and_not_clipped(job, name):
    assert distance(read(job[1] / name, "L"), doubled(np.asarray(GREY))) == 0


def test_a_profile_that_cannot_describe_rgb_is_applied(job):
    with Image.open(job[1] / "linear.png") as result:
        assert result.info["icc_profile"][16:20] == b"RGB "
        assert distance(np.asarray(result), np.full((8, 8, 3), 128)) <= 1


def test_a_one_channel_model_makes_grey_pictures_and_alpha_follows_the_crop(tmp_path):
    model = parse("(float[n, h, w, 1] x) => (float[n, h, w, 1] y) { y = Identity(x) }")
    save(tmp_path / "in.png", np.dstack([RGB, ALPHA]), icc_profile=SRGB)
    images.process(model, tmp_path / "in.png", tmp_path / "out.png", pixels=images.Pixels(crop=20))
    assert distance(read(tmp_path / "out.png"), np.dstack([GREY, ALPHA])[2:22, 10:30]) == 0


def test_jpeg_gets_a_white_background(job, tmp_path):
    images.process(doubler(), job[0] / "alpha.png", tmp_path / "flat.jpg")
    assert read(tmp_path / "flat.jpg")[:, :16].min() >= 250


def test_the_quick_png_setting_is_not_used_where_it_would_bloat_the_file():
    page = Image.new("RGB", (400, 300), "white")
    ImageDraw.Draw(page).text((0, 0), ("the same words again " * 5 + "\n") * 22, "black")
    for picture in (page, Image.fromarray(scene(300, 400) // 2 + noise(300, 400) // 32)):
        ours, usual = io.BytesIO(), io.BytesIO()
        picture.save(usual, "PNG")
        encode(picture, None, None, ours, "PNG", None)
        assert ours.tell() <= 1.2 * usual.tell()
