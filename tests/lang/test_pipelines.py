"""Random image pipelines under the automatic schedule, with guarded buffers, against NumPy."""

import random
import re

import numpy as np
import pytest

from kernel.shared_library import PendingKernel, build_together
from lang.nests import automatic_family, loop_nests
from property_tests import seeds
from tensorkiln import lang
from tensorkiln.core.dtypes import F32, U8
from tensorkiln.core.symbolic import symbol
from tensorkiln.core.target import SSE2, host
from tensorkiln.graph.types import TensorType
from tensorkiln.kernel.lowering import lower
from tensorkiln.schedules.cpu import strips

HEIGHT, WIDTH = symbol("height", 1, 5000, 256), symbol("width", 1, 5000, 256)
MARGIN = 8


class InLang:
    @staticmethod
    def stage(formula, shape):
        return lang.stage(formula, shape=shape)

    extend, select, sum = staticmethod(lang.extend), staticmethod(lang.select), staticmethod(lang.sum)


class InNumPy:
    class extend:
        def __init__(self, array, mode):
            self._padded = np.pad(array, MARGIN, mode)

        def __getitem__(self, indices):
            return self._padded[tuple(at + MARGIN for at in indices)]

    @staticmethod
    def stage(formula, shape):
        return np.broadcast_to(formula(*np.indices(shape)), shape)

    @staticmethod
    def sum(term, shape):
        return sum(term(*at) for at in np.ndindex(*shape))

    select = staticmethod(np.where)


def pipeline(language, image, seed):
    """Stencils, levels of a pyramid, mosaics and tables, in int16 or int32, which wrap alike in both languages."""
    rng = random.Random(seed)
    dtype, channels = rng.choice(["int16", "int32"]), tuple(image.shape[2:])
    made = [language.stage(lambda *i: image[i].astype(dtype), image.shape)]

    def extended(tensor):
        return language.extend(tensor, rng.choice(["edge", "edge", "edge", "constant", "reflect", "wrap"]))

    def stencil(source):
        edge, taps = extended(source), [(rng.randint(-2, 2), rng.randint(-3, 3)) for _ in range(4)]
        return lambda y, x, *c: sum((n + 2) * edge[y + j, x + i, *c] for n, (j, i) in enumerate(taps))

    def window(source):
        edge, side = extended(source), rng.choice([3, 9])
        return lambda y, x, *c: language.sum(lambda j, i: edge[y + j - side // 2, x + i - side // 2, *c], (side, side))

    def weighted(source):
        edge = extended(source)

        def total(term):
            return language.sum(lambda j, i: term(j - 4, i - 4), (9, 9))

        return lambda y, x, *c: (
            total(lambda j, i: (edge[y + j, x + i, *c] >> 2) * edge[y, x + i, *c])
            - total(lambda j, i: edge[y + j, x + i, *c] >> 2)
        )

    def detail(source):
        edge, shape = extended(source), (*((size + 1) // 2 for size in source.shape[:2]), *channels)
        half = extended(
            language.stage(lambda y, x, *c: 3 * edge[2 * y - 1, 2 * x, *c] - edge[2 * y, 2 * x + 1, *c], shape)
        )
        return lambda y, x, *c: 5 * half[y // 2, x // 2, *c] - half[(y + 1) // 2, x // 2 - 1 + 2 * (x % 2), *c]

    def mosaic(source):
        other, turn = rng.choice(made), rng.random() < 0.5
        return lambda y, x, *c: language.select(
            (x + y) % 2 == 0, source[y, x, *c] * 3, other[y, x, *(2 - at if turn else at for at in c)] >> 1
        )

    def search(source):
        edge, offsets, (height, width) = extended(source), rng.choice([(3, 3), (2, 5)]), source.shape[:2]
        error = language.stage(
            lambda j, i, y, x, *c: edge[y, x, *c] ^ edge[y + j - 2, x - i, *c],
            (*offsets, height + 2, width + 1, *channels),
        )
        return lambda y, x, *c: language.sum(
            lambda j, i: error[j, i, y, x + 1, *c] * error[j, i, y + 2, x, *c], offsets
        )

    def table(source):
        curve = language.stage(lambda n: (n * n).astype(dtype), (32,))
        return lambda *i: curve[source[i] & 31] + source[i]

    kinds = [stencil, stencil, stencil, window, weighted, detail, mosaic, search, table]
    for _ in range(rng.randint(2, 5)):
        kind, other = rng.choice(kinds), rng.choice(made)
        formula = kind(made[-1])
        made.append(language.stage(lambda *i, formula=formula, other=other: formula(*i) - other[i], image.shape))
    return made[-1]


@pytest.mark.parametrize("seed", seeds(4))
def test_random_pipelines(seed, monkeypatch):
    rng, target = random.Random(seed), SSE2 if seed % 3 == 1 else host()
    channels, sizes = rng.choice([(), (), (3,)]), rng.choice([(HEIGHT, WIDTH)] * 3 + [(37, 150)])
    definition = lang.operator(lambda image: pipeline(InLang, image, seed))._definition
    algorithm = definition.trace([TensorType(U8, (*sizes, *channels))], {})
    family = automatic_family(algorithm, target)
    config = rng.choice(list(family.configs()))
    if seed % 2:  # So that these small images are cut into tiles of columns too.
        monkeypatch.setattr(strips, "_NARROWEST_TILE", 16)
        config = strips.Grouping(scale=0.25, cache=8192 / target.l2_bytes)
    kernel = PendingKernel(family.schedule(config))
    build_together([kernel], target)
    for shape in [sizes] if isinstance(sizes[0], int) else [(1, 1), (2, 3), (5, 67), (40, 21), (101, 300)]:
        image = np.random.default_rng(0).integers(0, 256, (*shape, *channels), np.uint8)
        got = kernel({algorithm.parameters[0]: image}, dict(zip((HEIGHT, WIDTH), shape, strict=True)))
        np.testing.assert_array_equal(got, pipeline(InNumPy, image, seed), err_msg=f"{config} at {shape}")


@lang.operator
def chain(image, *, length):
    def blurred(edge, j, i):
        return lang.stage(lambda y, x: sum(edge[y + k * j, x + k * i] for k in range(-2, 3)) / 5, shape=image.shape)

    for number in range(length):
        image = blurred(lang.extend(image, "edge"), number % 2, 1 - number % 2)
    return image


def test_the_code_for_a_chain_of_stencils_grows_in_proportion_and_its_stages_slide():
    short, long = (loop_nests(chain.bind(lang.Input(("h", "w")), length=length)) for length in (4, 24))
    assert len(long) < 12 * len(short)
    assert short.count("parallel task") == 1 and long.count("parallel task") <= 6
    assert re.search(r"let stage\d*\.new", short)


def test_every_config_that_tune_may_try_can_be_scheduled():
    family = automatic_family(chain._definition.trace([TensorType(F32, (HEIGHT, WIDTH))], {"length": 4}), host())
    passes = {family.describe(config): len(lower(family.schedule(config)).functions) for config in family.configs()}
    assert passes["custom scale=1.0"] == 1 and passes["custom scale=1.0 cache=0.0"] == 4


def test_a_direct_call_fixes_a_pixels_channels_and_no_other_size():
    seen = []

    @lang.operator
    def brighter(image):
        seen.append(image.shape)
        return lang.stage(lambda y, x, c: image[y, x, c] + (c + 1).astype("uint8"))

    for shape in ((2, 70, 3), (5, 200, 3)):
        np.testing.assert_array_equal(brighter(np.zeros(shape, np.uint8)), np.broadcast_to([1, 2, 3], shape))
    assert {tuple(isinstance(size, int) for size in shape) for shape in seen} == {(False, False, True)}
