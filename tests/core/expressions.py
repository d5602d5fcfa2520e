"""Random integer expressions, each with its value at every point that its symbols' bounds allow."""

import operator
import random

import numpy as np

from tensorkiln.core.indexing import evaluate_over
from tensorkiln.core.symbolic import maximum, minimum, symbol


class SymbolDomain:
    """A few symbols, some bounded by earlier ones, with a column of values for each and a row for each point."""

    def __init__(self, generator):
        self.random, self.columns, self.rows = generator, {}, 1
        while len(self.columns) < 4:
            self._add_symbol(f"s{len(self.columns)}")

    @staticmethod
    def several(seed, count):
        generator = random.Random(seed)
        return (SymbolDomain(generator) for _ in range(count))

    def _add_symbol(self, name):
        low, lows = self.constant(self.random.choice([0, 0, 0, 1, 2, -3]))
        high, highs = self.constant(low + self.random.randint(0, 8))
        if self.columns and self.random.random() < 0.5:
            high, highs = self.expression(2)
        if self.columns and self.random.random() < 0.15:
            low, lows = self.expression(1)
        counts = np.maximum(highs - lows + 1, 0)
        if 0 < counts.sum() <= 3000 and counts.max() <= 40:
            self.columns = {known: np.repeat(column, counts) for known, column in self.columns.items()}
            self.rows = int(counts.sum())
            steps = np.arange(self.rows) - np.repeat(np.cumsum(counts) - counts, counts)
            self.columns[symbol(name, low, high)] = np.repeat(lows, counts) + steps

    def define(self, name, values):
        """Add a symbol that has these values."""
        new = symbol(name, int(values.min()), int(values.max()))
        self.columns[new] = values
        return new

    def evaluate(self, size):
        return np.broadcast_to(evaluate_over(size, self.columns), self.rows)

    def constant(self, value):
        return value, np.full(self.rows, value)

    def divisor(self, depth):
        if self.random.random() < 0.7:
            return self.constant(self.random.choice([1, 2, 2, 3, 4, 4, 6, 8, 12]))
        size, values = self.expression(min(depth, 1))
        shift = max(1 - int(values.min()), 0)
        return size + shift, values + shift

    def expression(self, depth):
        if depth == 0 or self.random.random() < 0.1:
            if self.random.random() < 0.25:
                return self.constant(self.random.randint(-4, 9))
            return self.random.choice(list(self.columns.items()))
        symbolic, numeric, right = self.random.choice(
            [
                (operator.add, np.add, self.expression),
                (operator.add, np.add, self.expression),
                (operator.sub, np.subtract, self.expression),
                (operator.mul, np.multiply, self.divisor),
                (operator.mul, np.multiply, lambda _: self.expression(0)),
                (operator.floordiv, np.floor_divide, self.divisor),
                (operator.mod, np.remainder, self.divisor),
                (minimum, np.minimum, self.expression),
                (maximum, np.maximum, self.expression),
            ]
        )
        (a, a_values), (b, b_values) = self.expression(depth - 1), right(depth - 1)
        return symbolic(a, b), numeric(a_values, b_values)
