"""Fetching images from memory while a microkernel keeps the multipliers busy.

A task first reads its pixels, then multiplies, and then writes. With an image too large for L2, it would wait for
memory at both ends, and leave it idle in between. The processor's own prefetcher never runs a whole task ahead. So each
call of the microkernel fetches a share of the pixels that come next, a few cache lines in each pass.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.core.dtypes import DType
from tensorkiln.core.symbolic import Shape, Size, Substitution, Symbol, minimum, product, symbols_of, typical
from tensorkiln.core.target import Target
from tensorkiln.kernel.algorithm import Stage, Tensor, compute, define
from tensorkiln.kernel.expr import Lookup
from tensorkiln.kernel.schedule import Loop, Schedule
from tensorkiln.schedules.access import Access
from tensorkiln.schedules.costs import blocks, sized
from tensorkiln.schedules.family import Epilogue

_MOST_RUNS = 4
_MOST_BYTES_A_PASS = 512
"""With more, the layer has too little arithmetic to hide them, and a prefetch waits as a load would."""


class Stream(NamedTuple):
    """Memory in which the pixels of an image's row follow each other."""

    tensor: Tensor | None
    """None for the kernel's output."""
    axes: Sequence[Symbol]
    offset: Size
    """Of the pixel at `axes`."""
    pitch: int
    """The elements from one pixel to the next."""
    element_bytes: int


def streams_of(image: Stage, target: Target) -> list[Stream]:
    """Those that `image[..., pixel, channel]` reads or writes, of the arguments that will not be in L2."""
    access = Access(image)
    looked_up = {node.position for node in access.nodes if isinstance(node, Lookup)}
    places: dict[Tensor, Size] = {image: image.scatter.offset} if image.scatter else {}
    for read, offset in zip(access.reads, access.offsets, strict=True):
        if not (read.tensor.is_constant or isinstance(read.tensor, Stage)) and looked_up.isdisjoint(symbols_of(offset)):
            places.setdefault(read.tensor, offset)
    large = (
        x for x in places if sized(product(x.shape)) * x.dtype.bytes >= target.l2_bytes / 2 and not target.is_scalar
    )
    return [stream for tensor in large for stream in _runs(image, tensor, places[tensor])]


def stored_stream(image: Stage, target: Target) -> list[Stream]:
    """That of a stage which a step before has stored in row-major order."""
    argument = Tensor(image.name, image.dtype, image.shape)
    found = streams_of(compute(image.name, image.shape, lambda *i: argument[i]), target)
    return [stream._replace(tensor=image) for stream in found]


def result_streams(
    epilogue: Epilogue, dtype: DType, axes: Sequence[Symbol], position: Shape, target: Target
) -> list[Stream]:
    """Those of the output, and of what the epilogue reads, such as a residual. `position` is a formula in `axes`."""
    element = Tensor("element", dtype, ())
    return streams_of(epilogue.after(define("probe", axes, element[()]), position), target)


def _runs(image: Stage, tensor: Tensor, offset: Size) -> Iterator[Stream]:
    """A pixel's channels lie together, or in a few places: the planes of a picture, or the rows of its sub-pixels."""
    *axes, channel = image.axes
    channels = sized(image.shape[-1])

    def at(pixel: int, first_channel: int) -> int:
        return typical(Substitution(dict.fromkeys(axes, 0) | {axes[-1]: pixel, channel: first_channel})(offset))

    pitch = (at(2, 0) - at(0, 0)) // 2  # Two steps, so that repeated pixels count by half.
    if 0 < pitch * tensor.dtype.bytes <= 2 * channels * image.dtype.bytes and channels <= pitch * _MOST_RUNS:
        for first in range(0, channels, pitch):
            if not first or at(0, first) - at(0, 0) > _MOST_RUNS * channels:
                start = Substitution({channel: first})(offset)
                yield Stream(None if tensor is image else tensor, axes, start, pitch, tensor.dtype.bytes)


@dataclass(frozen=True)
class Microkernel:
    """The calls of a microkernel that work on the same rows of the left operand."""

    call: Loop
    passes: Loop
    pass_count: int
    rows: int
    """Each is a pixel, or a Winograd tile."""
    number: Size
    """Which of the calls this is, as a formula in the axes of their stage."""
    count: int

    def fetch(
        self, s: Schedule, streams: Sequence[Stream], lines: int, pixels: int, corner: Callable[[Size, Size], Shape]
    ) -> None:
        """For each row, fetch `lines` lines of so many pixels. `corner(row, line)` is where one starts in the image."""
        cursors = blocks(lines, self.count)
        pieces = self.count * cursors // lines
        piece = self.number % pieces * self.rows
        for stream in streams:
            length = pixels * stream.pitch
            each_pass = blocks(self.rows * length * stream.element_bytes, pieces * self.pass_count)
            for cursor in range(cursors if each_pass * cursors <= _MOST_BYTES_A_PASS else 0):
                at = corner(piece // pieces, minimum(self.number // pieces * cursors + cursor, lines - 1))
                start = Substitution(dict(zip(stream.axes, at, strict=True)))(stream.offset)
                start += piece % pieces * length // pieces
                s.prefetch_from(stream.tensor or s.output, start, self.call, self.passes, each_pass)
