"""What image code is made of, under the automatic schedule with guarded buffers: narrow integers, tables and sums."""

import re

import numpy as np
import pytest

from compiler.targets.runners import tool
from kernel.shared_library import PendingKernel, build_together
from lang.nests import automatic_family, loop_nests
from tensorkiln import lang
from tensorkiln.core.dtypes import U8
from tensorkiln.core.symbolic import symbol
from tensorkiln.core.target import SSE2, host
from tensorkiln.graph.types import TensorType
from tensorkiln.schedules.cpu.strips import Grouping

RNG = np.random.default_rng(0)
HEIGHT, WIDTH, ENTRIES = (symbol(name, 0, 5000, 256) for name in ("height", "width", "entries"))


def halved(image, _):
    def pixel(y, x, c):
        return ((lang.sum(lambda j, i: image[2 * y + j, 2 * x + i, c].astype("uint16"), (2, 2)) + 2) // 4).astype("u1")

    return lang.stage(pixel, shape=(image.shape[0] // 2, image.shape[1] // 2, 3))


def halved_in_numpy(image, _):
    even = image[: image.shape[0] // 2 * 2, : image.shape[1] // 2 * 2].astype(np.uint16)
    return (even[::2, ::2] + even[1::2, ::2] + even[::2, 1::2] + even[1::2, 1::2] + 2) // 4


def filtered(image, taps):
    edge = lang.extend(image, "constant")
    return lang.stage(
        lambda y, x, c: lang.sum(lambda k: taps[k].astype("int32") * edge[y, x + k, c]), shape=image.shape
    )


def filtered_in_numpy(image, taps):
    edge = np.pad(image, ((0, 0), (0, len(taps)), (0, 0))).astype(np.int32)
    return sum((tap * edge[:, k:][:, : image.shape[1]] for k, tap in enumerate(taps)), np.zeros(image.shape, np.int32))


def looked_up(image, table):
    return lang.stage(lambda y, x, c: table[image[y, x, c]])


def looked_up_in_numpy(image, table):
    return table.take(image, mode="clip") if len(table) else np.zeros_like(image)


def counted(image, _):
    return lang.stage(
        lambda c, level: lang.sum(lambda y, x: image[y, x, c].astype("int32") - 9 == level), shape=(3, 99)
    )


def counted_in_numpy(image, _):
    return np.stack([np.bincount(image[..., c].ravel(), minlength=256)[9:108] for c in range(3)])


def resized(image, _):
    """Each column has its own place and its own weights."""
    first = lang.stage(lambda x: (x * 0.75).astype("int32"), shape=image.shape[1:2])
    weights = lang.stage(lambda x, k: ((x * x + k) % 7).astype("int32"), shape=(image.shape[1], 5))
    return lang.stage(lambda y, x, c: lang.sum(lambda k: weights[x, k] * image[y, first[x] + k, c]))


def resized_in_numpy(image, _):
    x = np.arange(image.shape[1])
    return sum(((x * x + k) % 7)[:, None] * image.take(3 * x // 4 + k, 1, mode="clip") for k in range(5))


def matched(image, _):
    """A search, whose total of weights is the same for all channels."""
    edge = lang.extend(image, "edge")
    error = lang.stage(lambda j, i, y, x: edge[y, x, 0].astype("int32") ^ edge[y + j - 1, x + i - 1, 1])
    down = lang.stage(lambda j, i, y, x: sum(error[j, i, y + k, x] for k in (-1, 0, 1)))
    weight = lang.stage(lambda j, i, y, x: sum(down[j, i, y, x + k] for k in (-1, 0, 1)))

    def pixel(y, x, c):
        total = lang.sum(lambda j, i: weight[j, i, y, x] * edge[y + j - 1, x + i - 1, c], (3, 4))
        return total - lang.sum(lambda j, i: weight[j, i, y, x], (3, 4))

    return lang.stage(pixel, shape=image.shape)


def matched_in_numpy(image, _):
    edge = np.pad(image, ((3, 3), (3, 3), (0, 0)), "edge").astype(np.int32)

    def moved(j, i):
        return edge[3 + j :, 3 + i :][: image.shape[0], : image.shape[1]]

    def weight(j, i):
        return sum(moved(v - 1, u - 1)[..., :1] ^ moved(v + j - 2, u + i - 2)[..., 1:2] for v, u in np.ndindex(3, 3))

    return sum(weight(j, i) * (moved(j - 1, i - 1) - 1) for j, i in np.ndindex(3, 4))


def through_planes(image, _):
    planes = lang.stage(lambda c, y, x: image[y, x, c] // 3 + image[y, x, 1] // 2)
    return lang.stage(lambda y, x, c: planes[2 - c, y, x] ^ planes[c, y, image.shape[1] - 1 - x], shape=image.shape)


def through_planes_in_numpy(image, _):
    mixed = image // 3 + image[..., 1:2] // 2
    return mixed[..., ::-1] ^ mixed[:, ::-1]


CASES = {
    resized: resized_in_numpy,
    matched: matched_in_numpy,
    through_planes: through_planes_in_numpy,
    (lambda a, _: lang.stage(lambda c, y, x: a[y, x, c] + a[y, x, 0])): lambda a, _: np.moveaxis(a + a[..., :1], 2, 0),
    (lambda a, _: lang.stage(lambda c: lang.sum(lambda y, x: a[y, x, c].astype("int32")))): lambda a, _: a.sum((0, 1)),
    halved: halved_in_numpy,
    filtered: filtered_in_numpy,
    looked_up: looked_up_in_numpy,
    (lambda a, b: lang.stage(lambda y, x, c: b[a[y, x, c]] * 3)): lambda a, b: looked_up_in_numpy(a, b) * 3,
    counted: counted_in_numpy,
}


@pytest.mark.parametrize("target", [host(), SSE2], ids=["host", "sse2"])
def test_interleaved_pixels(target):
    types, kernels = [TensorType(U8, (HEIGHT, WIDTH, 3)), TensorType(U8, (ENTRIES,))], []
    for definition, expected in CASES.items():
        algorithm = lang.operator(definition)._definition.trace(types, {})
        kernels.append((algorithm, PendingKernel(automatic_family(algorithm, target).schedule(Grouping())), expected))
    build_together([kernel for _, kernel, _ in kernels], target)
    for height, width, entries in ((2, 2, 1), (3, 128, 0), (5, 131, 200), (37, 301, 7)):
        arrays = [RNG.integers(0, 256, shape, np.uint8) for shape in ((height, width, 3), entries)]
        for algorithm, kernel, expected in kernels:
            sizes = {HEIGHT: height, WIDTH: width, ENTRIES: entries}
            got = kernel(dict(zip(algorithm.parameters, arrays, strict=True)), sizes)
            np.testing.assert_array_equal(got, expected(*arrays), err_msg=f"{expected} at {sizes}")


def test_a_search_computes_its_stages_for_one_offset_at_a_time():
    nests = loop_nests(lang.operator(matched).bind(lang.Input(("h", "w", 3), "uint8"), lang.Input((1,))))
    assert re.search(r"for \S+\.j < 3:\s+for \S+\.i < 4:\s+(scope:\s+)?allocate", nests)


def test_planes_that_become_a_pixels_channels_are_specialised_on():
    seen = []

    @lang.operator
    def interleaved(planes):
        seen.append(planes.shape[0])
        return lang.stage(lambda y, x, c: planes[c, y, x])

    for shape in ((3, 5, 131), (4, 2, 64), (9, 2, 64)):
        planes = RNG.integers(0, 256, shape, np.uint8)
        np.testing.assert_array_equal(interleaved(planes), np.moveaxis(planes, 0, 2))
    assert {size for size in seen if isinstance(size, int)} == {3, 4}


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32", "int64"])
def test_shifts_by_a_computed_count(dtype):
    def formulas(a, count, i):
        return a << count, a >> count, 3 << count, a >> 2 * (i % 4), a << i

    @lang.operator
    def each(a, counts):
        def element(n, i):
            shifted = formulas(a[i], counts[i], i)
            assert {value.dtype for value in shifted} == {np.dtype(dtype)}
            return sum(lang.select(n == number, value, 0) for number, value in enumerate(shifted))

        return lang.stage(element, shape=(5, *a.shape))

    a, counts = RNG.integers(-(2**62), 2**62, 100).astype(dtype), np.arange(-10, 90).astype(dtype)
    np.testing.assert_array_equal(each(a, counts), formulas(a, counts, np.arange(100, dtype=dtype)))


def test_a_sum_by_key_is_one_pass():
    nests = loop_nests(lang.operator(counted).bind(lang.Input((480, 640, 3), "uint8"), lang.Input((1,))))
    assert "update0" in nests and "eq(" not in nests


def test_the_two_sums_of_a_weighted_mean_compute_each_weight_once():
    @lang.operator
    def mean(x):
        def weight(n, k):
            return lang.sqrt(x[n + k] + x[n])

        def element(n):
            return lang.sum(lambda k: weight(n, k) * x[n + k], (99,)) / lang.sum(lambda k: weight(n, k), (99,))

        return lang.stage(element, shape=(x.shape[0] - 98,))

    x = RNG.random(98 + 64, np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(x, 99)
    weights = np.sqrt(windows + windows[:, :1])
    np.testing.assert_allclose(mean(x), (weights * windows).sum(1) / weights.sum(1), rtol=1e-5)
    assert loop_nests(mean.bind(x)).count("sqrt(") == 1


def test_a_colour_matrix_is_specialised_on_with_the_channels():
    seen = []

    @lang.operator
    def mixed(image, matrix):
        seen.append(matrix.shape)
        return lang.stage(lambda y, x, c: lang.sum(lambda k: matrix[c, k] * image[y, x, k]))

    image, matrix = RNG.random((2, 70, 3), np.float32), RNG.random((4, 3), np.float32)
    np.testing.assert_allclose(mixed(image, matrix), image @ matrix.T, rtol=1e-5)
    assert set(seen) == {(4, 3)}


def clamps(xp, a, b, most):
    """The spellings of saturation, and their near misses."""
    for value in (a + b, a - b, a + 40, 200 - a, a + (most + 1), a - -3):
        yield from (xp.minimum(value, most), xp.maximum(value, 0), xp.minimum(value, most - 1), xp.maximum(value, 1))
        for low, high in ((0, most), (1, most), (0, most - 1), (-1, most + 1)):
            yield from (xp.minimum(xp.maximum(value, low), high), xp.maximum(xp.minimum(value, high), low))


@pytest.mark.parametrize(("narrow", "wide"), [("uint8", "int16"), ("uint16", "int32"), ("int8", "int16")])
def test_saturation_and_division_by_powers_of_two(narrow, wide):
    def formulas(xp, a, b):
        a, b = a.astype(wide), b.astype(wide)
        return [*clamps(xp, a, b, int(np.iinfo(narrow).max)), (a - b) // 8, (a - b) % 8, (a - b) // 1, (a - b) % 1]

    @lang.operator
    def each(a, b):
        def element(n, i):
            return sum(lang.select(n == number, value, 0) for number, value in enumerate(formulas(lang, a[i], b[i])))

        return lang.stage(element, shape=(len(expected), *a.shape))

    a, b = RNG.integers(np.iinfo(narrow).min, np.iinfo(narrow).max + 1, (2, 4096)).astype(narrow)
    expected = formulas(np, a, b)
    np.testing.assert_array_equal(each(a, b), expected)


@pytest.mark.parametrize(
    ("target", "instructions"),
    [
        ("x86_64-linux:avx2", "vpaddusb vpsubusb vpavgb vpaddsw vpmulhw"),
        ("aarch64-linux", "uqadd uqsub urhadd sqadd smull"),
    ],
)
def test_narrow_arithmetic_takes_the_instructions_for_it(target, instructions, tmp_path):
    def saturated(value, dtype):
        return lang.minimum(lang.maximum(value, np.iinfo(dtype).min), np.iinfo(dtype).max).astype(dtype)

    @lang.operator
    def mixed(a, b, c, d):
        return (
            lang.stage(lambda i: saturated(a[i].astype("int32") + b[i], "uint8")),
            lang.stage(lambda i: saturated(a[i].astype("int16") - b[i], "uint8")),
            lang.stage(lambda i: ((a[i].astype("int16") + b[i] + 1) // 2).astype("uint8")),
            lang.stage(lambda i: saturated(c[i].astype("int32") + d[i], "int16")),
            lang.stage(lambda i: (c[i].astype("int32") * d[i] >> 16).astype("int16")),
        )

    inputs = [lang.Input((4096,), dtype) for dtype in ("uint8", "uint8", "int16", "int16")]
    mixed.bind(*inputs).kernel("mixed", target=target).save(tmp_path)
    code = tool("llvm-objdump -d --no-show-raw-insn libmixed.a", tmp_path)
    assert set(instructions.split()) <= set(re.findall(r"\t(\w+)\t", code))
    assert "aarch64" in target or re.search(r"vpaddusb\t.*ymm", code)
