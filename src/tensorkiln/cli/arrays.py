"""Arrays in NumPy's files. Pickled content is never read."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import InputError, RunError


def read_array(path: Path) -> Array:
    with _reading(path, ".npy"), path.open("rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def read_archive(path: Path) -> dict[str, Array]:
    with _reading(path, ".npz"), zipfile.ZipFile(path) as archive:
        return {
            name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name), allow_pickle=False)
            for name in archive.namelist()
        }


def write_archive(path: Path, arrays: Mapping[str, Array]) -> None:
    """Unlike np.savez, this takes any names, and leaves the path as it is."""
    try:
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, array)
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from error


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not an {kind} file of numbers: {error}") from error
