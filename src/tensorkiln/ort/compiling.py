"""Compiles a variant of a session's model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from onnx.helper import make_tensor_type_proto

from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import build
from tensorkiln.frontend.custom import GraphSource
from tensorkiln.frontend.inputs import InputOptions
from tensorkiln.frontend.onnx.importer import import_onnx
from tensorkiln.frontend.onnx.proto import pb
from tensorkiln.frontend.onnx.reader import DataFiles
from tensorkiln.graph.graph import Graph
from tensorkiln.ort.describing import read, tensor_type_of
from tensorkiln.ort.interface import SEED, Axes, shapes_output
from tensorkiln.ort.labels import number_the_labels
from tensorkiln.ort.options import Settings
from tensorkiln.ort.source import Source
from tensorkiln.runtime.bundle import Bundle


@dataclass
class _SessionModel(GraphSource):
    """It gives what a plain compile does not: sequences, and other random numbers in each run."""

    model: pb.ModelProto
    files: DataFiles
    name = "session"

    def _build(self, options: InputOptions, outputs: Iterable[str] | None) -> Graph:
        return import_onnx(self.model, self.files, options, outputs, {}, seed_input=SEED, shapes_output=shapes_output)


def compile_variant(source: Source, settings: Settings, fed: Mapping[str, Axes]) -> Bundle:
    model, files = read(source, settings)
    number_the_labels(model.graph)
    absent: dict[str, None] = {}
    for value in model.graph.input:
        if value.name in fed:
            tensor_type_of(value.type).shape.CopyFrom(make_tensor_type_proto(0, fed[value.name]).tensor_type.shape)
        elif value.type.HasField("optional_type"):
            absent[value.name] = None
    for number in reversed(range(len(model.graph.initializer))):
        if model.graph.initializer[number].name in fed:
            del model.graph.initializer[number]
    return build(_SessionModel(model, files), Options(constants=absent, **settings.compile_options))
