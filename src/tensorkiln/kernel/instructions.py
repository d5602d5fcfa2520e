"""The instructions that a CPU multiplies matrices with, as rows of data.

Each dot product works on 32-bit lanes that hold several narrow integers, multiplies those pair by pair, and adds all
the products to the lane's accumulator, `total`. None rounds or saturates: x86's `pmaddubsw` could, so it gets only
weights that are too small to. ARM's multiply-add of float16 is the exception: it has 16-bit lanes, and rounds each sum.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensorkiln.core.dtypes import F16, F32, I8, I16, I32, I64, U8, U16, DType
from tensorkiln.core.symbolic import Size
from tensorkiln.core.target import Target
from tensorkiln.kernel.expr import Accumulating, Application, Expr, Load, constant, fma


@dataclass(frozen=True)
class MultiplyAdd:
    """The product of two floats, which C can express. Its fields mean what those of `DotProduct` do."""

    slots: float = 1
    temporaries: int = 0

    @property
    def slots_per_product(self) -> float:
        return 1

    def __call__(self, left: Expr, right: Expr) -> Expr:
        return left * right


@dataclass(frozen=True)
class DotProduct:
    name: str
    needs: str
    """A feature of the target."""
    left: DType
    right: DType
    spelling: str
    """A C statement that adds to the vector `{total}`, from `{right}` and the vector `{left}` or scalar `{word}`.

    On a target without vectors, all are scalars. With no spelling, its meaning is printed.
    """
    slots: float = 1
    """How long it keeps the multipliers busy, in fused multiply-adds."""
    temporaries: int = 0
    """The registers that it needs beside its operands."""
    addition: str = ""
    """If `spelling` only sets `{total}` to the products: the statement that adds `{products}` to `{total}`."""
    needs_small_pairs: bool = False
    """It adds pairs of products in 16 bits."""
    keeps_pairs: bool = False
    """It adds to the two halves of a lane apart, a pair of products to each, and they wrap around at 16 bits."""
    accumulator: DType = I32
    """The type of a lane. Expressions hold a narrow type as its bits."""
    by_lane: int = 0
    """If it takes `{word}` from any lane of a register: how many one load brings."""
    rows: int = 1
    """With two, its left operand is a `RowPair`, and each half of a lane of the accumulator is one row's."""
    words: int = 1
    """With more, each operand is a `WordRun` of that many, and all their products go to one sum."""

    @property
    def depth(self) -> int:
        return self.accumulator.bytes // self.right.bytes

    @property
    def slots_per_product(self) -> float:
        return self.slots / self.depth * self.accumulator.bytes / self.rows / F32.bytes

    def __call__(self, left: Expr, right: Expr) -> Expr:
        return Dot(self, constant(self.accumulator.storage, 0), left, right)

    def meaning(self, total: Expr, left: Expr, right: Expr) -> Expr:
        if self.accumulator == F16:
            return narrowed(fma(widened(left), widened(right), widened(total)))
        if isinstance(left, WordRun):
            for pair in zip(left.children, right.children, strict=True):
                total = self._plus_products(total, *pair)
            return total
        if not isinstance(left, RowPair):
            return self._plus_products(total, left, right)
        sums = (self._plus_products(part(total, n, I32), row, right) for n, row in enumerate(left.operands))
        return Word(self.accumulator, tuple(each.cast(I32) for each in sums))

    def _plus_products(self, total: Expr, left: Expr, right: Expr) -> Expr:
        products = [part(left, n, self.left) * part(right, n, self.right) for n in range(self.depth)]
        if self.keeps_pairs:
            return (sum(products[:2], total) & 0xFFFF) | (sum(products[2:], total >> 16) << 16)
        return sum(products, total)


Instruction: TypeAlias = MultiplyAdd | DotProduct
"""What a CPU's microkernel is made of."""


@dataclass(frozen=True, eq=False)
class Dot(Accumulating):
    instruction: DotProduct
    total: Expr
    left: Expr
    right: Expr

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "dtype", self.total.dtype)

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.total, self.left, self.right

    def rebuilt(self, children: Sequence[Expr], sizes: Sequence[Size]) -> Expr:
        return Dot(self.instruction, *children)

    def onto(self, total: Expr) -> Expr:
        assert self.total is constant(self.dtype, 0)
        return Dot(self.instruction, total, self.left, self.right)

    @property
    def products(self) -> Expr:
        return self.instruction(self.left, self.right)

    @property
    def takes_two_instructions(self) -> bool:
        return bool(self.instruction.addition) and self is not self.products


@dataclass(frozen=True, eq=False)
class DotAddition(Expr):
    """The second instruction of a dot product that takes two."""

    instruction: DotProduct
    total: Expr
    products: Expr
    dtype = I32

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.total, self.products

    def rebuilt(self, children: Sequence[Expr], sizes: Sequence[Size]) -> Expr:
        return DotAddition(self.instruction, *children)


@dataclass(frozen=True, eq=False)
class Word(Application):
    """Integers side by side in a wider one, the first lowest. It is a single load if they lie so in memory."""

    dtype: DType
    operands: tuple[Expr, ...]

    @property
    def first_load(self) -> Load | None:
        """If that is how they lie."""
        first = self.operands[0]
        if not isinstance(first, Load):
            return None
        return first if all(x is first.rebuilt((), [first.offset + n]) for n, x in enumerate(self.operands)) else None

    def meaning(self) -> Expr:
        bits = self.operands[0].dtype.bits
        word, *others = (each.cast(DType(f"uint{bits}")).cast(self.dtype) for each in self.operands)
        for number, each in enumerate(others, 1):
            word = word | (each << bits * number)
        return word


@dataclass(frozen=True, eq=False)
class RowPair(Word):
    """Two rows' words, which fill a register. It is only ever the left operand of a `Dot`, and has the type of one."""


@dataclass(frozen=True, eq=False)
class WordRun(Word):
    """Consecutive words along the depth, which fill a register. Like a `RowPair`, it has the type of one."""


@dataclass(frozen=True, eq=False)
class Float16Conversion(Application):
    """Between float32 and the bits of a float16, by ARM's or AVX2's instruction. conversions.py serves all targets."""

    dtype: DType
    operands: tuple[Expr, ...]


def widened(bits: Expr) -> Expr:
    return Float16Conversion(F32, (bits,))


def narrowed(x: Expr) -> Expr:
    return Float16Conversion(U16, (x,))


@dataclass(frozen=True, eq=False)
class PowerScaling(Application):
    """`maths.times_two_to_the` of float32, which AVX-512 has as one instruction."""

    dtype: DType
    operands: tuple[Expr, ...]


def scaled_by_power(x: Expr, n: Expr) -> Expr:
    return PowerScaling(F32, (x, n))


def part(word: Expr, number: int | Expr, dtype: DType) -> Expr:
    """One of the integers of this type that a wider one holds, counting from the lowest."""
    above = word.dtype.bits - dtype.bits
    if dtype.is_signed:
        return (word << (above - dtype.bits * number)) >> above
    return (word >> dtype.bits * number) & dtype.limits[1]


def _x86(mnemonic: str, registers: str, unsigned: str = "left", signed: str = "right") -> str:
    operands = f'"+{registers}"({{total}}) : "{registers}"({{{unsigned}}}), "{registers}"({{{signed}}})'
    return f'__asm__("{mnemonic} %2, %1, %0" : {operands});'


def _arm(mnemonic: str) -> str:
    """By lane, since a load that duplicates the word would take a slot of the vector units."""
    return f'__asm__("{mnemonic} %0.4s, %1.16b, %2.4b[0]" : "+w"({{total}}) : "w"({{right}}), "w"({{word}}));'


# These are assembly because the optimiser would regroup a builtin's additions, and spill the tile.
DOT_PRODUCTS = (
    DotProduct("vpdpbusd", "avx512vnni", U8, I8, _x86("vpdpbusd", "v")),
    DotProduct("vpdpwssd", "avx512vnni", I16, I16, _x86("vpdpwssd", "v")),
    DotProduct("vex vpdpbusd", "avxvnni", U8, I8, _x86("%{{vex%}} vpdpbusd", "x")),
    DotProduct("vex vpdpwssd", "avxvnni", I16, I16, _x86("%{{vex%}} vpdpwssd", "x")),
    DotProduct(
        "vpmaddubsw",
        "avx2",
        U8,
        I8,
        '{{ __typeof__({total}) pairs; __asm__("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0" '
        ': "+v"({total}), "=&v"(pairs) : "v"({left}), "v"({right}), "v"(TK_SPLAT(__typeof__(pairs), 0x10001))); }}',
        slots=2,
        temporaries=2,
        needs_small_pairs=True,
    ),
    DotProduct(
        "vpmaddwd",
        "avx2",
        I16,
        I16,
        '__asm__("vpmaddwd %2, %1, %0" : "=v"({total}) : "v"({left}), "v"({right}));',
        slots=1.2,
        temporaries=1,
        addition='__asm__("vpaddd %1, %0, %0" : "+v"({total}) : "v"({products}));',
    ),
    DotProduct(
        "pmaddwd",
        "sse2",
        I16,
        I16,
        '{{ i32x4 pairs = {left}; __asm__("pmaddwd %2, %1; paddd %1, %0" '
        ': "+x"({total}), "+&x"(pairs) : "x"({right})); }}',
        slots=1.5,
        temporaries=1,
    ),
    DotProduct("sudot", "i8mm", U8, I8, _arm("sudot")),
    DotProduct("sdot", "dotprod", I8, I8, _arm("sdot")),
    DotProduct(
        "smlal",
        "neon",
        I16,
        I16,
        '__asm__("smlal %0.4s, %1.4h, %3.h[0]\\n smlal %0.4s, %2.4h, %3.h[1]" : "+&w"({total}) : '
        '"w"(__builtin_convertvector({right}, i16x4)), '
        '"w"(__builtin_convertvector({right} >> 16, i16x4)), "x"({left}));',
        slots=2,
        temporaries=5,
    ),
    DotProduct(
        "i32x4.dot_i16x8_s",
        "simd128",
        I16,
        I16,
        "{total} += __builtin_wasm_dot_s_i32x4_i16x8((i16x8){left}, (i16x8){right});",
        slots=1.5,
        temporaries=1,
    ),
    DotProduct(
        "vmlal.s16",
        "neonv7",
        I16,
        I16,
        '__asm__("vmlal.s16 %q0, %P1, %P3[0]\\n vmlal.s16 %q0, %P2, %P3[1]" : "+&w"({total}) : '
        '"w"(__builtin_convertvector({right}, i16x4)), '
        '"w"(__builtin_convertvector({right} >> 16, i16x4)), "x"(TK_SPLAT(i32x2, {word})));',
        temporaries=2,
    ),
    # Of Cortex-M's 14 general registers, the pointers and the widened operands leave room for a tile of 2 x 2.
    DotProduct(
        "smlad of bytes",
        "dsp",
        U8,
        I8,
        "{total} = __smlad(__uxtb16({word}), __sxtb16({right}), "
        "__smlad(__uxtb16(TK_ODD_BYTES({word})), __sxtb16(TK_ODD_BYTES({right})), {total}));",
        slots=2,
        temporaries=9,
    ),
    DotProduct("smlad", "dsp", I16, I16, "{total} = __smlad({word}, {right}, {total});", temporaries=7),
    DotProduct("bytes in C", "scalar", U8, I8, "", slots=4, temporaries=9),
    DotProduct("halves in C", "scalar", I16, I16, "", slots=2, temporaries=7),
    # The other way round, for activations that are signed.
    DotProduct("vpdpbusd, swapped", "avx512vnni", I8, U8, _x86("vpdpbusd", "v", "right", "left")),
    DotProduct("vex vpdpbusd, swapped", "avxvnni", I8, U8, _x86("%{{vex%}} vpdpbusd", "x", "right", "left")),
    DotProduct(
        "vpmaddubsw, swapped",
        "avx2",
        I8,
        U8,
        '{{ __typeof__({total}) pairs; __asm__("vpmaddubsw %2, %3, %1; vpaddw %1, %0, %0" '
        ': "+v"({total}), "=&v"(pairs) : "v"({left}), "v"({right})); }}',
        slots=1.2,
        temporaries=1,
        needs_small_pairs=True,
        keeps_pairs=True,
    ),
)
"""The best come first."""

# Each instruction is 2 columns x 2 rows x 8 terms, so four lanes take two. With the rows as its first operand, `usmmla`
# would need no signed activations, but a lane's sums would then belong to two columns.
MATRIX_MULTIPLY_ADD = DotProduct(
    "smmla",
    "i8mm",
    I8,
    I8,
    "{{ i64x2 low = TK_HALF({total}, 0), high = TK_HALF({total}, 1); "
    '__asm__("smmla %0.4s, %1.16b, %2.16b" : "+w"(low) : "w"(TK_HALF({right}, 0)), "w"({word})); '
    '__asm__("smmla %0.4s, %1.16b, %2.16b" : "+w"(high) : "w"(TK_HALF({right}, 1)), "w"({word})); '
    "{total} = __builtin_shufflevector(low, high, 0, 1, 2, 3); }}",
    temporaries=2,
    accumulator=I64,
    rows=2,
)

# It takes two cycles for its four words. Only the even registers can hold its sums.
RUN_DOT_PRODUCT = DotProduct(
    "vmladava.s8",
    "helium",
    I8,
    I8,
    '__asm__("vmladava.s8 %0, %q1, %q2" : "+Te"({total}) : "w"({word}), "w"({right}));',
    slots=0.5,
    temporaries=9,
    words=4,
)

FLOAT16_MULTIPLY_ADD = DotProduct(
    "fmla.8h",
    "dotprod",
    F16,
    F16,
    "{total} = TK_FLOAT16_FMA({word}, {right}, {total});",
    slots=9 / 8,  # With the addition after each chain.
    temporaries=2,
    accumulator=F16,
    by_lane=8,
)


def multiply_add_for(target: Target) -> MultiplyAdd:
    return MultiplyAdd() if target.has_fma else MultiplyAdd(slots=1.5, temporaries=1)


def dot_product_for(target: Target, right: DType | None = None, has_small_pairs: bool = False) -> DotProduct:
    """The target's best, or its best on operands of one type. Every target has one on int16."""
    exact = (each for each in DOT_PRODUCTS if has_small_pairs or not each.needs_small_pairs)
    return next(each for each in exact if each.needs in target.features and right in (None, each.right))


def signed_product_for(target: Target, bits: int) -> DotProduct:
    """The target's best for signed bytes on the left, and weights of so many bits."""
    exact = (each for each in DOT_PRODUCTS if each.left == I8 and (bits == 4 or not each.needs_small_pairs))
    return next((each for each in exact if each.needs in target.features), dot_product_for(target, I16))
