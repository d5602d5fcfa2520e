"""Walks the plans of random graphs, noting what each byte range holds: every step must find what it reads intact.

The kernels are stand-ins that offer to overwrite any input, which gives the planner every chance to do harm.
"""

import random

import pytest

from compiler.random_graphs import random_graph
from models import parse
from property_tests import seeds
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import optimize
from tensorkiln.core.progress import Progress
from tensorkiln.graph.types import Dimensions
from tensorkiln.plan.kernels import CompiledGroup, CompiledKernel, Operand, Routine
from tensorkiln.plan.plan import Space
from tensorkiln.plan.planner import make_plan


def routine(reads, writes):
    return Routine("f", "", reads, writes, sizes=(), tasks=1, scratch_bytes=0, runs_once=False, may_overwrite=reads)


def stand_in(group, has_temporary):
    reads = tuple(Operand(x.type.bytes, n) for n, x in enumerate(group.inputs) if x.operands)
    result, temporary = Operand(group.output.type.bytes), Operand(group.output.type.bytes)
    routines = (
        [routine(reads, temporary), routine((*reads, temporary), result)] if has_temporary else [routine(reads, result)]
    )
    return CompiledGroup(group, CompiledKernel(group.key, "", 1.0, tuple(routines)))


def walk(graph, groups, plan, sizes):
    """Returns how many steps wrote over something that they read."""
    dimensions, slots = Dimensions(dict(zip(graph.dimensions, sizes, strict=True))), plan.sizes.evaluate(sizes)
    intact, in_place = {}, 0
    routines = [(compiled, each) for compiled in groups for each in compiled.kernel.routines]
    for (compiled, step), call in zip(routines, plan.steps, strict=True):
        names = compiled.arguments | {compiled.kernel.routines[-1].writes: compiled.group.output}
        spans = {
            names.get(operand, operand): range(slots[place.index], slots[place.index] + dimensions.size(operand.bytes))
            for operand, place in zip((*step.reads, step.writes), call.buffers, strict=True)
            if place.space == Space.ARENA
        }
        result = names.get(step.writes, step.writes)
        written = spans.pop(result, range(0))
        assert written.stop <= slots[plan.arena_bytes]
        for name, span in spans.items():
            assert intact.get(name) == span, f"{name} is gone before its last use"
            assert span == written or not overlap(span, written)
            in_place += overlap(span, written)
        intact = {name: span for name, span in intact.items() if not overlap(span, written)} | {result: written}
    assert all(passed in intact for passed, _ in graph.checks)
    return in_place


def overlap(a, b):
    return max(a.start, b.start) < min(a.stop, b.stop)


@pytest.mark.parametrize("seed", seeds(60))
def test_no_step_clobbers_a_value_that_is_still_needed(seed):
    model, feeds, *_ = random_graph(seed)
    optimized, generator = optimize(model, Options(), Progress()), random.Random(seed)
    graph, groups = optimized.graph, [stand_in(group, generator.random() < 0.3) for group in optimized.groups]
    plan = make_plan(graph, groups, in_place=True).plan
    for feed in feeds:
        sizes = {size: n for name, x in graph.inputs.items() for size, n in zip(x.shape, feed[name].shape, strict=True)}
        walk(graph, groups, plan, [sizes[dimension] for dimension in graph.dimensions])


@pytest.mark.parametrize(("in_place", "overwrites"), [(True, 2), (False, 0)])
def test_only_a_value_that_dies_is_overwritten(in_place, overwrites):
    body = "a = Softmax(x) b = Softmax(a) c = Softmax(b) d = MatMul(c, a) y = Softmax(d)"
    optimized = optimize(parse(f"(float[3,3] x) => (float[] y) {{ {body} }}"), Options(strict_math=True), Progress())
    groups = [stand_in(group, has_temporary=False) for group in optimized.groups]
    assert walk(optimized.graph, groups, make_plan(optimized.graph, groups, in_place).plan, []) == overwrites
