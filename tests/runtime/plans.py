"""Small plans and kernels, written by hand, that exercise the runtime without the compiler."""

import numpy as np

from tensorkiln.codegen.tiers import Tier
from tensorkiln.compiler.bundling import assemble
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.translation_units import TranslationUnits
from tensorkiln.core.dtypes import F32, I64
from tensorkiln.core.target import host
from tensorkiln.plan.plan import Action, Call, Dimension, Location, Plan, Port, Requirement, Space, Verb
from tensorkiln.plan.sizes import Opcode, SizeProgram
from tensorkiln.plan.weights import WeightPool
from tensorkiln.toolchain.build import Compilers

PRELUDE = "#include <stdint.h>\n"
WIDTH = 4

BODIES = {
    "twice": "((float *)buffers[1])[task] = 2 * ((float *)buffers[0])[task];",
    "scale_row": """
        float *x = buffers[0], *w = buffers[1], *y = buffers[2], *row = scratch;
        for (int i = 0; i < 4; i++) row[i] = x[4 * task + i] * w[i];
        for (int i = 0; i < 4; i++) y[4 * task + i] = row[i];""",
    # Each task reads what another worker wrote, so a step that starts early gives a wrong answer.
    "flip_rows": """
        float *x = buffers[0], *y = buffers[1];
        for (int i = 0; i < 4; i++) y[4 * task + i] = x[4 * (sizes[0] - 1 - task) + i] + 1;""",
    "flip_all": """
        float *x = buffers[0], *y = buffers[1];
        for (int64_t i = 0; i < 4 * sizes[0]; i++) y[i] = x[4 * (sizes[0] - 1 - i / 4) + i % 4] + 1;""",
    "sum_rows": """
        float *x = buffers[0], *y = buffers[1];
        y[task] = x[4 * task] + x[4 * task + 1] + x[4 * task + 2] + x[4 * task + 3];""",
    "has_no_nan": """
        float *x = buffers[0];
        *(uint8_t *)buffers[1] = sizes[0] == 0 || x[0] == x[0];""",
    "add": "((float *)buffers[2])[task] = ((float *)buffers[0])[task] + ((float *)buffers[1])[task];",
    "write_sizes": "((int64_t *)buffers[0])[task] = sizes[task];",
}
FUNCTIONS = {
    name: f"void {name}(void *const *buffers, const int64_t *sizes, int64_t task, void *scratch) {{ {body}\n}}\n"
    for name, body in BODIES.items()
}


def bundle_of(tiers, prelude, options):
    with Compilers() as compilers:
        return assemble(tiers, TranslationUnits(prelude, options, compilers))


def build(plan, name="net", target=None, functions=FUNCTIONS, **forms):
    target = target or host()
    return bundle_of([Tier(target, plan, functions)], PRELUDE, Options(name=name, target=target.name, **forms))


def layers(weights=(1, 2, 3, 4), flips=5, input_name="x", message="x starts with NaN", whole=()):
    """x[rows, 4] is scaled by twice the weights, flipped and incremented `flips` times, and summed by row.

    The flips whose numbers are in `whole` are one task each.
    """
    sizes, pool = SizeProgram(), WeightPool()
    rows, zero, one, width = sizes.dimension(0), sizes.constant(0), sizes.constant(1), sizes.constant(WIDTH)
    stride = sizes.apply(Opcode.MUL, rows, sizes.constant(64))
    offsets = [sizes.constant(64), sizes.apply(Opcode.ADD, stride, sizes.constant(64))]
    stored = np.array(weights, np.float32).view(np.uint8)
    weight = Location(Space.WEIGHTS, pool.add("w", stored.size, lambda into: np.copyto(into, stored)))
    x, y, sums = Location(Space.INPUT, 0), Location(Space.OUTPUT, 0), Location(Space.OUTPUT, 1)
    doubled, flag = Location(Space.DERIVED, 0), Location(Space.ARENA, zero)
    chain = [*(Location(Space.ARENA, offsets[i % 2]) for i in range(flips)), y]
    forms = [("flip_all", one) if i in whole else ("flip_rows", rows) for i in range(flips)]
    steps = (
        Call("has_no_nan", (x, flag), (rows,), one),
        Call("scale_row", (x, doubled, chain[0]), (), rows),
        Call("twice", (x, y), (), zero),
        *(Call(name, (chain[i], chain[i + 1]), (rows,), tasks) for i, (name, tasks) in enumerate(forms)),
        Call("sum_rows", (y, sums), (), rows),
    )
    return Plan(
        dimensions=(Dimension("rows", 0, 100_000, 3),),
        sizes=sizes,
        requirements=(),
        inputs=(Port(input_name, F32, ("rows", WIDTH), (rows, width)),),
        outputs=(Port("y", F32, ("rows", WIDTH), (rows, width)), Port("sums", F32, ("rows",), (rows,))),
        setup=(Call("twice", (weight, doubled), (), width),),
        steps=steps,
        actions=(Action(Verb.RUN, 0, len(steps)), Action(Verb.CHECK, message=message, source=flag)),
        arena_bytes=sizes.apply(Opcode.ADD, offsets[1], stride),
        scratch_bytes=sizes.constant(16),
        derived_bytes=16,
        weights=pool,
    )


def layers_reference(x, weights=(1, 2, 3, 4), flips=5):
    y = (x * np.float32(2) * np.array(weights, np.float32))[:: (-1) ** flips] + flips
    return {"y": y, "sums": y.sum(axis=1)}


def rows_of(count, seed=0):
    """Small whole numbers, for which float arithmetic is exact."""
    return np.random.default_rng(seed).integers(-99, 99, (count, WIDTH)).astype(np.float32)


def stateless(sizes, dimensions, inputs, outputs, steps, requirements=()):
    zero = sizes.constant(0)
    actions = (Action(Verb.RUN, 0, len(steps)),)
    return Plan(dimensions, sizes, requirements, inputs, outputs, (), steps, actions, zero, zero, 0, WeightPool())


def addition():
    """c[n] = a[n] + b[n], for an even n."""
    sizes = SizeProgram()
    n = sizes.dimension(0)
    a, b, c = (Port(name, F32, ("n",), (n,)) for name in "abc")
    step = Call("add", (Location(Space.INPUT, 0), Location(Space.INPUT, 1), Location(Space.OUTPUT, 0)), (), n)
    odd = sizes.apply(Opcode.MUL, sizes.apply(Opcode.MOD, n, sizes.constant(2)), sizes.constant(-1))
    return stateless(sizes, (Dimension("n", 2, 1000, 2),), (a, b), (c,), (step,), (Requirement(odd, "n must be even"),))


def slot_values(sizes):
    """Outputs every slot of a size program. Its two dimensions are the lengths of empty inputs."""
    a, b, zero = sizes.dimension(0), sizes.dimension(1), sizes.constant(0)
    slots = tuple(range(len(sizes.instructions)))
    count = sizes.constant(len(slots))
    return stateless(
        sizes,
        tuple(Dimension(name, 0, 2**31 - 1, 1) for name in "ab"),
        (Port("a", F32, ("a", 0), (a, zero)), Port("b", F32, ("b", 0), (b, zero))),
        (Port("values", I64, (len(slots),), (count,)),),
        (Call("write_sizes", (Location(Space.OUTPUT, 0),), slots, count),),
    )


def assert_right(model, x, **variant):
    np.testing.assert_equal(model.run({"x": x}), layers_reference(x, **variant))
