"""Contractions with an instruction that sums a whole register's products into a scalar, such as Helium's `vmladava`.

Its vectors run along the depth. So a term is several words of a row and of a column, and each column is stored whole.
"""

from __future__ import annotations

from dataclasses import dataclass, fields
from functools import cached_property

from tensorkiln.core.symbolic import index
from tensorkiln.kernel.algorithm import Reducer, Reduction, Stage, define, extent_of
from tensorkiln.kernel.expr import Expr, substitute
from tensorkiln.kernel.instructions import Dot, WordRun
from tensorkiln.kernel.schedule import Schedule
from tensorkiln.schedules.cpu.contraction import Contraction
from tensorkiln.schedules.cpu.microkernel import Tile


@dataclass(frozen=True)
class WordRunContraction(Contraction):
    """`sums` has a `Dot` of single words for its term, and its last reduced axis is a whole number of runs."""

    name = "word_runs"

    @cached_property
    def _sums_of_runs(self) -> Stage:
        (*taps, word), dot = self.sums.reduced, self.sums.body
        assert isinstance(dot, Dot)
        count = dot.instruction.words
        run = index("run", extent_of(word) // count)

        def run_of(operand: Expr) -> Expr:
            return WordRun(operand.dtype, tuple(substitute(operand, {word: count * run + n}) for n in range(count)))

        term = dot.instruction(run_of(dot.left), run_of(dot.right))
        return define(self.sums.name, self.sums.axes, Reduction(Reducer.SUM, (*taps, run), term))

    def _accumulated(self) -> tuple[Stage, Stage]:
        return self._sums_of_runs, self._sums_of_runs

    def _lay_out_right(self, s: Schedule, tile: Tile) -> None:
        super()._lay_out_right(s, Tile(rows=1, vectors=1, lanes=1))


def in_word_runs(layer: Contraction) -> WordRunContraction:
    return WordRunContraction(**{field.name: getattr(layer, field.name) for field in fields(layer)})
