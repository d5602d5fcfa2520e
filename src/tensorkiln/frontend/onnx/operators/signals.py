"""Fourier transforms and filter banks. The window functions have function bodies."""

from tensorkiln.core.dtypes import F32, F64, DType
from tensorkiln.core.symbolic import Size
from tensorkiln.frontend.onnx.registry import translates
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites import fourier
from tensorkiln.ops.composites.mel import mel_filters
from tensorkiln.ops.composites.shaping import along_axis, unsqueeze
from tensorkiln.ops.primitives.conversions import convert, widened
from tensorkiln.ops.primitives.elementwise import multiply
from tensorkiln.ops.primitives.primitive import normalize_axis


@translates("DFT", 17)
def dft_by_attribute(
    x: Value, length: Size | None = None, *, axis: int = 1, inverse: bool = False, onesided: bool = False
) -> Value:
    return dft(x, length, axis, inverse=inverse, onesided=onesided)


@translates("DFT", 20)
def dft(
    x: Value, length: Size | None = None, axis: int = -2, *, inverse: bool = False, onesided: bool = False
) -> Value:
    axis = normalize_axis(axis, x.rank)
    if length is None:
        length = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    return fourier.dft(x, axis, length, inverse, onesided)


@translates("STFT", 17)
def stft(
    signal: Value, step: int, window: Value | None = None, length: Size | None = None, *, onesided: bool = True
) -> Value:
    if signal.rank == 2:  # PyTorch leaves out the last axis of a real signal, and ONNX Runtime lets it.
        signal = unsqueeze(signal, [2])
    if length is None:
        length = window.shape[0] if window else signal.shape[1]
    frames = fourier.frames(signal, length, step)
    return fourier.dft(
        multiply(frames, along_axis(window, frames, 2)) if window else frames, 2, length, False, onesided
    )


@translates("MelWeightMatrix", 17)
def mel_weight_matrix(
    bands: Size, dft_length: Size, sample_rate: Value, lowest: Value, highest: Value, *, output_datatype: DType = F32
) -> Value:
    precision = F32 if output_datatype == F32 else F64
    filters = mel_filters(bands, dft_length, sample_rate, widened(lowest), widened(highest), precision)
    return convert(filters, output_datatype)
