"""A context of the C API, whether its library is in this process or on a remote machine."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import InputError, RunError
from tensorkiln.runtime.arguments import bind_dimensions
from tensorkiln.runtime.manifest import Manifest, Shape, Tensor

NewOutput = Callable[[Tensor, Shape], Array]

_NO_RESOURCES, _BAD_DIMENSIONS, NEEDS_CAPACITY = 2, 7, 9


class _LackOfMemory(RunError, MemoryError):
    """A GPU's. Like the host's, it may pass with smaller capacities."""


class Context(ABC):
    """One thread uses it at a time."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.dimensions: dict[str, int] = {}
        self.input_shapes: list[Shape] | None = None
        """What the context is prepared for."""
        self.output_shapes: list[Shape] = []

    def prepare(self, input_shapes: list[Shape], dimensions: dict[str, int]) -> None:
        self.prepare_sizes(dimensions)
        self.output_shapes = self.read_output_shapes()
        self.input_shapes, self.dimensions = input_shapes, dimensions

    def prepare_sizes(self, dimensions: dict[str, int]) -> None:
        """All that a caller needs who knows the outputs' shapes."""
        self.input_shapes = None
        if status := self._prepare([*dimensions.values()]):
            given = ", ".join(f"{name}={value}" for name, value in dimensions.items())
            error = {_BAD_DIMENSIONS: InputError, _NO_RESOURCES: _LackOfMemory}.get(status, RunError)
            raise error(f"{self._message()}; got {given}" if given else self._message())

    def read_output_shapes(self) -> list[Shape]:
        return [self._sizes("context_output_shape", len(t.shape), n) for n, t in enumerate(self.manifest.outputs)]

    def remembered_dimensions(self, shapes: list[Shape]) -> dict[str, int]:
        """The context keeps its capacities, so that later calls seldom have to start again."""
        given = {size for tensor in self.manifest.inputs for size in tensor.shape}
        capacities = {name: size for name, size in self.dimensions.items() if name not in given}
        return bind_dimensions(self.manifest.dimensions, self.manifest.inputs, shapes) | capacities

    def run_with_room(self, inputs: list[Array], new_output: NewOutput) -> list[Array]:
        """For a model whose sizes depend on its data."""
        shapes = [array.shape for array in inputs]
        try:
            if shapes != self.input_shapes:
                self.prepare(shapes, self.remembered_dimensions(shapes))
            return self.run_prepared(inputs, new_output)
        except MemoryError:
            # Capacities that earlier calls needed one at a time can be too much together.
            self.prepare(shapes, bind_dimensions(self.manifest.dimensions, self.manifest.inputs, shapes))
            return self.run_prepared(inputs, new_output)

    def run_prepared(self, inputs: list[Array], new_output: NewOutput) -> list[Array]:
        """Again with larger capacities, until they are enough."""
        while not self.run(inputs, outputs := [*map(new_output, self.manifest.outputs, self.output_shapes)]):
            try:
                self.prepare(self.input_shapes or [], self.needed_dimensions())
            except InputError as error:
                raise MemoryError(error) from error
        return [*map(_cut_down, outputs, self.read_output_shapes())]

    def needed_dimensions(self) -> dict[str, int]:
        """After a run that found a capacity too small."""
        names = [dimension.name for dimension in self.manifest.dimensions]
        return dict(zip(names, self._sizes("context_needed_dimensions", len(names)), strict=True))

    @abstractmethod
    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
        """The arrays must be dense and aligned, with the prepared shapes. False if a capacity was too small."""

    @abstractmethod
    def state_length(self, number: int) -> int: ...

    @abstractmethod
    def trust_states(self, is_trusted: bool) -> None:
        """On a GPU: whether the caches are as this context's last run left them, so that they need not be sent."""

    @abstractmethod
    def _prepare(self, dimensions: list[int]) -> int:
        """Call the C function, and see to the workspace that it asks for. Gives its status."""

    @abstractmethod
    def _sizes(self, function: str, count: int, *arguments: int) -> Shape:
        """From a C function that returns a pointer to them."""

    @abstractmethod
    def _message(self) -> str: ...

    def _failure(self) -> RunError:
        self.input_shapes = None  # After a GPU has failed, a context must be prepared again.
        return RunError(self._message())


def _cut_down(room: Array, shape: Shape) -> Array:
    used = room.reshape(-1)[: math.prod(shape)].reshape(shape)
    return used.copy() if 2 * used.size < room.size else used
