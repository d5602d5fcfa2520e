"""Reads pictures as people have them, and makes them upright, 8-bit, and RGB or grey."""

from __future__ import annotations

import io
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from tensorkiln.core.errors import InputError
from tensorkiln.images.depth import Samples, unreadable_tiff

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
"""Not all that Pillow knows: some of the others have no signature, and one starts a PostScript interpreter."""
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PROFILE_SPACES = {"RGB": b"RGB ", "L": b"GRAY", "CMYK": b"CMYK"}


@dataclass
class Decoded:
    colour: Image.Image
    alpha: Image.Image | None
    profile: bytes | None
    has_more_frames: bool


@cache
def known_formats() -> tuple[str, ...]:
    """Those that this build of Pillow has."""
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def open_picture(path: Path) -> Image.Image:
    """Reads only the header, and goes by the content whatever the extension."""
    Image.preinit()
    with suppress(UnidentifiedImageError):
        return Image.open(path, formats=_FORMATS[:2])  # These need none of the plugins that take long to load.
    try:
        return Image.open(path, formats=known_formats())
    except UnidentifiedImageError as error:
        if reason := unreadable_tiff(path):
            raise InputError(reason) from error
        raise


def format_of(image: Image.Image) -> str:
    # Cameras append a preview or a depth map to a JPEG, and Pillow has another name for those.
    return "JPEG" if image.format == "MPO" else str(image.format)


def describes(profile: bytes | None, mode: str) -> bool:
    """Whether an ICC profile is for pixels of this mode."""
    return profile is not None and profile[16:20] == _PROFILE_SPACES.get(mode)


def decode(path: Path, channels: int) -> Decoded:
    with open_picture(path) as image:
        has_more_frames = format_of(image) != "JPEG" and getattr(image, "is_animated", False)
        samples = Samples(image)
        image.load()
        profile, turn = image.info.get("icc_profile") or None, _turn_of(image)
    colour, alpha = _split_alpha(image if turn is None else image.transpose(turn), samples)
    mode = "L" if channels == 1 else "RGB"
    if colour.mode != mode:
        # A profile describes one kind of pixel, so it cannot outlast a change of kind. Its effect can.
        converted = _in_srgb(colour, profile) if profile and mode == "RGB" and describes(profile, colour.mode) else None
        colour, profile = converted or (colour.convert(mode), profile)
    return Decoded(colour, alpha, profile, has_more_frames)


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Damaged metadata is no reason to refuse good pixels.
        return None


def _split_alpha(image: Image.Image, samples: Samples) -> tuple[Image.Image, Image.Image | None]:
    if samples.are_deep:
        numbers, key = np.asarray(image), image.info.get("transparency")
        alpha = None if key is None else Image.fromarray((numbers != key) * np.uint8(255))
        return Image.fromarray(samples.levels(numbers)), alpha
    if not image.has_transparency_data:
        return image, None
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    whole = image if image.mode == f"{mode}A" else image.convert(f"{mode}A")
    return whole.convert(mode), whole.getchannel("A")


def _in_srgb(image: Image.Image, profile: bytes) -> tuple[Image.Image, bytes] | None:
    from PIL import ImageCms

    try:
        srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
        converted = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
    except (ImageCms.PyCMSError, ImportError):  # a damaged profile, or a Pillow without Little CMS
        return None
    return None if converted is None else (converted, srgb.tobytes())
