"""A plan and kernels, written by hand, that exercise the GPU runtime without the compiler."""

from functools import cache

import numpy as np

from runtime.plans import bundle_of
from tensorkiln.codegen.tiers import Tier
from tensorkiln.compiler.options import Options
from tensorkiln.core.dtypes import F32
from tensorkiln.core.target import find_target
from tensorkiln.plan.plan import Action, Call, Dimension, Location, Plan, Port, Space, Verb
from tensorkiln.plan.sizes import Opcode, SizeProgram
from tensorkiln.plan.weights import WeightPool

THREADS = 32
PRELUDES = {
    "opencl": "#define KERNEL __kernel\n#define G __global\n#define U64 ulong\n#define I get_global_id(0)\n"
    "#define WAIT\n",
    "cuda": '#define KERNEL extern "C" __global__\n#define G\n#define U64 unsigned long long\n'
    "#define I (blockIdx.x * blockDim.x + threadIdx.x)\n"
    "#if __CUDA_ARCH__ >= 900\n"
    '#define WAIT asm volatile("griddepcontrol.launch_dependents;\\n\\tgriddepcontrol.wait;" ::: "memory");\n'
    "#else\n#define WAIT\n#endif\n",
}
BODIES = {
    "add": "((G float *)(y + k))[I] = ((G float *)(a + i))[I] + ((G float *)(b + j))[I]",
    "scale": "((G float *)(y + k))[I] = ((G float *)(a + i))[I] * ((G float *)(b + j))[0]",
    "same": "(y + k)[0] = ((G float *)(a + i))[0] == ((G float *)(b + j))[0]",
}
FUNCTIONS = {
    name: f"KERNEL void {name}(G char *a, U64 i, G char *b, U64 j, G char *y, U64 k, int n) "
    f"{{ WAIT if (I < n) {body}; }}\n"
    for name, body in BODIES.items()
}


def plan():
    """early = 6 x, and late = early + z. The 6 is derived from a weight, and a check refuses NaN in x[0]."""
    sizes, pool = SizeProgram(), WeightPool()
    n, zero, one = sizes.dimension(0), sizes.constant(0), sizes.constant(1)
    blocks = sizes.apply(Opcode.DIV, sizes.apply(Opcode.ADD, n, sizes.constant(THREADS - 1)), sizes.constant(THREADS))
    size, start = sizes.apply(Opcode.MUL, n, sizes.constant(4)), sizes.constant(64)
    pool.add("unused", 4, lambda into: None)
    three = Location(Space.WEIGHTS, pool.add("w", 4, lambda into: into.view(np.float32).fill(3)))
    x, z, early, late = (Location(space, number) for space in (Space.INPUT, Space.OUTPUT) for number in (0, 1))
    six, flag, total = Location(Space.DERIVED, 0), Location(Space.ARENA, zero), Location(Space.ARENA, start)
    steps = (
        Call("same", (three, three, flag), (one,), one),
        Call("same", (x, x, flag), (one,), sizes.apply(Opcode.MIN, n, one)),
        Call("scale", (x, six, early), (n,), blocks),
        Call("add", (early, z, total), (n,), blocks),
    )
    return Plan(
        dimensions=(Dimension("n", 0, 2**28, 3),),
        sizes=sizes,
        requirements=(),
        inputs=tuple(Port(name, F32, ("n",), (n,)) for name in ("x", "z")),
        outputs=tuple(Port(name, F32, ("n",), (n,)) for name in ("early", "late")),
        setup=(Call("add", (three, three, six), (one,), one),),
        steps=steps,
        actions=(
            Action(Verb.RUN, 0, len(steps)),
            Action(Verb.CHECK, message="x starts with NaN", source=flag),
            Action(Verb.COPY, size, source=total, destination=late),
        ),
        arena_bytes=sizes.apply(Opcode.ADD, start, size),
        scratch_bytes=zero,
        derived_bytes=64,
        weights=pool,
    )


@cache
def build(name, prelude="", threads=THREADS, shared_bytes=0, **forms):
    target = find_target(name)
    tier = Tier(target, plan(), FUNCTIONS, dict.fromkeys(FUNCTIONS, threads), {"scale": shared_bytes})
    return bundle_of([tier], prelude or PRELUDES[target.device], Options(name="net", target=name, **forms))


def feed_of(n, seed=0):
    """Small whole numbers, for which float arithmetic is exact."""
    return dict(zip("xz", np.random.default_rng(seed).integers(-99, 99, (2, n)).astype(np.float32), strict=True))


def expected(feed):
    return {"early": 6 * feed["x"], "late": 6 * feed["x"] + feed["z"]}


def assert_right(model, n, seed=0):
    feed = feed_of(n, seed)
    np.testing.assert_equal(model.run(feed), expected(feed))
