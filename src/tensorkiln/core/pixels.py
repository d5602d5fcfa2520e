"""What a model expects of a picture, as users declare it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from tensorkiln.core.errors import ModelError

LONGEST_SIDE = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Pixels:
    """How 8-bit pixels become a model's input. In order: resize, crop, colour order, range, mean and std.

    Attributes:
        range: The numbers that stand for the levels 0 and 255.
        mean: Subtracted from those numbers: one for all channels, or one for each in the model's order.
        std: What they are then divided by.
        bgr: The model has blue first. The pixels are still RGB.
        resize: The length of the shorter side, or `(width, height)`. The filter is bilinear and antialiased.
        crop: The side of a square, or `(width, height)`, to take from the centre.
    """

    range: tuple[float, float] = (0, 1)
    mean: float | Sequence[float] = 0
    std: float | Sequence[float] = 1
    bgr: bool = False
    resize: int | tuple[int, int] | None = None
    crop: int | tuple[int, int] | None = None

    def __post_init__(self) -> None:
        limits, mean, std = numbers_in(self.range), numbers_in(self.mean), numbers_in(self.std)
        if len(limits) != 2 or limits[0] == limits[1]:
            raise ModelError(f"range must be two different numbers, such as 0 and 255, not {self.range!r}")
        if len(mean) not in (1, 3):
            raise ModelError(f"mean must be one number or three, not {self.mean!r}")
        if len(std) not in (1, 3) or 0 in std:
            raise ModelError(f"std must be one number or three, and not zero, not {self.std!r}")
        for name, size in (("resize", self.resize), ("crop", self.crop)):
            sides = size if isinstance(size, tuple | list) and len(size) == 2 else (size,)
            if size is not None and not all(isinstance(n, Integral) and 1 <= int(n) <= LONGEST_SIDE for n in sides):
                raise ModelError(f"{name} must be a length or a width and a height, 1 to {LONGEST_SIDE}, not {size!r}")


def numbers_in(given: object) -> tuple[float, ...]:
    """One number or several as a tuple, which is empty if any is not a finite number."""
    try:
        found = (float(given),) if isinstance(given, Real) else tuple(map(float, given))  # type: ignore[call-overload]
    except (TypeError, ValueError):
        return ()
    return found if not isinstance(given, str) and all(map(math.isfinite, found)) else ()
