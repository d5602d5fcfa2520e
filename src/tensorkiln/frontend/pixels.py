"""Makes a model take a picture of interleaved 8-bit pixels, and give one if its result is a picture."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tensorkiln.core.dtypes import F32, U8, Array
from tensorkiln.core.errors import ModelError
from tensorkiln.core.pixels import LONGEST_SIDE, Pixels, numbers_in
from tensorkiln.core.symbolic import Shape, Size, minimum, symbol
from tensorkiln.frontend.inputs import InputOptions, SizeOption, quoted
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.graph.types import TensorType
from tensorkiln.ops.composites.pixels import Span, resize_and_crop, reverse_channels, scale_and_shift, to_levels
from tensorkiln.ops.primitives.conversions import convert
from tensorkiln.ops.primitives.reindex import move_axis, reshape

_CHANNEL_COUNTS = (1, 3)
_TYPICAL_HEIGHT, _TYPICAL_WIDTH = 768, 1024


class PixelOptions(InputOptions):
    """Binds the model's picture input to a value that is computed from pixels."""

    def __init__(
        self, shapes: Mapping[str, Sequence[SizeOption]] | None, constants: Mapping[str, object] | None, pixels: Pixels
    ) -> None:
        super().__init__(shapes, constants)
        if not isinstance(pixels, Pixels):
            raise ModelError(f"pixels must be a tensorkiln.images.Pixels, not {type(pixels).__name__}")
        self._pixels = pixels
        self._pictures: dict[str, Value] = {}
        """What the model sees of each input that looks like a picture."""

    def add_input(self, graph: Graph, name: str, type: TensorType) -> Value:
        if len(type.shape) == 4 and not any(isinstance(size, int) for size in type.shape[1:]):
            # Some exporters leave even the channels open.
            type = TensorType(type.dtype, (type.shape[0], 3, *type.shape[2:])) if type.dtype.is_float else type
        axis = _channel_axis(type.shape, (1, 3))
        if axis is None or not (type.dtype.is_float or type.dtype == U8):
            return super().add_input(graph, name, type)
        batch, height, width = (size for place, size in enumerate(type.shape) if place != axis)
        picture = self._fitted(graph, name, (batch, height, width, type.shape[axis]))
        picture = reverse_channels(picture) if self._pixels.bgr else picture
        if type.dtype != U8:
            picture = scale_and_shift(picture, *self._encoding(type.shape[axis]))
        elif {*numbers_in(self._pixels.mean)} != {0} or {*numbers_in(self._pixels.std)} != {1}:
            raise ModelError(f"input {name!r} is uint8, so it takes the levels as they are, with no mean or std")
        self._pictures[name] = move_axis(convert(picture, type.dtype), 3, axis)
        return self._pictures[name]

    def _fitted(self, graph: Graph, name: str, shape: Shape) -> Value:
        """A new input, resized and cropped for a model whose own input has this shape."""
        resize, crop = self._pixels.resize, self._pixels.crop
        if resize is None and crop is None:
            return graph.add_input(name, TensorType(U8, shape))
        batch, *declared, channels = shape
        height = symbol("picture_height", 1, LONGEST_SIDE, _TYPICAL_HEIGHT)
        width = symbol("picture_width", 1, LONGEST_SIDE, _TYPICAL_WIDTH)
        picture = graph.add_input(name, TensorType(U8, (batch, height, width, channels)))
        rows, columns = spans(self._pixels, height, width, declared)
        for span, wanted in zip((rows, columns), declared, strict=True):
            if isinstance(wanted, int) and span.length != wanted:
                raise ModelError(
                    f"the model takes {_format(*declared)} pixels, not {_format(rows.length, columns.length)}"
                )
            graph.require(span.resized - span.length, f"the picture is smaller than the crop, {span.length} pixels")
        with graph.deriving_from(["(resize)"]):
            return resize_and_crop(picture, rows, columns)

    def _encoding(self, channels: Size) -> tuple[Array, Array]:
        """The scale and the shift that turn a level into the model's number."""
        (low, high), mean, std = (
            np.array(numbers_in(x)) for x in (self._pixels.range, self._pixels.mean, self._pixels.std)
        )
        if channels == 1 and max(mean.size, std.size) > 1:
            raise ModelError("the model takes one channel, so mean and std must be one number each")
        return (high - low) / 255 / std, (low - mean) / std

    def finish(self, graph: Graph) -> None:
        """Check that the model takes one picture. If it also gives one and nothing else, make that pixels."""
        # A frontend may have tried the inputs out in other graphs.
        self._pictures = {name: seen for name, seen in self._pictures.items() if seen.graph is graph}
        if not self._pictures:
            inputs = quoted(f"{name}: {value.type}" for name, value in graph.inputs.items())
            raise ModelError(
                f"no input is a picture, of floats in NCHW or NHWC with 1 or 3 channels; there are {inputs}"
            )
        if len(self._pictures) > 1:
            raise ModelError(
                f"only one input may be a picture, but all of these look like one: {quoted(self._pictures)}"
            )
        ((name, result), *others), (seen,) = graph.outputs.items(), self._pictures.values()
        if others or (picture := _as_picture(result, seen)) is None:
            return
        if picture.dtype != U8:
            picture = to_levels(convert(picture, F32), *self._decoding(picture.shape[3], seen))
        graph.set_output(name, reverse_channels(picture) if self._pixels.bgr else picture)

    def _decoding(self, channels: Size, seen: Value) -> tuple[Array, Array]:
        """The inverse of the encoding. A result with other channels than the input, such as a mask, has no mean."""
        if channels == seen.shape[_channel_axis(seen.shape, (1, 3)) or 0]:
            scale, shift = self._encoding(channels)
            return 1 / scale, -shift / scale
        low, high = numbers_in(self._pixels.range)
        return np.array(255 / (high - low)), np.array(-255 * low / (high - low))


def spans(pixels: Pixels, height: Size, width: Size, declared: Sequence[Size] = (-1, -1)) -> tuple[Span, Span]:
    """Of the rows and the columns. A shorter side with no crop is cropped to whatever sizes the model has fixed."""
    resize, crop = pixels.resize, pixels.crop
    resized: Sequence[Size] = (height, width)
    if isinstance(resize, tuple | list):
        resized = (int(resize[1]), int(resize[0]))
    elif resize is not None:
        resized = [side * int(resize) // minimum(height, width) for side in resized]
    kept = resized
    if crop is not None:
        kept = (int(crop[1]), int(crop[0])) if isinstance(crop, tuple | list) else (int(crop), int(crop))
    elif not isinstance(resize, tuple | list):
        kept = [own if isinstance(own, int) and own > 0 else size for own, size in zip(declared, resized, strict=True)]
    return Span(resized[0], kept[0]), Span(resized[1], kept[1])


def _format(height: Size, width: Size) -> str:
    return f"{width}x{height}"


def _channel_axis(shape: Shape, candidates: Sequence[int]) -> int | None:
    return next((axis for axis in candidates if shape[axis] in _CHANNEL_COUNTS), None) if len(shape) == 4 else None


def _as_picture(result: Value, seen: Value) -> Value | None:
    """The result with its channels last, if it is a picture. `seen` is the model's input."""
    if not (result.dtype.is_float or result.dtype == U8):
        return None
    is_planar = _channel_axis(seen.shape, (1, 3)) == 1
    if result.rank == 3 and result.shape[1:] == (seen.shape[2:] if is_planar else seen.shape[1:3]):
        return reshape(result, (*result.shape, 1))
    axis = _channel_axis(result.shape, (1, 3) if is_planar else (3, 1))
    # The scores of a classifier may keep the axes of the picture that was pooled, with size 1.
    if axis is None or any(size == 1 for place, size in enumerate(result.shape) if place not in (0, axis)):
        return None
    return move_axis(result, axis, 3)
