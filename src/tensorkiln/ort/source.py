"""A session's model, identified by its content."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.mapped import map_file
from tensorkiln.ort import errors
from tensorkiln.ort.pieces import digest_of

_KEPT_BYTES = 32 << 20
"""A file up to this size stays in memory, so that a later compile does not need it to be there still."""


class Source:
    def __init__(self, given: str | bytes, data_folder: str | None) -> None:
        self.path = Path(given).absolute() if isinstance(given, str) else None
        self.beside = self.path or (Path(data_folder, "model").absolute() if data_folder else None)
        """External data lies in the same folder as this."""
        self._held: Array | Path = (
            np.frombuffer(given, np.uint8) if isinstance(given, bytes) else Path(given).absolute()
        )
        if self.path and (content := self.content()).size <= _KEPT_BYTES:
            self._held = content.copy()
        self.digest = digest_of(self.content())

    def content(self) -> Array:
        return _read(self._held) if isinstance(self._held, Path) else self._held

    def is_unchanged(self) -> bool:
        return not isinstance(self._held, Path) or digest_of(self.content()) == self.digest

    def data_digests(self, locations: Iterable[str]) -> list[str]:
        return [digest_of(_read(self.beside.parent / each)) for each in locations] if self.beside else []


def _read(path: Path) -> Array:
    try:
        return map_file(path) if os.path.getsize(path) else np.frombuffer(path.read_bytes(), np.uint8)
    except OSError as error:
        raise errors.NoSuchFile(f"cannot read {path}: {error.strerror}") from None
