"""A named input dimension, as users declare it."""

from dataclasses import KW_ONLY, dataclass

from tensorkiln.core.errors import ModelError

LARGEST_DIMENSION = 2**31 - 1


@dataclass(frozen=True)
class Dim:
    """An input dimension whose size is chosen at run time.

    `min` and `max` are promises: the compiler may rely on them, and a run outside them is refused.
    `typical` only steers tile and task sizes.
    """

    name: str
    _: KW_ONLY
    min: int = 0
    max: int | None = None
    typical: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ModelError(f"a Dim needs a name, got {self.name!r}")
        for field in ("min", "max", "typical"):
            size = getattr(self, field)
            if size is not None and not (isinstance(size, int) and 0 <= size <= LARGEST_DIMENSION):
                raise ModelError(
                    f"Dim {self.name!r}: {field} must be an int from 0 to {LARGEST_DIMENSION}, got {size!r}"
                )
        given = [size for size in (self.min, self.typical, self.max) if size is not None]
        if given != sorted(given):
            raise ModelError(f"Dim {self.name!r}: min <= typical <= max does not hold")
