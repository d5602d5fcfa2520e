"""An algorithm under a random schedule, compared with NumPy."""

import random
from contextlib import suppress

import numpy as np

from tensorkiln.core.symbolic import Symbol, symbol
from tensorkiln.graph.types import Dimensions
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.schedule import Fuse, Loop, Schedule, ScheduleError, Tail
from tensorkiln.kernel.statements import LoopKind

M, N = symbol("m", 0, 40), symbol("n", 0, 40)
SIZES = [(0, 0), (0, 5), (5, 0), (1, 1), (1, 9), (7, 1), (2, 3), (8, 16), (9, 7), (13, 33)]
MOST_COPIES = 24
"""Unrolled loops multiply through nested stages, and thousands of copies take minutes to compile."""


def longest(loop):
    match origin := loop.origin:
        case Symbol():
            return max(origin.highest + 1, 1)
        case Fuse():
            return longest(origin.outer) * longest(origin.inner)
    return origin.factor if loop is origin.inner else -(-longest(origin.parent) // origin.factor)


def assert_correct(example, kernel, note=""):
    generator = np.random.default_rng(0)
    for m, n in SIZES:
        sizes = {M: m, N: n}
        shapes = [Dimensions(sizes).shape(x.shape) for x in example.inputs]
        arrays = [
            generator.integers(-3, 6, s).astype(x.dtype.numpy) for x, s in zip(example.inputs, shapes, strict=True)
        ]
        got = kernel(dict(zip(example.inputs, arrays, strict=True)), sizes, example.shape)
        assert np.array_equal(got, example.expected(*arrays)), f"wrong at {shapes}\n{note}"


class RandomSchedule:
    def __init__(self, algorithm, seed):
        self._random = random.Random(f"{algorithm.__name__} {seed}")
        sizes = [self._random.choice([size, size, size, size, 0, 1, 3, 8, 8, 13, 16, 21]) for size in (M, N)]
        self.example = algorithm(*sizes)
        self.schedule = Schedule(self.example.output)
        self._log = [f"seed {seed}: {algorithm.__name__}{tuple(sizes)}"]
        self._hosts, self._copies = [], 1
        for stage in reversed(self.schedule.stages):
            self._place(stage)
            if stage in self.schedule.placements:
                self._arrange(stage)
        for tensor in self.schedule.tensors[:-1]:
            self._store(tensor)

    def __str__(self):
        return "\n".join(self._log)

    def _chance(self, probability):
        return self._random.random() < probability

    def _move(self, name, *arguments):
        """Make a move unless it is refused, and log it, so that a failure shows its schedule."""
        with suppress(ScheduleError):
            result = getattr(self.schedule, name)(*arguments)
            words = [f"{a.stage.name}.{a.name}" if isinstance(a, Loop) else getattr(a, "name", a) for a in arguments]
            self._log.append(f"{name}({', '.join(map(str, words))})")
            return result

    def _place(self, stage):
        if stage is self.schedule.output:
            return
        if self._hosts and self._chance(0.65):
            hosts = self._hosts if self._chance(0.3) else [h for h in self._hosts if self._holds_readers(h, stage)]
            self._move("compute_at", stage, host := self._random.choice(hosts or self._hosts))
            if host.kind != LoopKind.PARALLEL and stage in self.schedule.placements and self._chance(0.5):
                self._move("store_at", stage, None)
        elif self._chance(0.25):
            self._move("compute_root", stage)

    def _holds_readers(self, loop, stage):
        def is_in_loop(reader):
            if reader not in self.schedule.placements:
                return self._holds_readers(loop, reader)
            place, nest = self.schedule.placements[reader], self.schedule.loops(loop.stage)
            if reader is loop.stage or place is None:
                return reader is loop.stage
            return nest.index(place) >= nest.index(loop) if place in nest else is_in_loop(place.stage)

        return all(is_in_loop(reader) for reader in self.schedule.stages if stage in reader.sources)

    def _arrange(self, stage):
        choose, schedule = self._random.choice, self.schedule
        if not schedule.loops(stage):
            return
        if self._chance(0.4):
            self._move("partition", stage)
        for loop in schedule.loops(stage):
            if self._chance(0.02 if stage in schedule.partitioned or stage in schedule.windows else 0.3):
                self._move("round_up", loop)
        for _ in range(self._random.randint(0, 4)):
            loops = schedule.loops(stage)
            place = self._random.randrange(len(loops))
            if self._chance(0.5):
                self._move("split", loops[place], choose([1, 2, 3, 4, 4, 8, 16]), choose(list(Tail)))
            elif self._chance(0.35) and place:
                self._move("fuse", loops[place - 1], loops[place])
            elif loops[place].origin is not loops[place - 1].origin or self._chance(0.3):
                self._move("reorder", loops[place], loops[place - 1])
        if self._chance(0.6):
            loop = choose(schedule.loops(stage)[-3:])
            _, lane = self._move("vectorize", loop, choose([2, 4, 8, 8, 16]), choose([*Tail, Tail.SHIFT]))
            self._move("reorder", *(other for other in schedule.loops(stage) if other is not lane), lane)
        loops = schedule.loops(stage)
        if schedule.placements[stage] is None:
            self._move("parallel", *loops[: self._random.randint(0, 2)])
        loop = choose(loops[-3:])
        if self._chance(0.5) and self._copies * longest(loop) <= MOST_COPIES:
            self._copies *= longest(loop)
            self._move(choose(["unroll", "rfactor"] if loop.is_reduction else ["unroll"]), loop)
        if self._chance(0.3):
            self._move("specialize", choose(loops), self._chance(0.5))
        self._hosts += [loop for loop in loops if loop.kind != LoopKind.VECTOR]

    def _store(self, tensor):
        axes = list(range(len(tensor.shape)))
        if axes and self._chance(0.3):
            self._random.shuffle(axes)
            panels = (self._random.choice(axes), self._random.choice([2, 3, 8, 16])) if self._chance(0.5) else ()
            self._move("store_as", tensor, Layout(tuple(axes), *panels))
        if self._hosts and self._chance(0.05):
            after, during = sorted(self._random.choices(range(len(self._hosts)), k=2))
            self._move("prefetch", tensor, self._hosts[after], self._hosts[during], 64)
