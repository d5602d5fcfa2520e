"""A bundle: the files of a compiled model, in memory or in a folder."""

import hashlib
import json
import mmap
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from io import BufferedReader
from pathlib import Path
from typing import Any, Self

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import BundleError
from tensorkiln.runtime.manifest import FILE as MANIFEST_FILE
from tensorkiln.runtime.manifest import Manifest
from tensorkiln.runtime.memory import allocate_pages
from tensorkiln.runtime.weights_file import content_id
from tensorkiln.support.atomic import open_together, replacing_folder


@dataclass(frozen=True, eq=False)
class Bundle:
    manifest: Manifest
    library: bytes = field(repr=False)
    weights: Array = field(repr=False)
    """The whole weights file, aligned so that the library can use it in place. Empty if the library embeds it."""
    header: bytes | None = field(repr=False)
    example: bytes | None = field(repr=False)
    """Running needs neither the header nor the example, so a deployed bundle may lack them."""
    extras: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    """The manifest's extra files, which running does not need either."""

    @classmethod
    def read(cls, path: str | os.PathLike[str], maps_weights: bool = False) -> Self:
        """The result stays valid whatever then happens to the folder, unless mapped weights are overwritten."""
        try:
            with ExitStack() as stack:
                manifest, files = open_together(Path(path), _open_files, stack)
                return cls._read(manifest, files, maps_weights)
        except OSError as error:
            raise BundleError(f"cannot load the bundle {path}: {_explain(error)}") from error
        except (BundleError, MemoryError) as error:
            raise BundleError(f"cannot load the bundle {path}: {error}") from error

    @classmethod
    def _read(cls, manifest: Manifest, files: Mapping[str, BufferedReader], maps_weights: bool) -> Self:
        names = manifest.files
        library = files[names["library"]].read()
        if hashlib.sha256(library).hexdigest() != manifest.library_sha256:
            raise BundleError(f"{names['library']} is damaged, or belongs to another bundle")
        weights = np.empty(0, np.uint8)
        if "weights" in names:
            weights = (_mapped if maps_weights else _copied)(files[names["weights"]])
            if content_id(weights) is None:
                raise BundleError(f"{names['weights']} is cut off, or is not a weights file")
            if content_id(weights) != manifest.weights_id:
                raise BundleError(f"{names['weights']} belongs to another bundle")
        optional = {name: files[name].read() for name in _optional_files(manifest) if name in files}
        header, example = (optional.pop(names[role], None) for role in ("header", "example"))
        return cls(manifest, library, weights, header, example, optional)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the bundle to a new or empty folder, or over an earlier bundle: all of it, or nothing."""
        contents = self._contents()
        try:
            folder = Path(os.path.realpath(path))
            kept = _files_to_keep(folder)
            if clashes := sorted(kept & contents.keys()):
                raise BundleError(f"it would overwrite {clashes[0]}, which is not part of the bundle there")
            with replacing_folder(folder, kept) as staging:
                for file, content in contents.items():
                    (staging / file).write_bytes(content)
        except OSError as error:
            raise BundleError(f"cannot save the bundle to {path}: {error.strerror}") from error
        except BundleError as error:
            raise BundleError(f"cannot save the bundle to {path}: {error}") from error

    def __reduce__(self) -> tuple[Any, ...]:
        """The manifest goes as text, which has the format's version."""
        manifest = json.dumps(self.manifest.to_json()).encode()
        return _unpickled, (manifest, self.library, self.weights, self.header, self.example, dict(self.extras))

    def _contents(self) -> dict[str, bytes | memoryview]:
        files = self.manifest.files
        contents: dict[str, bytes | memoryview | None] = {
            files["library"]: self.library,
            **({files["weights"]: self.weights.data} if "weights" in files else {}),
            **self.extras,
            files["header"]: self.header,
            files["example"]: self.example,
            MANIFEST_FILE: json.dumps(self.manifest.to_json(), indent=2).encode() + b"\n",
        }
        return {file: content for file, content in contents.items() if content is not None}


def _unpickled(manifest: bytes, library: bytes, weights: Array, *other_files: Any) -> Bundle:
    """Users' pickles name this function."""
    aligned = allocate_pages(weights.size)
    aligned[:] = weights
    return Bundle(Manifest.parse(manifest), library, aligned, *other_files)


def _optional_files(manifest: Manifest) -> tuple[str, ...]:
    return manifest.files["header"], manifest.files["example"], *manifest.extra_files


def _open_files(open_file: Callable[[str], BufferedReader]) -> tuple[Manifest, dict[str, BufferedReader]]:
    manifest = Manifest.parse(open_file(MANIFEST_FILE).read())
    files = {name: open_file(name) for role, name in manifest.files.items() if role in ("library", "weights")}
    for name in _optional_files(manifest):
        with suppress(FileNotFoundError):
            files[name] = open_file(name)
    return manifest, files


def _mapped(file: BufferedReader) -> Array:
    is_empty = os.fstat(file.fileno()).st_size == 0
    return np.frombuffer(b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def _copied(file: BufferedReader) -> Array:
    before = os.fstat(file.fileno())
    content = allocate_pages(before.st_size)
    size = file.readinto(content.data)
    after = os.fstat(file.fileno())
    if (after.st_size, after.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
        raise BundleError(f"{Path(file.name).name} was overwritten while it was being read")
    return content[:size]


def _files_to_keep(folder: Path) -> set[str]:
    """What the user has added to the bundle in `folder`, such as the built example. Refuses any other folder."""
    if not folder.exists():
        return set()
    entries = {entry.name: entry for entry in os.scandir(folder)}
    if folder.samefile("."):
        raise BundleError("saving replaces the folder, so it cannot be the current one")
    if not entries:
        return set()
    if MANIFEST_FILE not in entries:
        raise BundleError("the folder is neither empty nor a bundle")
    earlier = Manifest.parse((folder / MANIFEST_FILE).read_bytes())
    if folders := sorted(name for name, entry in entries.items() if entry.is_dir(follow_symlinks=False)):
        raise BundleError(f"the folder holds another folder, {folders[0]}")
    return entries.keys() - earlier.file_names


def _explain(error: OSError) -> str:
    return f"{Path(error.filename).name}: {error.strerror}" if error.filename else str(error)
