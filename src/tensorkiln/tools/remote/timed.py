"""`TimedModel`, on a remote machine."""

from collections.abc import Mapping
from contextlib import AbstractContextManager

from tensorkiln.compiler.pipeline import Compilation
from tensorkiln.core.dtypes import Array
from tensorkiln.tools.profile.timeline import Timeline, new_timers
from tensorkiln.tools.remote.machine import RemoteMachine
from tensorkiln.tools.remote.model import RemoteModel


class RemoteTimedModel(AbstractContextManager["RemoteTimedModel"]):
    def __init__(
        self, machine: RemoteMachine, compilation: Compilation, feed: Mapping[str, Array], threads: int
    ) -> None:
        self._model = model = RemoteModel(machine, compilation.bundle, threads)
        first = [*model.run(feed).values()]
        self._filled = {cache.output: first[cache.output].shape for cache in compilation.bundle.manifest.caches}
        self._compilation, self._zeros = compilation, new_timers(compilation, threads)
        model.library.call("context_record", model.context.handle, model.library.store("marks", self._zeros))

    @property
    def outputs(self) -> list[Array]:
        """Of the last run. A cache comes without its spare room, which holds anything."""
        outputs = self._model.context.read_outputs()
        for number, shape in self._filled.items():
            outputs[number] = outputs[number][tuple(map(slice, shape))]
        return outputs

    def run(self) -> Timeline:
        library, zeros = self._model.library, self._zeros
        address = library.store("marks", zeros)
        self._model.context.run_again()
        return Timeline.of(self._compilation, library.read(address, zeros.dtype, zeros.size).reshape(zeros.shape))

    def __exit__(self, *exception: object) -> None:
        self._model.__exit__()
