"""From arrays to arrays: what every run does around the C call, here or on a remote machine."""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.runtime import arguments
from tensorkiln.runtime.context import Context, NewOutput
from tensorkiln.runtime.manifest import Manifest, Shape, Tensor
from tensorkiln.runtime.memory import Recycler
from tensorkiln.runtime.state import GrowingCaches


class Runner:
    """Prepares a context, and finds memory for the outputs. Any number of contexts may use it at once."""

    def __init__(self, manifest: Manifest, new_output: NewOutput | None = None) -> None:
        self._manifest, self._outputs = manifest, manifest.outputs
        self._new_output = new_output or partial(_recycled, {tensor.name: Recycler() for tensor in manifest.outputs})
        self._caches = GrowingCaches(manifest) if manifest.caches else None

    def run(self, context: Context, inputs: list[Array], out: Mapping[str, Array] | None = None) -> list[Array]:
        """Each cache among `inputs` is replaced by the buffer in which it grows."""
        manifest, caches, new_output = self._manifest, self._caches, self._new_output
        if manifest.conditional_inputs:
            arguments.replace_unread(manifest, inputs)
        if caches or manifest.measures_sizes:
            outputs = caches.run(context, inputs, new_output) if caches else context.run_with_room(inputs, new_output)
            if out is None:
                return outputs
            arguments.check_out(self._outputs, [array.shape for array in outputs], out)
            return self._deliver(outputs, out)
        shapes = [array.shape for array in inputs]
        if shapes != context.input_shapes:
            context.prepare(shapes, arguments.bind_dimensions(manifest.dimensions, manifest.inputs, shapes))
        if out is not None:
            return self._run_into(context, inputs, out)
        outputs = [*map(new_output, self._outputs, context.output_shapes)]
        context.run(inputs, outputs)
        return outputs

    def _run_into(self, context: Context, inputs: list[Array], out: Mapping[str, Array]) -> list[Array]:
        arguments.check_out(self._outputs, context.output_shapes, out)
        written = [
            out[tensor.name]
            if tensor.name in out and arguments.can_write_directly(tensor, out[tensor.name], inputs)
            else self._new_output(tensor, shape)
            for tensor, shape in zip(self._outputs, context.output_shapes, strict=True)
        ]
        context.run(inputs, written)
        return self._deliver(written, out)

    def _deliver(self, written: list[Array], out: Mapping[str, Array]) -> list[Array]:
        results = [out.get(tensor.name, array) for tensor, array in zip(self._outputs, written, strict=True)]
        for result, array in zip(results, written, strict=True):
            if result is not array:
                np.copyto(result, array)
        return results


def _recycled(recyclers: Mapping[str, Recycler], tensor: Tensor, shape: Shape) -> Array:
    count, dtype = math.prod(shape), tensor.dtype
    if count * dtype.itemsize < Recycler.WORTHWHILE_BYTES:
        return np.empty(shape, dtype)
    return recyclers[tensor.name].take(count, dtype).reshape(shape)
