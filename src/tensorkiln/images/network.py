"""A model that is compiled for pixels, and what it makes of each size of picture."""

from __future__ import annotations

import math
from dataclasses import replace
from fractions import Fraction

from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model
from tensorkiln.core.dtypes import U8
from tensorkiln.core.errors import InputError, ModelError
from tensorkiln.core.indexing import is_static, static_shape
from tensorkiln.core.pixels import Pixels
from tensorkiln.core.progress import Progress
from tensorkiln.core.symbolic import Symbol, highest, lowest, product
from tensorkiln.frontend.inputs import quoted
from tensorkiln.frontend.pixels import spans
from tensorkiln.frontend.source import Source, import_model
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.graph.types import Dimensions
from tensorkiln.images.field import Field, NotLocal, field_along

Extent = tuple[int, int]
"""A height and a width. An `axis` here is 0 or 1, and says which."""
Box = tuple[float, float, float, float]
"""Left, top, right and bottom, as in Pillow."""

_PROBE = 1536
"""Longer than any useful halo, and a multiple of the usual strides: 2**9 * 3."""
_PROBE_ACROSS = 64
_MOST_PADDING = 512


class Network:
    def __init__(self, source: Source, options: Options, progress: Progress, leaves_resize: bool = False) -> None:
        """With `leaves_resize`, the caller resizes and crops, and can then pad the picture or cut it into tiles."""
        with progress.phase("import"):
            self.pixels = _complete(source, options)
        self._source, self._options, self.leaves_resize = source, options, leaves_resize
        inside = replace(self.pixels, resize=None, crop=None) if leaves_resize else self.pixels
        compilation = compile_model(source, replace(options, pixels=inside), progress)
        self.bundle, self._planned, self._graph = compilation.bundle, compilation.planned, compilation.optimized.graph
        self._picture, self._result = _ends(self._graph)
        self.channels = static_shape(self._picture.shape[3:])[0]
        self.makes_pictures = _is_picture(self._result)
        scores = product(size for size in self._result.shape if size != self._picture.shape[0])
        self.classes = scores if isinstance(scores, int) else None
        self.resizes = inside.resize is not None or inside.crop is not None
        if not self._dimensions((1, 1)).knows(self._result.type.elements):
            raise ModelError(f"the size of the result, {self._result.type}, depends on the data")
        self._fields: dict[tuple[int, int], Field | str] = {}
        self._usual: list[int] = [self.fixed(axis) or self._usual_length(axis) for axis in (0, 1)]
        """Lengths that the model accepts."""

    def leaving_resize(self, progress: Progress) -> Network:
        return Network(self._source, self._options, progress, leaves_resize=True)

    def _dimensions(self, extent: Extent) -> Dimensions:
        sizes = zip(self._picture.shape, (1, *extent), strict=False)
        return Dimensions({size: length for size, length in sizes if isinstance(size, Symbol)})

    def _probe(self, axis: int, length: int) -> Dimensions:
        return self._dimensions((length, self._usual[1]) if axis == 0 else (self._usual[0], length))

    def fixed(self, axis: int) -> int | None:
        size = self._picture.shape[1 + axis]
        return size if isinstance(size, int) else None

    def _accepts(self, axis: int, length: int) -> bool:
        """As far as this axis alone decides."""
        size = self._picture.shape[1 + axis]
        if not isinstance(size, Symbol):
            return size == length
        alone = Dimensions({size: length})
        margins = (margin for margin in self._graph.requirements if alone.knows(margin))
        return lowest(size) <= length <= highest(size) and all(alone.size(margin) >= 0 for margin in margins)

    def _usual_length(self, axis: int) -> int:
        return _PROBE_ACROSS if self.resizes else self.padded(axis, _PROBE_ACROSS)

    def padded(self, axis: int, length: int) -> int:
        """The next length that the model accepts. If none is near, the same, so that the model says what is wrong."""
        return next((n for n in range(length, length + _MOST_PADDING) if self._accepts(axis, n)), length)

    def result_shape(self, extent: Extent) -> tuple[int, ...]:
        dimensions = self._dimensions(extent)
        for margin, message in self._graph.requirements.items():
            if dimensions.knows(margin) and dimensions.size(margin) < 0:
                raise InputError(f"at {extent[1]}x{extent[0]} pixels, {message}")
        return dimensions.shape(self._result.shape)

    def result_length(self, axis: int, length: int) -> int:
        return self._probe(axis, length).size(self._result.shape[1 + axis])

    def workspace_bytes(self, extent: Extent) -> int:
        plan, dimensions = self._planned.plan, self._dimensions(extent)
        given = zip(self._planned.symbols, plan.dimensions, strict=False)
        sizes = [dimensions.size(symbol) if dimensions.knows(symbol) else each.typical for symbol, each in given]
        return plan.sizes.evaluate(sizes + [0] * plan.unknown_count)[plan.arena_bytes]

    def seen_extent(self, extent: Extent) -> Extent:
        """What the resize and the crop make of a picture."""
        rows, columns = spans(self.pixels, *extent)
        height, width, *resized = static_shape((rows.length, columns.length, rows.resized, columns.resized))
        if height > resized[0] or width > resized[1]:
            raise InputError(f"its {resized[1]}x{resized[0]} pixels are too few for a crop of {width}x{height}")
        return height, width

    def seen_part(self, extent: Extent) -> Box:
        """What the crop leaves of a picture."""
        rows, columns = (static_shape((s.start, s.start + s.length, s.resized)) for s in spans(self.pixels, *extent))
        top, bottom = (at * extent[0] / rows[2] for at in rows[:2])
        left, right = (at * extent[1] / columns[2] for at in columns[:2])
        return left, top, right, bottom

    def scale(self, axis: int) -> Fraction:
        """How much the result grows with each pixel of the picture."""
        if length := self.fixed(axis):
            return Fraction(self.result_length(axis, length), length)
        first = self.padded(axis, _PROBE)
        return Fraction(self.result_length(axis, 2 * first) - self.result_length(axis, first), first)

    def period(self, axis: int) -> int:
        """The distance between the lengths that the model accepts."""
        first = self.padded(axis, _PROBE)
        return self.padded(axis, first + 1) - first

    def field(self, axis: int, length: int) -> Field | str:
        """The receptive field in pictures of this length, or why tiles cannot give their exact result."""
        usual = self._field_at(axis, self.fixed(axis) or self.padded(axis, _PROBE))
        if isinstance(usual, str) or self.fixed(axis):
            return usual
        # Padding, and a resize to the size of another value, depend on what the strides leave over.
        stride = math.lcm(usual.stride, self.period(axis))
        probe = _PROBE // stride * stride + length % stride
        short, long = (self._field_at(axis, n) for n in (probe, probe + max(_PROBE // stride, 1) * stride))
        if isinstance(short, str) or isinstance(long, str):
            return short if isinstance(short, str) else long
        if not short.is_like(long) or stride % short.stride:
            return "the model's arithmetic depends on the size of the picture"
        return replace(short, stride=stride)

    def _field_at(self, axis: int, length: int) -> Field | str:
        if (axis, length) not in self._fields:
            try:
                self._fields[axis, length] = field_along(self._graph, 1 + axis, self._probe(axis, length))
            except NotLocal as reason:
                self._fields[axis, length] = str(reason)
        return self._fields[axis, length]


def _complete(source: Source, options: Options) -> Pixels:
    """With the resize or the crop that a model of a fixed size implies."""
    pixels = options.pixels or Pixels()
    if pixels.crop is not None or isinstance(pixels.resize, tuple | list):
        return pixels
    plain = replace(pixels, resize=None)
    picture, result = _ends(
        import_model(
            source, options.shapes, options.constants, options.outputs, pixels=plain, signature=options.signature
        )
    )
    if not is_static(picture.shape[1:3]):
        return pixels
    height, width = static_shape(picture.shape[1:3])
    if pixels.resize is not None:
        return replace(pixels, crop=(width, height))
    return pixels if _is_picture(result) else replace(pixels, resize=(width, height))


def _is_picture(result: Value) -> bool:
    return result.dtype == U8 and result.rank == 4 and result.shape[1:3] != (1, 1) and result.shape[3] in (1, 3)


def _ends(graph: Graph) -> tuple[Value, Value]:
    if len(graph.inputs) > 1:
        raise ModelError(f"the model has the inputs {quoted(graph.inputs)}; make all but the picture constants")
    if len(graph.outputs) > 1:
        raise ModelError(f"the model has the outputs {quoted(graph.outputs)}; say which one to keep")
    (picture,), (result,) = graph.inputs.values(), graph.outputs.values()
    if isinstance(batch := picture.shape[0], int) and batch != 1:
        raise ModelError(f"the model takes {batch} pictures at a time; give its input a shape with a batch of 1")
    if not _is_picture(result) and sum(size not in (1, batch) for size in result.shape) > 1:
        raise ModelError(f"the result, {result.type}, is neither a picture of 1 or 3 channels nor a list of scores")
    return picture, result
