"""A 3x3 blur in two stages. The algorithm stays the same, and three schedules trade memory for repeated work."""

import numpy as np
from checking import check, report

from tensorkiln import lang


@lang.operator
def blur(image):
    @lang.stage
    def across(y, x):
        return (image[y, x] + image[y, x + 1] + image[y, x + 2]) * (1 / 3)

    @lang.stage
    def down(y, x):
        return (across[y, x] + across[y + 1, x] + across[y + 2, x]) * (1 / 3)

    return down


def stored(s):
    """All of `across` goes to memory and comes back."""
    for stage in (s["across"].compute_root(), s["down"]):
        stage.split("y", "band", "row", 16).parallel("band").vectorize("x")


def inlined(s):
    """Nothing is stored, and each element of `across` is computed three times."""
    s["down"].split("y", "band", "row", 16).parallel("band").vectorize("x")


def banded(s):
    """A task keeps 18 rows of `across` in its cache, for 16 rows of the result."""
    s["down"].split("y", "band", "row", 16).parallel("band").vectorize("x")
    s["across"].compute_at(s["down"], "band").vectorize("x")


SCHEDULES = (stored, inlined, banded)


def main():
    image = np.random.default_rng(0).random((1920, 2560), np.float32)
    across = (image[:, :-2] + image[:, 1:-1] + image[:, 2:]) / 3
    expected = (across[:-2] + across[1:-1] + across[2:]) / 3
    operators = {schedule.__name__: blur.with_schedule(schedule) for schedule in SCHEDULES} | {"automatic": blur}
    for name, operator in operators.items():
        check(name, operator(image), expected)
    out, copy = np.empty_like(expected), np.empty_like(image)
    calls = {name: lambda operator=operator: operator(image, out=out) for name, operator in operators.items()}
    report("2560 x 1920", calls | {"a plain copy": lambda: np.copyto(copy, image)})


if __name__ == "__main__":
    main()
