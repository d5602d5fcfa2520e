"""The files that make up a source model."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from tensorkiln.frontend import hub

if TYPE_CHECKING:
    from google.protobuf.message import Message


def locate(source: str) -> Path:
    """The model's own file, downloaded if need be."""
    return hub.fetch(source) if source.startswith(hub.PREFIX) else Path(source)


@dataclass(frozen=True)
class ModelFiles:
    model: Path
    data: tuple[str, ...]
    """The files of external data, relative to the model's folder and inside it."""
    is_torch: bool = False

    @classmethod
    def of(cls, source: str) -> Self:
        """Raises ModelError if one cannot be read."""
        from tensorkiln.frontend.onnx.reader import read_model
        from tensorkiln.frontend.onnx.wire import OWN_BYTES
        from tensorkiln.frontend.torch import is_torch_source

        if is_torch_source(source):
            return cls(locate(source), (), is_torch=True)
        model, read_data = read_model(source)
        locations = sorted(set(_data_locations(model)) - {OWN_BYTES})
        for location in locations:
            read_data(location)  # fetches it, and refuses one that leads out of the folder
        return cls(locate(source), tuple(locations))

    @property
    def paths(self) -> dict[str, Path]:
        """By name within the model's folder, with the model first."""
        return {name: self.model.parent / name for name in (self.model.name, *self.data)}

    @property
    def bytes(self) -> int:
        return sum(path.stat().st_size for path in self.paths.values())


def _data_locations(model: "Message") -> Iterator[str]:
    """Tensors occur in attributes, subgraphs and functions as well as among the initializers."""
    from google.protobuf.message import Message

    from tensorkiln.frontend.onnx.proto import pb

    unvisited = [model]
    while unvisited:
        message = unvisited.pop()
        if not isinstance(message, pb.TensorProto):
            for field, value in message.ListFields():
                if field.message_type:
                    unvisited.extend([value] if isinstance(value, Message) else value)
        elif message.data_location == pb.TensorProto.EXTERNAL:
            yield from (entry.value for entry in message.external_data if entry.key == "location")
