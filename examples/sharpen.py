"""An unsharp mask on interleaved RGB, under each schedule of docs/scheduling.md and under none."""

import numpy as np
from checking import check, report

from tensorkiln import lang


def binomial(at):
    return at(-2) + 4 * at(-1) + 6 * at(0) + 4 * at(1) + at(2)


@lang.operator
def sharpen(image):
    edge = lang.extend(image, "edge")

    @lang.stage
    def across(y, x, c):
        return binomial(lambda k: edge[y, x + k, c].astype("uint16"))

    @lang.stage
    def sharp(y, x, c):
        soft = (binomial(lambda k: across[y + k, x, c]) + 128) >> 8
        value = 2 * image[y, x, c].astype("int16") - soft.astype("int16")
        return lang.minimum(lang.maximum(value, 0), 255).astype("uint8")

    return sharp


def scalar(s):
    s["sharp"].parallel("y")


def vectors(s):
    s["sharp"].parallel("y").fuse("x", "c", "run").vectorize("run")


def stored(s):
    for stage in (s["across"].compute_root(), s["sharp"]):
        stage.parallel("y").fuse("x", "c", "run").vectorize("run")


def sliding(s):
    sharp = s["sharp"].split("y", "strip", "row", 64).parallel("strip").fuse("x", "c", "run").vectorize("run")
    s["across"].store_at(sharp, "strip").compute_at(sharp, "row").fuse("x", "c", "run").vectorize("run")


def main():
    image = np.random.default_rng(0).integers(0, 256, (1920, 2560, 3), np.uint8)
    edge = np.pad(image, ((2, 2), (2, 2), (0, 0)), "edge").astype(np.uint16)
    across = binomial(lambda k: edge[:, 2 + k :][:, :2560])
    soft = (binomial(lambda k: across[2 + k :][:1920]) + 128) >> 8
    expected, out = np.clip(2 * image.astype(np.int16) - soft.astype(np.int16), 0, 255), np.empty_like(image)
    schedules = (scalar, vectors, stored, sliding)
    operators = {schedule.__name__: sharpen.with_schedule(schedule) for schedule in schedules} | {"automatic": sharpen}
    for name, operator in operators.items():
        check(name, operator(image), expected)
    calls = {name: lambda operator=operator: operator(image, out=out) for name, operator in operators.items()}
    report("2560 x 1920 x 3", calls | {"a plain copy": lambda: np.copyto(out, image)})


if __name__ == "__main__":
    main()
