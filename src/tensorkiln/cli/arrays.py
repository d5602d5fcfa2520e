"""Arrays in NumPy's files. Pickled content is never read."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tensorkiln.cli.destinations import writing
from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import InputError


def read_array(path: Path) -> Array:
    with _reading(path, ".npy"), path.open("rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def read_archive(path: Path) -> dict[str, Array]:
    with _reading(path, ".npz"), zipfile.ZipFile(path) as archive:
        return {name.removesuffix(".npy"): _read_member(archive, name) for name in archive.namelist()}


def _read_member(archive: zipfile.ZipFile, name: str) -> Array:
    with archive.open(name) as file:
        array: Array = np.lib.format.read_array(file, allow_pickle=False)
        file.read()  # The checksum is compared at the end, which a damaged header may stop short of.
    return array


def write_archive(path: Path, arrays: Mapping[str, Array]) -> None:
    """Unlike np.savez, this takes any names, and leaves the path as it is."""
    with writing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array)


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    except Exception as error:  # Python's own parser reads the header, and each compression has its errors too.
        reason = " ".join(str(error).split())
        raise InputError(f"{path} is not an {kind} file of numbers, or is damaged: {reason}") from error
