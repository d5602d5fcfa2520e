"""Complex tensors, as a real part and an imaginary one, and the Fourier transforms that make most of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from tensorkiln.core.errors import UnsupportedError
from tensorkiln.core.symbolic import Size, product
from tensorkiln.frontend.torch.operators.arithmetic import atan2
from tensorkiln.frontend.torch.registry import Ints, Node, axis_of
from tensorkiln.frontend.torch.scalars import as_value
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites.fourier import dft
from tensorkiln.ops.composites.grids import full
from tensorkiln.ops.composites.indexing import take
from tensorkiln.ops.composites.shaping import unsqueeze
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.movement import concat
from tensorkiln.ops.primitives.reindex import broadcast_to


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value

    @staticmethod
    def of_pairs(x: Value) -> Complex:
        return Complex(*(take(x, x.graph.sizes(part), x.rank - 1) for part in (0, 1)))

    def as_pairs(self) -> Value:
        return concat([unsqueeze(part, [part.rank]) for part in (self.real, self.imag)], self.real.rank)


OnReals: TypeAlias = Callable[[list[Any]], Any]
"""The same operator's translation for real tensors, given all its arguments."""

_LINEAR_IN: dict[str, Ints] = {
    **dict.fromkeys(("view", "_unsafe_view", "permute", "unsqueeze", "squeeze", "expand", "repeat", "cat"), (0,)),
    **dict.fromkeys(("slice", "select", "split_with_sizes", "flip", "roll", "diagonal", "unfold"), (0,)),
    **dict.fromkeys(("index", "index_select", "gather", "sum", "mean", "cumsum", "neg", "scalar_tensor"), (0,)),
    **dict.fromkeys(("alias", "clone", "detach", "lift_fresh_copy", "_to_copy"), (0,)),
    **dict.fromkeys(("add", "sub", "copy", "slice_scatter", "select_scatter", "fill", "full_like"), (0, 1)),
    "index_put": (0, 2),
    "constant_pad_nd": (0, 2),
    "pad": (0, 3),
    "where": (1, 2),
    "full": (1,),
    "empty": (),
}
"""These treat the two parts separately. The positions are those of the arguments that have parts."""
_PRODUCTS = ("mul", "matmul", "mm", "bmm", "mv", "dot")


def _parts(x: Any) -> tuple[Any, Any]:
    if isinstance(x, list | tuple):
        real, imag = zip(*map(_parts, x), strict=True)
        return list(real), list(imag)
    if isinstance(x, Complex | complex):
        return x.real, x.imag
    return x, full(x.graph.constant(0, x.dtype), x.shape) if isinstance(x, Value) else 0


def _separately(on_reals: OnReals, arguments: list[Any], places: Ints) -> Any:
    real, imag = (
        on_reals([_parts(x)[part] if place in places else x for place, x in enumerate(arguments)]) for part in (0, 1)
    )
    return list(map(Complex, real, imag)) if isinstance(real, list) else Complex(real, imag)


def _product(times: Callable[[Any, Any], Value], x: Any, y: Any) -> Complex:
    (a, b), (c, d) = _parts(x), _parts(y)
    if not isinstance(y, Complex | complex):
        return Complex(times(a, y), times(b, y))
    if not isinstance(x, Complex | complex):
        return Complex(times(x, c), times(x, d))
    return Complex(ew.subtract(times(a, c), times(b, d)), ew.add(times(a, d), times(b, c)))


def _magnitude(z: Complex) -> Value:
    """In units of the larger part, since the squares of very large or small parts are out of range."""
    a, b = ew.absolute(z.real), ew.absolute(z.imag)
    larger, ratio = ew.maximum(a, b), ew.where(ew.equal(a, b), 1, ew.divide(ew.minimum(a, b), ew.maximum(a, b)))
    return ew.multiply(larger, ew.sqrt(ew.add(ew.multiply(ratio, ratio), 1)))


def _polar(radius: Value, angle: Value) -> Complex:
    return Complex(ew.multiply(radius, ew.cos(angle)), ew.multiply(radius, ew.sin(angle)))


def _quotient(node: Node, x: Any, y: Any) -> Complex:
    def promoted(z: Any) -> Complex:
        return Complex(*map(node.promoted, _parts(z)))

    def divided(z: Complex, by: Value) -> Complex:
        return Complex(ew.divide(z.real, by), ew.divide(z.imag, by))

    if not isinstance(y, Complex | complex):
        return divided(promoted(x), node.promoted(y))
    size = _magnitude(promoted(y))
    return divided(_product(ew.multiply, promoted(x), _conjugate(divided(promoted(y), size))), size)


def _conjugate(z: Complex) -> Complex:
    return Complex(z.real, ew.negate(z.imag))


def _transformed(pairs: Value, dims: Ints, inverse: bool) -> Value:
    for dim in dims:
        pairs = dft(pairs, dim, pairs.shape[dim], inverse, False)
    return pairs


def _normalized(x: Value, count: Size, normalization: int, inverse: bool) -> Value:
    """PyTorch divides by the number of samples to the power of 0, 1/2 or 1. An inverse `dft` has divided by it once."""
    halves, samples = normalization - 2 * inverse, as_value(x.graph, count, x.dtype)
    factor = ew.sqrt(samples) if halves % 2 else samples
    return x if halves == 0 else ew.divide(x, factor) if halves > 0 else ew.multiply(x, factor)


def _real_to_complex(x: Value, dims: Ints, normalization: int, onesided: bool) -> Complex:
    *others, last = axes = [axis_of(x, dim) for dim in dims]
    y = _transformed(dft(unsqueeze(x, [x.rank]), last, x.shape[last], False, onesided), others, False)
    return Complex.of_pairs(_normalized(y, product(x.shape[axis] for axis in axes), normalization, False))


def _complex_to_complex(z: Complex, dims: Ints, normalization: int, forward: bool) -> Complex:
    axes = [axis_of(z.real, dim) for dim in dims]
    y = _transformed(z.as_pairs(), axes, not forward)
    return Complex.of_pairs(_normalized(y, product(y.shape[axis] for axis in axes), normalization, not forward))


def _complex_to_real(z: Complex, dims: Ints, normalization: int, length: Size) -> Value:
    *others, last = axes = [axis_of(z.real, dim) for dim in dims]
    y = dft(_transformed(z.as_pairs(), others, True), last, length, True, True)
    y = take(y, y.graph.sizes(0), y.rank - 1)
    return _normalized(y, product(y.shape[axis] for axis in axes), normalization, True)


_OTHERS: dict[str, Callable[..., object]] = {
    "view_as_complex": Complex.of_pairs,
    "view_as_real": Complex.as_pairs,
    "complex": lambda real, imag: Complex(broadcast_to(real, imag.shape), broadcast_to(imag, real.shape)),
    "polar": _polar,
    "abs": _magnitude,
    "angle": lambda z: atan2(z.imag, z.real),
    "exp": lambda z: _polar(ew.exp(z.real), z.imag),
    **dict.fromkeys(("_conj", "conj_physical", "_conj_physical"), _conjugate),
    "_neg_view": lambda z: Complex(ew.negate(z.real), ew.negate(z.imag)),
    "_fft_r2c": _real_to_complex,
    "_fft_c2c": _complex_to_complex,
    "_fft_c2r": _complex_to_real,
}


def translate_complex(name: str, node: Node, arguments: list[Any], on_reals: OnReals | None) -> object:
    """An operator that takes or gives a complex tensor. `name` has neither namespace nor overload."""
    if name in _OTHERS:
        return _OTHERS[name](*arguments)
    if name == "div" and len(arguments) == 2:
        return _quotient(node, *arguments)
    if name == "reciprocal":
        return _quotient(node, 1, *arguments)
    if on_reals and name in ("sym_size", "sym_numel"):
        return on_reals([arguments[0].real, *arguments[1:]])
    if on_reals and name in _LINEAR_IN and node.gives_complex:
        return _separately(on_reals, arguments, _LINEAR_IN[name])
    if on_reals and name in _PRODUCTS:
        return _product(lambda a, b: on_reals([a, b]), *arguments)
    if on_reals and name == "einsum" and len(arguments[1]) == 2:
        return _product(lambda a, b: on_reals([arguments[0], [a, b], *arguments[2:]]), *arguments[1])
    raise UnsupportedError("this operator is not implemented for complex numbers")
