"""Operators whose cost rests on an algorithm: selection, sampling and Fourier transforms."""

import numpy as np

from sweep_cases.notation import (
    BATCH,
    HEIGHT,
    MAP,
    WIDTH,
    Axis,
    Case,
    Free,
    Tensor,
    booleans,
    floats,
    integers,
    node,
    steady,
    uniform,
    weights,
)

X, MANY, ANCHORS, REGIONS = floats(*MAP), Free(50_000), Free(2000), Free(50)


def _boxes(*outer: Axis, field: float, largest: float) -> Tensor:
    def corners(x: np.ndarray) -> np.ndarray:
        low = x[..., :2] * (field - largest)
        return np.concatenate([low, low + largest * (0.2 + 0.8 * x[..., 2:])], -1)

    return uniform(*outer, 4).then(corners)


def _with_one_large(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[1:], np.float32([[0, 0, 63, 63]])])


def _regions(name: str, boxes: Tensor, **attributes: object) -> Case:
    image = floats(BATCH, 64, steady(64), steady(64))
    return node(name, image, boxes, integers(REGIONS, below=1), output_height=7, output_width=7, **attributes)


BOXES = _boxes(BATCH, ANCHORS, field=640, largest=100)

SELECTION = [
    node("TopK of a few", floats(BATCH, MANY), [5], outputs=2),
    node("TopK of hundreds", floats(BATCH, MANY), [300], outputs=2),
    node("TopK of thousands", floats(BATCH, MANY), [5000], outputs=2),
    node("TopK of short rows", floats(Free(1000), 64), [4], outputs=2),
    node("TopK of whole rows", floats(Free(50), 300), [300], outputs=2),
    node("TopK over channels", X, [3], axis=1, outputs=2),
    node("TopK of a rising row", floats(MANY).then(np.sort), [20], outputs=2),
    node("NonMaxSuppression that stops early", BOXES, uniform(BATCH, 1, ANCHORS), [100], [0.5]),
    node("NonMaxSuppression of few that pass", BOXES, uniform(BATCH, 20, ANCHORS), [200], [0.5], [0.99]),
    node("NonMaxSuppression without a limit", BOXES, uniform(BATCH, 1, ANCHORS), [2**62], [0.3]),
    node("NonZero", booleans(Free(320), steady(320), share=0.1)),
    node("Compress", floats(Free(20_000), 4), booleans(Free(20_000), share=0.3), axis=0),
    node("Unique", integers(Free(10_000), below=1000), outputs=4),
    node("Multinomial", floats(BATCH, Free(5000))),
    node("Multinomial of many samples", floats(Free(4), 1000), sample_size=200),
    node("Det", floats(Free(500), 4, 4)),
    node("Det of large matrices", uniform(Free(2), 64, 64, low=-0.4, high=0.4)),
    node(
        "TfIdfVectorizer",
        integers(Free(8), steady(100), below=1000),
        mode="TF",
        min_gram_length=1,
        max_gram_length=2,
        max_skip_count=0,
        ngram_counts=[0, 1000],
        ngram_indexes=range(1500),
        pool_int64s=[*range(1000), *range(1000)],
    ),
]

GRID = uniform(BATCH, HEIGHT, WIDTH, 2, low=-1.05, high=1.05)

SAMPLING = [
    _regions("RoiAlign", _boxes(REGIONS, field=64, largest=20), sampling_ratio=2),
    _regions("RoiAlign of unlike sizes", _boxes(REGIONS, field=64, largest=5).then(_with_one_large)),
    _regions("RoiAlign by maximum", _boxes(REGIONS, field=64, largest=20), mode="max"),
    *(node(f"GridSample {mode}", X, GRID, mode=mode) for mode in ("linear", "nearest", "cubic")),
    node("GridSample of three colours", floats(BATCH, 3, HEIGHT, WIDTH), GRID, padding_mode="border"),
    node("GridSample of a volume", floats(BATCH, 8, 16, 16, 16), uniform(BATCH, Free(16), 16, 16, 3, low=-1)),
    node(
        "DeformConv",
        floats(BATCH, 64, Free(20), steady(20)),
        weights(64, 64, 3, 3),
        floats(BATCH, 18, Free(20), steady(20)),
        weights(64),
        uniform(BATCH, 9, Free(20), steady(20)),
        pads=[1] * 4,
    ),
]

TRANSFORMS = [
    node("DFT", floats(Free(8), 1024, 2)),
    node("DFT of one real signal", floats(BATCH, Free(4096), 1), onesided=1),
    node("DFT of a prime length", floats(Free(4), 1009, 2)),
    node("DFT down the columns", floats(Free(2), 64, 64, 2), None, 1, inverse=1),
    node("STFT", floats(BATCH, Free(16_000), 1), 128, np.hanning(512)),
    node("STFT of 400 samples", floats(BATCH, Free(4000), 1), 160, np.hanning(400)),
    node("STFT of 20 samples", floats(BATCH, Free(2000), 1), 5, np.hanning(20)),
]

CASES = [*SELECTION, *SAMPLING, *TRANSFORMS]
