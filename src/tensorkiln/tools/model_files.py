"""The files that make up a source model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tensorkiln.frontend import hub


@dataclass(frozen=True)
class ModelFiles:
    model: Path
    data: tuple[str, ...]
    """The files of external data, relative to the model's folder and inside it."""
    reader_bytes: int = 0
    """The memory that the library which reads them takes."""

    @classmethod
    def of(cls, source: str) -> Self:
        """Raises ModelError if one cannot be read."""
        from tensorkiln.frontend.source import frontend_for  # A build with no stale job must not load the compiler.

        frontend = frontend_for(source)
        return cls(hub.locate(source), tuple(frontend.data_files()), frontend.reader_bytes)

    @property
    def paths(self) -> dict[str, Path]:
        """By name within the model's folder, with the model first."""
        return {name: self.model.parent / name for name in (self.model.name, *self.data)}

    @property
    def bytes(self) -> int:
        return sum(path.stat().st_size for path in self.paths.values())


def local_file(source: str) -> Path:
    """A model on the Hub is downloaded with its external data, which could not be fetched from this path later."""
    return ModelFiles.of(source).model if source.startswith(hub.PREFIX) else Path(source)
