"""Where a plan's constants lie: in the weight pool, in the host's, or in the block that opening the model derives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.symbolic import Size, highest, round_up
from tensorkiln.graph.graph import Value
from tensorkiln.graph.types import Op
from tensorkiln.kernel.layout import Layout
from tensorkiln.ops.primitives.offloaded import Offloaded
from tensorkiln.plan.halving import halved
from tensorkiln.plan.kernels import CompiledGroup, Operand
from tensorkiln.plan.pending import Step
from tensorkiln.plan.plan import Location, Space
from tensorkiln.plan.storing import store
from tensorkiln.plan.weights import ALIGNMENT, WeightPool


class Constants:
    def __init__(self, weights: WeightPool, widenings: Sequence[CompiledGroup], derives: bool) -> None:
        """With `widenings`, large float32 weights are stored as float16.

        Unless it `derives`, what is made from the weights alone is made afresh in each run, in the arena.
        """
        self.weights, self.host_weights, self.derives = weights, WeightPool(), derives
        self.setup: list[Step] = []
        self.derived_bytes = 0
        self._widenings = widenings
        self._locations: dict[tuple[Op, Layout], Location] = {}

    def locate(self, value: Value, operand: Operand, on_host: bool) -> Location:
        data, layout, size = value.data, operand.layout, highest(operand.bytes)
        assert data is not None and layout
        key = self.weights.first_alike(value), layout
        if on_host:
            offset = self.host_weights.add(key, size, partial(store, data, layout, data.dtype))
            return Location(Space.WEIGHTS, offset, on_host=True)
        if key not in self._locations:
            self._locations[key] = self._add_weight(*key, data, size)
        return self._locations[key]

    def add_code(self, op: Offloaded) -> int:
        """Gives its offset in the host's weights."""
        code = np.frombuffer(op.code, np.uint8)
        return self.host_weights.add(op, code.size, lambda into: np.copyto(into, code))

    def derive(self, size: Size) -> Location:
        start = self.derived_bytes
        self.derived_bytes += highest(round_up(size, ALIGNMENT))
        return Location(Space.DERIVED, start)

    def _add_weight(self, op: Op, layout: Layout, data: Array, size: int) -> Location:
        def pooled(number: int, size: int, write: Callable[[Array], None]) -> Location:
            return Location(Space.WEIGHTS, self.weights.add((op, layout, number), size, write))

        if not (halves := self._widenings and halved(data, layout)):
            return pooled(0, size, partial(store, data, layout, data.dtype))
        widening, singles = self._widenings[halves.group], self.derive(size)
        (routine,) = widening.kernel.bound(halves.sizes).routines
        inputs = [pooled(number, *each) for number, each in enumerate(halves.inputs)]
        read = (inputs[operand.input_number] for operand in routine.reads if operand.input_number is not None)
        self.setup.append(Step(routine, (*read, singles), widening))
        return singles
