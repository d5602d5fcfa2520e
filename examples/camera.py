"""A camera pipeline with no schedule: from a sensor's raw mosaic to a picture.

`python camera.py` develops a test chart. `python camera.py PHOTO.jpg OUT.png` first simulates what a sensor would have
recorded of a photograph, and saves the result. That needs Pillow.
"""

import sys

import numpy as np
from checking import report

from tensorkiln import lang

BLACK, WHITE = 64, 1023
"""The sensor has 10 bits, and its sites go red, green in even rows and green, blue in odd ones."""
WHITE_BALANCE = (1.9, 1.0, 1.6)
TO_SRGB = ((1.6, -0.45, -0.15), (-0.25, 1.45, -0.2), (0.0, -0.5, 1.5))
LUMA = (0.2126, 0.7152, 0.0722)
BINS = 1024


def clamp(value, low, high):
    return lang.minimum(lang.maximum(value, low), high)


def pick(c, red, green, blue):
    return lang.select(c == 0, red, lang.select(c == 1, green, blue))


def by_site(y, x, red, green_beside_red, green_beside_blue, blue):
    even_row, odd_row = lang.select(x % 2 == 0, red, green_beside_red), lang.select(x % 2 == 0, green_beside_blue, blue)
    return lang.select(y % 2 == 0, even_row, odd_row)


def demosaic(raw):
    """Each missing colour is the mean of its neighbours, corrected by the curvature of the site's own colour."""
    edge, (red, green, blue) = lang.extend(raw, "reflect"), (gain / (WHITE - BLACK) for gain in WHITE_BALANCE)

    @lang.stage
    def balanced(y, x):
        return (edge[y, x].astype("float32") - BLACK) * by_site(y, x, red, green, green, blue)

    @lang.stage(shape=(*raw.shape, 3))
    def sensor(y, x, c):
        def mean(*places):
            return sum(balanced[y + j, x + i] + balanced[y - j, x - i] for j, i in places) * (0.5 / len(places))

        own, corners = balanced[y, x], mean((1, 1), (1, -1))
        curvature = own - mean((0, 2), (2, 0))
        across, down = (mean(place) + 0.5 * (own - corners) for place in ((0, 1), (1, 0)))
        cross, diagonal = mean((0, 1), (1, 0)) + 0.5 * curvature, corners + 0.75 * curvature
        reds, blues = by_site(y, x, own, across, down, diagonal), by_site(y, x, diagonal, down, across, own)
        return pick(c, reds, by_site(y, x, cross, own, own, cross), blues)

    return sensor


def correct_colour(sensor):
    """To sRGB, in planes. A square root stands in for its gamma."""

    @lang.stage(shape=(3, *sensor.shape[:2]))
    def colour(c, y, x):
        mixed = (sum(weight * sensor[y, x, k] for k, weight in enumerate(row)) for row in TO_SRGB)
        return lang.sqrt(clamp(pick(c, *mixed), 0, 1))

    return colour


def tone_map(grey, strength):
    """A curve between no change and the one that would make the histogram flat."""

    def bin_of(value):
        return (value * (BINS - 1) + 0.5).astype("int32")

    counts = lang.stage(lambda level: 0, shape=(BINS,), dtype="int32", name="counts")

    @lang.update
    def count(y, x):
        counts[bin_of(grey[2 * y, 2 * x])] += 1

    below = lang.stage(lambda level: counts[level], name="below")

    @lang.update
    def add_up(level):
        below[level + 1] += below[level]

    @lang.stage
    def curve(level):
        return (1 - strength) * level / (BINS - 1) + strength * below[level] / below[BINS - 1]

    return lang.stage(lambda y, x: curve[bin_of(grey[y, x])], name="toned")


def binomial(at):
    return (at(-2) + 4 * at(-1) + 6 * at(0) + 4 * at(1) + at(2)) * (1 / 16)


def halved(planes):
    edge, (count, height, width) = lang.extend(planes, "edge"), planes.shape
    down = lang.stage(lambda k, y, x: binomial(lambda j: edge[k, 2 * y + j, x]), name="down")
    shape = (count, (height + 1) // 2, (width + 1) // 2)
    return lang.stage(lambda k, y, x: binomial(lambda i: down[k, y, 2 * x + i]), shape=shape, name="halved")


def doubled(planes):
    """As a function of the position."""
    edge = lang.extend(planes, "edge")

    def between(at, i):
        return (at(i // 2) + at((i + 1) // 2)) * 0.5

    return lambda k, y, x: between(lambda j: between(lambda i: edge[k, j, i], x), y)


def local_laplacian(grey, detail, levels=5, tones=8):
    """Raises local contrast with no halos. Each pixel takes its detail from the pyramids made for the nearest tones."""

    @lang.stage(shape=(tones, *grey.shape))
    def remapped(k, y, x):
        distance = grey[y, x] - k * (1 / (tones - 1))
        closeness = lang.maximum(1 - distance * distance * (tones - 1) ** 2 * 0.25, 0)
        return grey[y, x] + detail * distance * closeness * closeness

    def collapsed(guide, pyramids, depth):
        if depth == levels:
            return guide
        smaller = halved(pyramids)
        blurred, coarser = doubled(smaller), doubled(collapsed(halved(guide), smaller, depth + 1))
        band = lang.stage(lambda k, y, x: pyramids[k, y, x] - blurred(k, y, x), shape=pyramids.shape, name="band")

        @lang.stage(shape=guide.shape)
        def rebuilt(_, y, x):
            tone = guide[0, y, x] * (tones - 1)
            k = clamp(tone.astype("int32"), 0, tones - 2)
            return coarser(0, y, x) + band[k, y, x] + (tone - k) * (band[k + 1, y, x] - band[k, y, x])

        return rebuilt

    result = collapsed(lang.stage(lambda _, y, x: grey[y, x], shape=(1, *grey.shape)), remapped, 0)
    return lang.stage(lambda y, x: result[0, y, x], name="filtered")


def sharpen(grey, amount):
    edge = lang.extend(grey, "edge")
    soft = lang.stage(lambda y, x: binomial(lambda j: edge[y + j, x]), name="soft")
    return lang.stage(
        lambda y, x: edge[y, x] + amount * (edge[y, x] - binomial(lambda i: soft[y, x + i])), name="sharp"
    )


@lang.operator
def develop(raw, *, contrast=0.4, detail=0.6, sharpness=0.6):
    colour = correct_colour(demosaic(raw))
    grey = lang.stage(lambda y, x: sum(weight * colour[c, y, x] for c, weight in enumerate(LUMA)), name="grey")
    bright = sharpen(local_laplacian(tone_map(grey, contrast), detail), sharpness)

    @lang.stage(shape=(*raw.shape, 3))
    def picture(y, x, c):
        gain = (bright[y, x] + 0.02) / (grey[y, x] + 0.02)
        return clamp(((colour[c, y, x] + 0.02) * gain - 0.02) * 255 + 0.5, 0, 255).astype("uint8")

    return picture


FULL_HD = develop.bind(lang.Input((1080, 1920), "uint16"))
"""For the commands, as in `tensorkiln tune examples/camera.py:FULL_HD`."""


def record(scene, exposure=1.0):
    """What the sensor would record of an sRGB picture, in rows that are padded as a camera's driver pads them."""
    linear = (scene / 255) ** 2 @ np.linalg.inv(TO_SRGB).T / WHITE_BALANCE * exposure
    height, width, _ = scene.shape
    y, x = np.ogrid[:height, :width]
    raw = np.zeros((height, width + 64), np.uint16)[:, :width]
    raw[:] = np.clip(linear[y, x, y % 2 + x % 2] * (WHITE - BLACK) + BLACK + 0.5, 0, WHITE)
    return raw


def chart(height=1080, width=1920):
    y, x = np.ogrid[:height, :width]
    return np.stack([128 + 70 * np.sin(x / (40 + 25 * c)) * np.cos(y / (90 - 20 * c)) for c in range(3)], -1)


def main():
    if len(sys.argv) == 3:
        from PIL import Image

        scene = np.asarray(Image.open(sys.argv[1]).convert("RGB"))
        Image.fromarray(develop(record(scene, exposure=0.35))).save(sys.argv[2])
        return
    scene = chart()
    raw = record(scene)
    # With nothing to enhance, the pyramid must collapse to what it was made from.
    if np.abs(develop(raw, contrast=0, detail=0, sharpness=0) - scene)[2:-2, 2:-2].max() > 3:
        sys.exit("the picture is not the scene")
    out = np.empty(scene.shape, np.uint8)
    report("1920 x 1080", {"develop": lambda: develop(raw, out=out)})


if __name__ == "__main__":
    main()
