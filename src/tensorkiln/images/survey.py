"""Finds the pictures in a folder from their headers, and gives each result a name of its own."""

from __future__ import annotations

import os
import stat
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import NamedTuple

from PIL import Image, UnidentifiedImageError

from tensorkiln.core.errors import InputError
from tensorkiln.core.progress import Progress
from tensorkiln.images.decoding import format_of, open_picture

EXTENSIONS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "PNG": (".png",),
    "WEBP": (".webp",),
    "TIFF": (".tif", ".tiff"),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "AVIF": (".avif",),
    "JPEG2000": (".jp2",),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
}
FORMAT_BY_EXTENSION = {extension: name for name, extensions in EXTENSIONS.items() for extension in extensions}
_UNREADABLE_EXTENSIONS = (".heic", ".heif", ".jxl")


class Picture(NamedTuple):
    path: str
    name: str
    """Its path inside the folder."""
    format: str
    extent: tuple[int, int]
    stamp: tuple[int, int]
    """The file's size and time, which tell a later run whether it has changed."""


@dataclass
class Survey:
    pictures: list[Picture] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    real_paths: set[str] = field(default_factory=set)
    """Of every file, readable or not. Nothing may be written to these."""


def explain(error: BaseException) -> str:
    if isinstance(error, UnidentifiedImageError):
        return "it is damaged, or in a format that cannot be read"
    return (error.strerror if isinstance(error, OSError) else None) or str(error) or type(error).__name__


def survey(source: Path, left_out: Path, max_pixels: int, progress: Progress) -> Survey:
    """`left_out` is a real path: the folder of results, which may be inside the source."""
    found = Survey()
    files = [*_files_under(source, left_out, found)] if source.is_dir() else [(str(source), source.name)]
    for done, (path, name) in enumerate(files, 1):
        found.real_paths.add(os.path.realpath(path))
        try:
            picture = _read_header(path, name)
        except Exception as error:  # Decoders raise all kinds of things on damaged files.
            if _is_named_like_a_picture(name) or isinstance(error, Image.DecompressionBombError) or not source.is_dir():
                found.failures[name] = explain(error)
            else:
                found.ignored.append(name)
        else:
            height, width = picture.extent
            if height * width > max_pixels:
                found.failures[name] = f"its {width}x{height} pixels are more than the limit of {max_pixels:,}"
            else:
                found.pictures.append(picture)
        progress.report("find pictures", done, len(files))
    return found


def _files_under(folder: Path, left_out: Path, found: Survey) -> Iterator[tuple[str, str]]:
    def refuse(error: OSError) -> None:
        found.failures[os.path.relpath(error.filename, folder)] = explain(error)

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if Path(parent, name).resolve() != left_out)
        for path in (os.path.join(parent, name) for name in sorted(names)):
            yield path, os.path.relpath(path, folder)


def _read_header(path: str, name: str) -> Picture:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise InputError("it is not a regular file")
    with open_picture(Path(path)) as image:
        return Picture(path, name, format_of(image), (image.height, image.width), (status.st_size, status.st_mtime_ns))


def _is_named_like_a_picture(name: str) -> bool:
    # macOS keeps the attributes of a.jpg in ._a.jpg.
    path = PurePath(name)
    return path.suffix.lower() in (*FORMAT_BY_EXTENSION, *_UNREADABLE_EXTENSIONS) and not path.name.startswith("._")


def result_names(names: Sequence[str], extension: str | None) -> list[str]:
    """With another extension, a.png and a.jpg would meet. Such files keep their own, and get the new one after it."""
    if extension is None:
        return list(names)
    fitting = EXTENSIONS[FORMAT_BY_EXTENSION[extension]]
    plain = [name if name.lower().endswith(fitting) else os.path.splitext(name)[0] + extension for name in names]
    # Case does not tell files apart on every file system.
    wanted_by = Counter(name.casefold() for name in plain)
    results = []
    for name, result in zip(names, plain, strict=True):
        if result != name and wanted_by[result.casefold()] > 1:
            result = name + extension
            while result.casefold() in wanted_by:
                result += extension
            wanted_by[result.casefold()] = 1
        results.append(result)
    return results
