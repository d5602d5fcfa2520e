"""Grey pictures whose samples are not unsigned bytes, as 8-bit levels.

Pillow hands over such samples as they are stored. What they mean, a TIFF says in its tags.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image
from PIL import TiffImagePlugin as tiff

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import InputError

_UNSIGNED, _SIGNED, _FLOAT = 1, 2, 3
_SAMPLE_FORMATS = {_UNSIGNED: "unsigned integer", _SIGNED: "signed integer", _FLOAT: "float"}
_WHITE_IS_ZERO, _SEPARATE_PLANES = 0, 2
_SWAPPED_TWICE = ("I;16BS", "I;32BS", "F;32BF")
"""libtiff, which decompresses, gives this machine's byte order. Pillow unpacks these modes as big-endian even so."""

_OVERSHOOT = 0.5
"""How far floats may pass black or white, as a share of the scale. Sharpening and resampling make them do so."""
_DIMMEST = 1 / 16
"""A picture whose brightest sample is below this share of a scale is more likely on some other scale."""


class Samples:
    """How a picture's numbers are to be read. Make it before loading the picture, which forgets how it was stored."""

    def __init__(self, image: Image.Image) -> None:
        self._format = _FLOAT if image.mode == "F" else _UNSIGNED
        self._bits = 16 if image.mode[0] in "IF" else 8
        self._is_inverted = self._is_swapped = False
        if isinstance(image, tiff.TiffImageFile):
            self._read_tags(image)
        self.are_deep = image.mode[0] in "IF" or self._format == _SIGNED

    def _read_tags(self, image: tiff.TiffImageFile) -> None:
        tags, (decoder, _, _, arguments) = image.tag_v2, image.tile[0]
        self._format, self._bits = _sample_type(tags)
        self._is_inverted = tags.get(tiff.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO
        self._is_swapped = decoder == "libtiff" and isinstance(arguments, tuple) and arguments[0] in _SWAPPED_TWICE
        if decoder == "raw" and tags.get(tiff.PLANAR_CONFIGURATION) == _SEPARATE_PLANES:
            # Pillow copies such planes as they are, which is right only if it keeps samples in the same form.
            are_plain_levels = self._bits in (1, 8) and not self._is_inverted
            are_native_words = self._bits == 32 and tags.prefix == tiff.II
            if not (are_plain_levels or are_native_words):
                raise InputError(f"Pillow misreads {_describe(tags)} in separate planes; interleave or compress it")

    def levels(self, numbers: Array) -> Array:
        if self._format != _FLOAT and self._bits in (8, 16, 32):
            numbers = numbers.astype(f"{'i' if self._format == _SIGNED else 'u'}{self._bits // 8}", copy=False)
        if self._is_swapped:
            numbers = numbers.byteswap()
        scaled = np.nan_to_num(numbers * np.float32(255 / self._white(numbers)))
        levels: Array = np.rint(scaled.clip(0, 255)).astype(np.uint8)
        return 255 - levels if self._is_inverted else levels

    def _white(self, numbers: Array) -> int:
        """Only small unsigned integers say what it is. Other types often hold the values of a smaller one."""
        top = 2 ** (self._bits - (self._format == _SIGNED)) - 1
        if self._format == _UNSIGNED and self._bits <= 16:
            return int(top)
        is_float, known = self._format == _FLOAT, numbers[np.isfinite(numbers)]
        scales = [1, 255, 65535] if is_float else [*(white for white in (255, 65535) if white < top), top]
        low, high = (float(known.min()), float(known.max())) if known.size else (0, 0)
        for white in scales:
            margin = _OVERSHOOT * white if is_float else 0
            if -margin <= low and high <= white + margin and (white == scales[0] or high >= _DIMMEST * white):
                return int(white)
        usual = " or ".join(f"0 to {white}" for white in scales)
        raise InputError(f"its samples run from {low:g} to {high:g}, so black and white are unclear; use {usual}")


def unreadable_tiff(path: Path) -> str | None:
    """For a file that Pillow has refused, why, if it starts as a whole TIFF does."""
    try:
        with path.open("rb") as file:
            header = file.read(16)
            tags = tiff.ImageFileDirectory_v2(header if header[2] == ord("+") else header[:8])  # BigTIFF has a "+".
            file.seek(tags.next)
            tags.load(file)
        return f"Pillow cannot read {_describe(tags)}; save it with 8-bit levels" if tiff.IMAGEWIDTH in tags else None
    except Exception:  # Decoders raise all kinds of things on damaged files.
        return None


def _sample_type(tags: tiff.ImageFileDirectory_v2) -> tuple[int, int]:
    return tags.get(tiff.SAMPLEFORMAT, (_UNSIGNED,))[0], tags.get(tiff.BITSPERSAMPLE, (1,))[0]


def _describe(tags: tiff.ImageFileDirectory_v2) -> str:
    sample_format, bits = _sample_type(tags)
    order = "big-endian " * (tags.prefix == tiff.MM)
    inverted = "white-is-zero " * (tags.get(tiff.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO)
    kind, channels = _SAMPLE_FORMATS.get(sample_format, "other"), tags.get(tiff.SAMPLESPERPIXEL, 1)
    return f"this {order}{inverted}{channels}-channel TIFF of {bits}-bit {kind} samples"
