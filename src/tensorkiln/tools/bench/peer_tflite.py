"""The TFLite file that LiteRT gets: it tells LiteRT all that the compile options told tensorkiln."""

import importlib
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

import numpy as np

from tensorkiln.compiler.options import Options
from tensorkiln.frontend.tflite.frontend import TfliteFrontend
from tensorkiln.frontend.tflite.importer import entry_of, named_tensors
from tensorkiln.frontend.tflite.reader import litert_schema


def write_peer_tflite(frontend: TfliteFrontend, options: Options, destination: Path, outputs: Sequence[str]) -> None:
    """The chosen signature becomes the main subgraph, and its inputs get the names that tensorkiln gives them."""
    schema, content, entry = litert_schema(), frontend.content(), entry_of(frontend.model, options.signature)
    model, places = schema.ModelT.InitFromPackedBuf(content.data), {x: n for n, x in enumerate(entry.subgraph.tensors)}
    for buffer in model.buffers:
        if buffer.offset > 1:
            buffer.data, buffer.offset, buffer.size = content[buffer.offset :][: buffer.size], 0, 0
    main = model.subgraphs[0] = deepcopy(model.subgraphs[frontend.model.subgraphs.index(entry.subgraph)])
    model.signatureDefs, main.inputs = None, []
    for name, tensor in entry.inputs.items():
        stored = main.tensors[places[tensor]]
        if name in (options.constants or {}):
            array = np.asarray((options.constants or {})[name], tensor.dtype.numpy)
            stored.shape, stored.buffer = list(array.shape or (1,) * len(tensor.shape)), len(model.buffers)
            model.buffers.append(schema.BufferT())
            model.buffers[-1].data = np.frombuffer(array.tobytes(), np.uint8)
        else:
            stored.name = name
            main.inputs.append(places[tensor])
    tensors = named_tensors(entry)
    main.outputs = [places[tensors[name]] for name in outputs or entry.outputs if name in tensors]
    builder = importlib.import_module("flatbuffers").Builder(content.size)
    builder.Finish(model.Pack(builder), b"TFL3")
    destination.write_bytes(builder.Output())
