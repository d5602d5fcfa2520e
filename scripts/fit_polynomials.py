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


def gelu_tail(tail, p_degree, q_degree, reach=5.375):
    """A monic `p`, less its leading 1, and `q`, with `tail(a) = ((reach - a) * p(a) / q(a)) ** 2`.

    The degrees and the reach are the cheapest that a search found for an error near 1e-7.
    """
    a = grid(0, reach)
    weight = np.clip(a, 0.25, 1)  # As the GELU's error, but with a floor that keeps it relatively small around zero.
    above = np.vander(a, p_degree + 1, increasing=True) * (reach - a)[:, None]
    below = np.vander(a, q_degree + 1, increasing=True)
    root = np.sqrt(tail(a))
    columns = np.hstack([above[:, :-1], -root[:, None] * below])
    both = np.linalg.lstsq(columns * root[:, None], -above[:, -1] * root)[0]

    def linearized():
        q = below @ both[p_degree:]
        ratio = (above[:, :-1] @ both[:p_degree] + above[:, -1]) / q
        slopes = np.hstack([above[:, :-1], -ratio[:, None] * below]) * (2 * ratio * weight / q)[:, None]
        return slopes, (tail(a) - ratio**2) * weight

    for done in range(len(both)):
        for _ in range(3 if done else 20):  # Gauss-Newton steps.
            slopes, errors = linearized()
            both[done:] += minimax(slopes[:, done:], errors, rounds=100)
        both[done] = np.float32(both[done])
    error = np.abs(linearized()[1]).max()
    return (both[:p_degree], error), (both[p_degree:], error)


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
    }
    fits["_GELU_P"], fits["_GELU_Q"] = gelu_tail(normal_tail, 2, 5)
    fits["_GELU_TANH_P"], fits["_GELU_TANH_Q"] = gelu_tail(tanh_tail, 3, 4)
    for name, (coefficients, error) in fits.items():
        print(f"{name} = ({', '.join(str(np.float32(c)) for c in coefficients)})  # {error:.1e}")
    print(f"_TURNS_PER_RADIAN = {turns_per_radian()}")


if __name__ == "__main__":
    main()
