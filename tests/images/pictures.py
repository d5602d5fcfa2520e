"""Pictures and small image models, made in code."""

import numpy as np
from PIL import Image

from models import f32, normal, onnxruntime_outputs, parse

PICTURE = "(float[n, 3, h, w] x) => (float[n, 3, H, W] y)"


def scene(height=24, width=40, seed=0):
    """Smooth, with no symmetry, so that it survives JPEG and shows a turn."""
    y, x = np.mgrid[:height, :width]
    return np.dstack([x * 255 / width, y * 255 / height, 128 + 100 * np.sin((x + 2 * y) / 15 + seed)]).astype(np.uint8)


def noise(height, width, channels=3, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)


def save(path, pixels, *arguments, **settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, *arguments, **settings)


def read(path, mode=None):
    with Image.open(path) as image:
        return np.asarray(image.convert(mode) if mode else image)


def files_in(folder):
    return sorted(str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_file() and "journal" not in p.name)


def distance(a, b):
    assert a.shape == b.shape
    return np.abs(a.astype(int) - b).max()


def doubled(pixels):
    return pixels.repeat(2, axis=0).repeat(2, axis=1)


def doubler():
    return parse(PICTURE + '{ y = Resize<mode="nearest">(x, , twice) }', twice=f32([1, 1, 2, 2]))


def filters(outputs, inputs, size=3, seed=0):
    """They keep numbers from 0 to 1 near that range, so that clamping hides no difference."""
    return (1 + 2 * normal(outputs, inputs, size, size, seed=seed)) / np.float32(inputs * size * size)


def classifier(shape="n, 3, 8, 8"):
    """The classes are the three colours, and their scores the mean levels."""
    return parse(f"(float[{shape}] x) => (float[n, 3] y) {{ y = ReduceMean<axes=[2, 3], keepdims=0>(x) }}")


def by_hand(model, pixels):
    """NumPy and ONNX Runtime, for an NCHW model from 0 to 1."""
    (y,) = onnxruntime_outputs(model, {"x": pixels.transpose(2, 0, 1)[None] / np.float32(255)})
    return np.rint(255 * y[0].transpose(1, 2, 0)).clip(0, 255).astype(np.uint8)
