"""The Fourier transform, and the parts of its complex results."""

from tensorkiln.core.dtypes import F32
from tensorkiln.core.errors import ModelError
from tensorkiln.frontend.tflite.registry import Ints, Node, translates
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites import packed_complex
from tensorkiln.ops.composites.fourier import dft
from tensorkiln.ops.composites.shaping import unsqueeze, unstack
from tensorkiln.ops.primitives import elementwise as ew


@translates("RFFT2D", takes_complex=True)
def real_transform(x: Value, lengths: Ints) -> Value:
    if x.rank < 2 or len(lengths) != 2 or x.dtype != F32:
        raise ModelError(f"cannot transform {x.type} at the lengths {list(lengths)}")
    spectrum = dft(unsqueeze(x, [x.rank]), x.rank - 1, lengths[1], inverse=False, onesided=True)
    if (lengths[0], x.shape[-2]) != (1, 1):
        spectrum = dft(spectrum, x.rank - 2, lengths[0], inverse=False, onesided=False)
    return packed_complex.joined(*unstack(spectrum, x.rank, 2))


@translates("REAL", "IMAG", takes_complex=True)
def part(x: Value, *, node: Node) -> Value:
    return packed_complex.parts(x)[node.operator.kind == "IMAG"]


@translates("COMPLEX_ABS", takes_complex=True)
def magnitude(x: Value) -> Value:
    return ew.sqrt(ew.add(*(ew.multiply(each, each) for each in packed_complex.parts(x))))
