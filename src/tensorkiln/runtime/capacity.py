"""Running a model whose sizes depend on its data: with more room, until there is enough."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import InputError
from tensorkiln.runtime import arguments
from tensorkiln.runtime.manifest import Manifest, Tensor
from tensorkiln.runtime.native import Shape


class AnyContext(Protocol):
    """A `Context`, or its like on another machine."""

    dimensions: dict[str, int]
    input_shapes: list[Shape] | None
    output_shapes: list[Shape]

    def prepare(self, input_shapes: list[Shape], dimensions: dict[str, int]) -> None: ...
    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> bool: ...
    def read_output_shapes(self) -> list[Shape]: ...
    def needed_dimensions(self) -> dict[str, int]: ...
    def state_length(self, number: int) -> int: ...


def remembered_dimensions(context: AnyContext, manifest: Manifest, shapes: list[Shape]) -> dict[str, int]:
    """The context keeps its capacities, so that later calls seldom have to start again."""
    given = {size for tensor in manifest.inputs for size in tensor.shape}
    capacities = {name: size for name, size in context.dimensions.items() if name not in given}
    return arguments.bind_dimensions(manifest.dimensions, manifest.inputs, shapes) | capacities


def run_with_room(
    context: AnyContext, manifest: Manifest, inputs: list[Array], new_output: Callable[[Tensor, Shape], Array]
) -> list[Array]:
    shapes = [array.shape for array in inputs]
    try:
        if shapes != context.input_shapes:
            context.prepare(shapes, remembered_dimensions(context, manifest, shapes))
        return run_prepared(context, manifest, inputs, new_output)
    except MemoryError:
        # Capacities that earlier calls needed one at a time can be too much together.
        context.prepare(shapes, arguments.bind_dimensions(manifest.dimensions, manifest.inputs, shapes))
        return run_prepared(context, manifest, inputs, new_output)


def run_prepared(
    context: AnyContext, manifest: Manifest, inputs: list[Array], new_output: Callable[[Tensor, Shape], Array]
) -> list[Array]:
    while not context.run(inputs, outputs := [*map(new_output, manifest.outputs, context.output_shapes)]):
        try:
            context.prepare(context.input_shapes or [], context.needed_dimensions())
        except InputError as error:
            raise MemoryError(error) from error
    return [*map(_cut_down, outputs, context.read_output_shapes())]


def _cut_down(room: Array, shape: Shape) -> Array:
    used = room.reshape(-1)[: math.prod(shape)].reshape(shape)
    return used.copy() if 2 * used.size < room.size else used
