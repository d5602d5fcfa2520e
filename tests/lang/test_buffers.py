"""Padded rows, and the plain C function for other targets."""

import re
import subprocess
import tracemalloc

import numpy as np
import pytest

import tensorkiln as tk
from kernel.direct_calls import CANARY, guarded
from lang.definitions import blur
from tensorkiln import lang


@lang.operator
def mix(image):
    edge = lang.extend(image, "edge")
    return lang.stage(lambda i, j, k: edge[i, j - 1, k] + 2 * edge[i + 1, j, k])


def mixed(image):
    edge = np.pad(image, ((0, 1), (1, 0), (0, 0)), "edge")
    return edge[:-1, :-1] + 2 * edge[1:, 1:]


def padded(shape, axis, gap):
    """A view whose last row ends at a page that faults, and all the memory that it lies in."""
    row = int(np.prod(shape[axis + 1 :]))
    memory, _ = guarded(int(np.prod(shape[: axis + 1])) * (row + gap) - gap, np.uint8)
    strides = (
        np.empty((*shape[: axis + 1], row + gap), np.uint8).strides[:-1] + np.empty(shape, "u1").strides[axis + 1 :]
    )
    return np.lib.stride_tricks.as_strided(memory, shape, strides), memory


@pytest.mark.parametrize(("shape", "axis"), [((300, 131, 3), 0), ((3, 300, 131), 1)])
def test_padded_rows_are_read_and_written_in_place(shape, axis):
    (image, _), (out, memory) = padded(shape, axis, 7), padded(shape, axis, 20)
    image[:] = np.random.default_rng(0).integers(0, 256, shape)
    mix(image, out=out)
    tracemalloc.start()
    mix(image, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < image.size / 4
    np.testing.assert_array_equal(out, mixed(image))
    out[:] = CANARY
    assert (memory == CANARY).all()
    with pytest.raises(tk.InputError, match="out must be"):
        mix(image, out=padded((shape[0], shape[1] + 1, shape[2]), axis, 20)[0])


def test_a_crop_may_be_its_own_result():
    frame = np.random.default_rng(0).random((90, 120), np.float32)
    expected = frame.copy()
    expected[5:85, 10:100] = blur(frame[5:85, 10:100].copy())
    blur(frame[5:85, 10:100], out=frame[5:85, 10:100])
    np.testing.assert_array_equal(frame, expected)


PADDED = blur.bind(lang.Input(("h", "w"), row_stride="pitch"), out=lang.Input(("h", "w"), row_stride="out_pitch"))
MAIN = """
    #include <stdlib.h>
    #include "smooth.h"
    int main(void) {
        float in[3 * 50], out[3 * 41] = {0};
        for (int n = 0; n < 3 * 50; n++) in[n] = n % 50 < 40 ? 9 * (n % 50) : 1e9f;
        smooth(in, out, 3, 50, 40, 41, malloc(smooth_workspace_size(3, 50, 40, 41)));
        if (smooth_workspace_size(3, 39, 40, 41) != -1) return 1;
        return out[41 + 20] != 180 || out[41 + 39] != 348 || out[41 + 40] != 0;
    }"""


@pytest.mark.parametrize(
    ("target", "files"), [("portable", ["smooth.c"]), ("x86_64-linux", ["libsmooth.a"]), ("host", ["libsmooth.a"])]
)
def test_a_saved_kernel_is_called_from_c(tmp_path, target, files):
    kernel = PADDED.kernel("smooth", target=target)
    kernel.save(tmp_path)
    assert re.findall(r"dimension\d: (\w+)", kernel.header) == ["h", "pitch", "w", "out_pitch"]
    assert bool(kernel.address) == (target == "host")
    (tmp_path / "main.c").write_text(MAIN)
    subprocess.run(["gcc", "-O1", "main.c", *files, "-o", "main"], cwd=tmp_path, check=True)
    subprocess.run([tmp_path / "main"], check=True)


def test_a_library_takes_the_sizes_that_padded_rows_hide_from_an_empty_input():
    model, frame = (
        tk.compile(blur.bind(lang.Input(("h", "w"), row_stride=64))),
        np.arange(192, dtype="f").reshape(3, 64),
    )
    got = model.run({"image": frame, "image_shape": np.empty((0, 3, 50, 64), np.uint8)})["output"]
    np.testing.assert_array_equal(got, blur(frame[:, :50]))


def test_what_has_no_plain_function_or_rows_is_refused():
    with pytest.raises(tk.UnsupportedError, match="a plain C function runs on a CPU"):
        PADDED.kernel(target="cuda")
    with pytest.raises(tk.ModelError, match="row_axis of image must be one of its axes before the last"):
        blur.bind(lang.Input((4, 4), row_stride=8, row_axis=1))
    with pytest.raises(tk.ModelError, match="row stride of image must be at least the length of a row, 4"):
        blur.bind(lang.Input((4, 4), row_stride=3)).kernel()
