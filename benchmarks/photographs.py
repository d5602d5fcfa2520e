"""Crops of the photographs that scikit-image ships, prepared for an ImageNet classifier."""

from collections.abc import Sequence
from importlib.resources import files
from itertools import cycle, islice

import numpy as np
from PIL import Image

from tensorkiln.core.dtypes import Array

CALIBRATION = ("astronaut.png", "coffee.png", "camera.png", "ihc.png", "brick.png", "moon.png")
HELD_OUT = (
    "chelsea.png",
    "rocket.jpg",
    "motorcycle_left.png",
    "hubble_deep_field.jpg",
    "retina.jpg",
    "coins.png",
    "clock_motion.png",
    "grass.png",
    "gravel.png",
    "page.png",
)

_SIDE = 224
_MEAN, _DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def crops(names: Sequence[str], count: int) -> Array:
    """Seeded squares from each photograph in turn, each from half its shorter side to all of it."""
    random = np.random.default_rng(0)
    photographs = [Image.open(str(files("skimage") / "data" / name)).convert("RGB") for name in names]
    squares = []
    for photograph in islice(cycle(photographs), count):
        side = int(min(photograph.size) * random.uniform(0.5, 1))
        left, top = (int(random.integers(size - side + 1)) for size in photograph.size)
        squares.append(
            photograph.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, (left, top, left + side, top + side))
        )
    pixels = (np.array(squares, np.float32) / 255 - _MEAN) / _DEVIATION
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2))
