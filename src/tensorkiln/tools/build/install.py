"""Puts a finished bundle in its place, all at once."""

import os
import shutil
from collections.abc import Collection
from pathlib import Path

from tensorkiln.core.errors import BundleError
from tensorkiln.runtime.manifest import FILE as MANIFEST_FILE
from tensorkiln.support.atomic import replacing_folder


def check_destination(folder: Path, earlier: Collection[str]) -> None:
    """`earlier` names the files of the last build. With those known, even a damaged bundle can be replaced."""
    if folder.exists() and not earlier and not (folder / MANIFEST_FILE).exists() and os.listdir(folder):
        raise BundleError(f"{folder} is neither empty nor a bundle")


def install(bundle: Path, folder: Path, earlier: Collection[str]) -> list[str]:
    """The names of the bundle's files. Whatever the user has added to the folder stays."""
    check_destination(folder, earlier)
    names, folder = _files(bundle), Path(os.path.realpath(folder))
    with replacing_folder(folder, kept=set(_files(folder)) - {*names, *earlier}) as staging:
        for name in names:
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(bundle / name, staging / name)
    return names


def _files(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)
