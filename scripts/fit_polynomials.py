"""Prints the coefficients in `tensorkiln/kernel/maths.py`, each with the error of its fit.

Every fit is a weighted minimax one, by Lawson's method: least squares again and again, with each
point's weight multiplied by its last error. Coefficients are rounded to float32 one at a time,
lowest degree first, and the rest are fitted again to make up for it.
"""

import math
from fractions import Fraction

import numpy as np

erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)


def grid(low, high, count=1000):
    """Chebyshev nodes, which leave out the ends, where several targets are 0 / 0."""
    return low + (high - low) * (1 - np.cos(np.pi * (np.arange(count) + 0.5) / count)) / 2


def minimax(columns, target, rounds=400):
    emphasis = np.ones(len(target))
    for _ in range(rounds):
        root = np.sqrt(emphasis)
        solution = np.linalg.lstsq(columns * root[:, None], target * root)[0]
        emphasis *= np.abs(columns @ solution - target)
        emphasis /= emphasis.sum()
    return solution


def polynomial(x, y, weight, terms, known=()):
    """The coefficients, starting with those `known`, that minimise `weight * |p(x) - y|`, and that error."""
    columns, coefficients = np.vander(x, terms, increasing=True) * weight[:, None], list(known)
    while (done := len(coefficients)) < terms:
        rest = minimax(columns[:, done:], y * weight - columns[:, :done] @ coefficients)
        coefficients.append(float(np.float32(rest[0])))
    return coefficients, np.abs(columns @ coefficients - y * weight).max()


def exponential(terms):
    r = grid(-math.log(2) / 2, math.log(2) / 2)
    return polynomial(r, np.exp(r), np.exp(-r), terms, known=[1])


def cotangent():
    r = grid(0, math.log(2) / 2)
    return polynomial(r * r, r / np.tanh(r / 2), np.full_like(r, 0.5), 3, known=[2])


def logarithm():
    s = grid(1e-3, 3 - 2 * math.sqrt(2))
    return polynomial(s * s, (2 * np.arctanh(s) / s - 2) / (s * s), s * s / 2, 3)


def sine():
    r = grid(0, 0.5)
    y = np.sin(np.pi * r) / (np.pi * r)
    return polynomial(r * r, y, 1 / y, 6, known=[1])


def erf_near():
    x = grid(0, 1)
    return polynomial(x * x, erf(x) / x - 1, x / erf(x), 7)


def erf_far():
    x = grid(1, 4)
    return polynomial(x - 1, np.log(erfc(x)), erfc(x), 7)


def gelu_tail(tail, reach, terms):
    """`q` with `tail(a) = ((reach - a) / q(a)) ** 4`, weighted by the error that results in the GELU."""
    a = grid(0, reach)
    q = (reach - a) / tail(a) ** 0.25
    # The floor on the weight keeps the relative error small around zero.
    return polynomial(a, q, 4 * tail(a) / q * np.clip(a, 0.25, 1), terms)


def normal_tail(a):
    return erfc(a / math.sqrt(2)) / 2


def tanh_tail(a):
    return 1 / (1 + np.exp(2 * math.sqrt(2 / math.pi) * (a + 0.044715 * a**3)))


def turns_per_radian(pieces=6, bits=29):
    """1 / 2 pi as a sum. All pieces but the last are so short that a product with a float32 is exact."""

    def arccot(n):
        return sum(Fraction((-1) ** k, (2 * k + 1) * n ** (2 * k + 1)) for k in range(60))

    rest, parts = 1 / (32 * arccot(5) - 8 * arccot(239)), []
    for _ in range(pieces - 1):
        unit = Fraction(2) ** (math.frexp(rest)[1] - bits)
        parts.append(float(rest // unit * unit))
        rest %= unit
    return (*parts, float(rest))


def main():
    fits = {
        "_EXP": exponential(7),
        "_EXP_SHORT": exponential(6),
        "_COTANGENT": cotangent(),
        "_LOG": logarithm(),
        "_SINE": sine(),
        "_ERF_NEAR": erf_near(),
        "_ERF_FAR": erf_far(),
        "_GELU": gelu_tail(normal_tail, 6, 8),
        "_GELU_TANH": gelu_tail(tanh_tail, 6, 8),
    }
    for name, (coefficients, error) in fits.items():
        print(f"{name} = ({', '.join(str(np.float32(c)) for c in coefficients)})  # {error:.1e}")
    print(f"_TURNS_PER_RADIAN = {turns_per_radian()}")


if __name__ == "__main__":
    main()
