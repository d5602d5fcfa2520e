"""Writes pictures, with settings that are much faster than Pillow's defaults and give files of about the same size."""

from __future__ import annotations

import io
import zlib
from typing import IO, Any

from PIL import Image

from tensorkiln.images.decoding import describes

_WITHOUT_ALPHA = ("JPEG", "PPM")
_LOSSY = ("JPEG", "WEBP", "AVIF")
_WEBP_METHOD = 2
"""A third of the time of the default, 4, for 6% more bytes. Method 1 needs 30% more."""
_RUNS_ONLY: dict[str, Any] = {"compress_level": 1, "compress_type": zlib.Z_RLE}
"""After PNG's filters a photograph is noise, in which deflate searches in vain. This takes a fifth of the time."""
_SAMPLE_BANDS, _SAMPLE_ROWS = 4, 4
_TOLERATED_GROWTH = 1.1


def encode(
    colour: Image.Image,
    alpha: Image.Image | None,
    profile: bytes | None,
    file: IO[bytes],
    format: str,
    quality: int | None,
) -> None:
    """`colour` is used up."""
    settings: dict[str, Any] = {"icc_profile": profile} if describes(profile, colour.mode) else {}
    if alpha is not None and format in _WITHOUT_ALPHA:
        colour.paste("white", mask=alpha.point(lambda level: 255 - level))
    elif alpha is not None:
        colour = colour if format in ("PNG", "TIFF") or colour.mode == "RGB" else colour.convert("RGB")
        colour.putalpha(alpha)
    if quality is not None and format in _LOSSY:
        settings["quality"] = quality
    if format == "WEBP":
        settings["method"] = _WEBP_METHOD
    if format == "PNG" and _is_like_a_photograph(colour):
        settings |= _RUNS_ONLY
    colour.save(file, format, **settings)


def _is_like_a_photograph(image: Image.Image) -> bool:
    """Text and drawings repeat themselves, and then the search does pay. A few rows tell."""
    if image.height < 4 * _SAMPLE_BANDS * _SAMPLE_ROWS:
        return False
    sample = Image.new(image.mode, (image.width, _SAMPLE_BANDS * _SAMPLE_ROWS))
    for band in range(_SAMPLE_BANDS):
        top = (2 * band + 1) * image.height // (2 * _SAMPLE_BANDS)
        sample.paste(image.crop((0, top, image.width, top + _SAMPLE_ROWS)), (0, band * _SAMPLE_ROWS))
    quick, thorough = io.BytesIO(), io.BytesIO()
    sample.save(quick, "PNG", **_RUNS_ONLY)
    sample.save(thorough, "PNG")
    return quick.tell() <= _TOLERATED_GROWTH * thorough.tell()
