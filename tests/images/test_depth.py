"""TIFFs whose samples are not plain bytes."""

import struct
import zlib

import numpy as np
import pytest

from tensorkiln import InputError
from tensorkiln.images.decoding import decode

LEVELS = [0, 51, 102, 153, 204, 255]
RAMP = np.linspace(0, 1, 6)


def levels_in_tiff(folder, samples, dtype, *, inverted=False, deflated=False, planar=False, channels=1):
    """Writes one row by hand, since Pillow writes few of these kinds, and decodes it."""
    dtype = np.dtype(dtype)
    order = ">" if dtype.byteorder == ">" else "<"
    row = np.asarray(samples if dtype.kind == "f" else np.rint(samples)).repeat(channels).astype(dtype).tobytes()
    strip = zlib.compress(row) if deflated else row
    tags = {
        256: len(samples),
        257: 1,
        258: 8 * dtype.itemsize,
        259: 8 if deflated else 1,
        262: 2 if channels == 3 else int(not inverted),
        273: 200,
        277: channels,
        278: 1,
        279: len(strip),
        284: 1 + planar,
        339: 1 + "uif".index(dtype.kind),
    }
    header = (b"MM" if order == ">" else b"II") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    entries = b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    (path := folder / "picture.tif").write_bytes((header + entries).ljust(200, b"\0") + strip)
    return np.asarray(decode(path, 1).colour)[0].tolist()


@pytest.mark.parametrize("deflated", [False, True])
@pytest.mark.parametrize(
    ("dtype", "white"),
    [
        *((dtype, white) for dtype in ("<f4", ">f4") for white in (1, 1.002, 255, 255.4, 65535)),
        *((dtype, white) for dtype in ("<i4", ">i4") for white in (255, 65535, 2**31 - 1)),
        *(("<u4", white) for white in (255, 65535, 2**32 - 1)),
        *(("<u2", 65535), (">u2", 65535), ("<i2", 32767), (">i2", 32767)),
    ],
)
def test_a_ramp_runs_from_black_to_white(tmp_path, dtype, white, deflated):
    assert levels_in_tiff(tmp_path, RAMP * white, dtype, deflated=deflated) == LEVELS


@pytest.mark.parametrize(("dtype", "black"), [("u1", 255), ("<u2", 65535), ("<f4", 1), (">f4", 1)])
def test_white_may_be_zero(tmp_path, dtype, black):
    assert levels_in_tiff(tmp_path, (1 - RAMP) * black, dtype, inverted=True) == LEVELS


def test_floats_that_are_no_levels_do_not_change_the_scale(tmp_path):
    assert levels_in_tiff(tmp_path, [np.nan, -np.inf, -0.1, 0.2, 1.2, np.inf], "f4") == [0, 0, 0, 51, 255, 255]


@pytest.mark.parametrize(
    ("samples", "dtype", "form", "cause"),
    [
        ([-1, 1], "f4", {}, "from -1 to 1"),
        ([0, 4], "f4", {}, "from 0 to 4"),
        ([-9999, 200], "f4", {}, "from -9999 to 200"),
        ([-100, 100], "i1", {}, "from -100 to 100"),
        ([0, 100_000], "u4", {}, "from 0 to 100000"),
        (RAMP, "f8", {}, "1-channel TIFF of 64-bit float"),
        (RAMP, "f4", {"channels": 3}, "3-channel TIFF of 32-bit float"),
        (RAMP, ">f4", {"planar": True}, "in separate planes"),
    ],
)
def test_what_would_be_a_guess_is_refused_with_its_cause(tmp_path, samples, dtype, form, cause):
    with pytest.raises(InputError, match=cause):
        levels_in_tiff(tmp_path, samples, dtype, **form)
