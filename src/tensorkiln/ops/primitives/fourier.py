"""The Fourier transform of signals that are short enough for a cache, and whose length has small prime factors."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import partial

import numpy as np

from tensorkiln.algorithms import fourier
from tensorkiln.algorithms.fourier import Complex, Flat, Roots, elements_of, in_pairs, stored
from tensorkiln.core.dtypes import F64, Array
from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Shape, Size, product, typical
from tensorkiln.graph.types import Dimensions, TensorType
from tensorkiln.kernel import maths
from tensorkiln.kernel.algorithm import Stage, Tensor, alias, compute
from tensorkiln.kernel.expr import Expr
from tensorkiln.ops.primitives.elementwise import Elementwise
from tensorkiln.ops.primitives.stepwise import RowByRow

_SINE_TERMS = [(-1) ** n * (2 * math.pi) ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(11)]
"""Taylor's series in turns. Up to a quarter of a turn, the next term is below 2e-18."""


def _cosine_of_turns(turns: Expr) -> Expr:
    angle = 0.25 - maths.absolute(maths.absolute(turns - 0.5) - 0.5)
    return angle * maths.polynomial(angle * angle, _SINE_TERMS)


cosine_of_turns = Elementwise(
    "cosine_of_turns",
    lambda x: np.sin(2 * np.pi * (0.25 - abs(abs(x - 0.5) - 0.5))),
    _cosine_of_turns,
    frozenset({F64}),
)
"""From -1/2 to 3/2 turns. It is exactly zero at the quarters, and far less code than a cosine of any angle."""


class Signal(Enum):
    """A real one has an even length, and costs a complex transform of half that."""

    COMPLEX = "complex"
    FROM_REAL = "from_real"
    TO_REAL = "to_real"
    """From the frequencies up to half the length."""


@dataclass(frozen=True)
class Fourier(RowByRow):
    """Along the last axis of `[outer, columns, numbers]`, where the parts of complex numbers alternate.

    The second operand is `[length, 2]`: the powers of the root of unity. A symbolic length is a power of two, from 16.
    """

    signal: Signal
    inverse: bool
    """It is not divided by the length."""
    numbers: Size
    """How many real numbers of each result are wanted."""

    @property
    def sizes(self) -> Shape:
        return (self.numbers,)

    def __str__(self) -> str:
        return f"fourier<{self.signal.value}{', inverse' * self.inverse}>"

    def infer(self, *operands: TensorType) -> TensorType:
        x, _ = operands
        if not x.dtype.is_float:
            raise ModelError(f"a Fourier transform needs floats, not {x}")
        return TensorType(x.dtype, (*x.shape[:-1], self.numbers))

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        x, length = np.ascontiguousarray(operands[0], np.float64), len(operands[1])
        z = x if self.signal == Signal.FROM_REAL else x.view(np.complex128)
        if self.signal == Signal.TO_REAL:
            return np.fft.irfft(z, length, norm="forward")
        y = np.fft.ifft(z, norm="forward") if self.inverse else np.fft.fft(z)
        return np.ascontiguousarray(y).view(np.float64)[..., : dimensions.size(self.numbers)]

    def operations(self, *shapes: Shape) -> Size:
        """The usual count, of `5 n log n` for `n` complex points."""
        return 5 * product(shapes[0]) * typical(shapes[0][-1] // 4).bit_length() // 2

    def row_axes(self, *operands: Tensor) -> int:
        return 2

    def algorithm(self, *operands: Tensor) -> Stage:
        return self._around(partial(fourier.to_and_fro, sign=1 if self.inverse else -1), *operands)

    def algorithm_across_rows(self, *operands: Tensor) -> Stage:
        return self.algorithm(*operands)

    def parallel_algorithm(self, *operands: Tensor) -> Stage:
        return self._around(fourier.by_elements, *operands)

    def _around(self, transform: Callable[[Flat, Shape, Size, Roots], Flat], x: Tensor, table: Tensor) -> Stage:
        outer, half = x.shape[:-1], table.shape[0] // 2

        def roots(power: Size) -> Complex:
            return Complex(table[power, 0], table[power, 1])

        def of_half(signals: Flat) -> Flat:
            return transform(signals, outer, half, lambda power: roots(2 * power))

        match self.signal:
            case Signal.COMPLEX:
                y = transform(elements_of(x), outer, table.shape[0], roots)
            case Signal.FROM_REAL:
                spectrum = fourier.of_real_signal(in_pairs(of_half(elements_of(x))), half, roots)
                y = stored("spectrum", spectrum, outer, self.numbers // 2)
            case Signal.TO_REAL:
                points = fourier.for_real_signal(in_pairs(elements_of(alias("spectrum", x))), half, roots)
                y = of_half(stored("points", points, outer, half))
        return compute("transformed", (*outer, self.numbers), lambda *i: y(i[:-1], i[-1]))
