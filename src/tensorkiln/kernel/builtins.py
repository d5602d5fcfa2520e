"""Values that a GPU computes in one instruction, by functions that its prelude defines."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.core.dtypes import F16, F32, I32, U32, DType
from tensorkiln.kernel.conversions import narrow_float, widen
from tensorkiln.kernel.expr import Application, Constant, Expr, Guard, constant, guard

_FROM_HALF, _TO_HALF = "from_half", "to_half"


@dataclass(frozen=True, eq=False)
class Builtin(Application):
    dtype: DType
    name: str
    operands: tuple[Expr, ...]


def from_half(x: Expr) -> Expr:
    return Builtin(F32, _FROM_HALF, (x,))


def to_half(x: Expr) -> Expr:
    """The nearest float16. What was widened from one, perhaps behind guards, needs no instruction."""
    match x:
        case Builtin(name=name, operands=(half,)) if name == _FROM_HALF:
            return half
        case Constant():
            return constant(F16, x.value)
        case Guard():
            return guard([x.margin], to_half(x.inside), to_half(x.outside))
    return Builtin(F16, _TO_HALF, (x,))


def spelled_out(conversion: Builtin) -> Expr:
    """One of those two, for a kernel that runs on the CPU beside the GPU."""
    assert conversion.name in (_FROM_HALF, _TO_HALF), f"only a GPU has {conversion.name}"
    (x,) = conversion.operands
    return widen(x) if conversion.name == _FROM_HALF else narrow_float(x, F16, saturate=False)


def holds_halves(x: Expr) -> bool:
    """Whether a float32 is sure to be one of the float16 numbers."""
    if isinstance(x, Guard):
        return all(map(holds_halves, x.children))
    return x is constant(F32, 0) or (isinstance(x, Builtin) and x.name == _FROM_HALF)


def shuffled(x: Expr, distance: int) -> Expr:
    """The value that `x` has in the lane whose number differs by this bit. All the warp's lanes must evaluate it."""
    return Builtin(x.dtype, "shuffle", (x, constant(I32, distance)))


def rough_exp2(x: Expr) -> Expr:
    """Within 2 ulp, and zero where the result would be subnormal. Only for CUDA."""
    return Builtin(F32, "rough_exp2", (x,))


def pair_of_halves(first: Expr, second: Expr) -> Expr:
    """Both rounded to float16, in one word with the first lowest. Only for CUDA."""
    return Builtin(U32, "pair_of_halves", (first, second))
