"""Folders of pictures through a model. The names in `__all__` are public."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorkiln.core.dim import Dim
from tensorkiln.core.pixels import Pixels
from tensorkiln.core.progress import Progress
from tensorkiln.images.settings import MAX_PIXELS, Report, Settings, require_pillow
from tensorkiln.runtime.batcher import Batcher

if TYPE_CHECKING:
    from tensorkiln.frontend.source import Source

__all__ = ["Batcher", "Pixels", "Report", "process"]


def process(
    model: Source,
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    pixels: Pixels | None = None,
    format: str | None = None,
    quality: int | None = None,
    top_k: int = 5,
    labels: Sequence[str] | None = None,
    tile: int | None = None,
    max_pixels: int = MAX_PIXELS,
    threads: int | None = None,
    shapes: Mapping[str, Sequence[int | str | Dim]] | None = None,
    constants: Mapping[str, Any] | None = None,
    outputs: Sequence[str] | None = None,
    strict_math: bool = False,
) -> Report:
    """Run a model on a picture, or on all those under a folder. A file that fails is in the report, and stops nothing.

    Args:
        model: As for `tensorkiln.compile`, like `shapes`, `constants`, `outputs` and `strict_math`.
        output: The folder for pictures, or the JSON Lines file for a classifier's scores.
        pixels: What the model expects. The default is RGB from 0 to 1.
        format: Such as `png`. The default is that of each input.
        quality: From 1 to 100, for JPEG, WebP and AVIF.
        top_k: How many classes to list for each picture.
        labels: A name for each class.
        tile: The longest side of a tile. The default follows from the memory that the model needs.
        max_pixels: A larger picture is skipped.
        threads: How many CPUs the model uses. The default is all that the process may use.
    """
    settings = Settings(format, quality, top_k, labels, tile, max_pixels, threads)
    require_pillow()
    # Imported late, so that a server that takes its `Batcher` from here needs only NumPy.
    from tensorkiln.compiler.options import Options
    from tensorkiln.images.job import run_job

    options = Options(shapes=shapes, constants=constants, outputs=outputs, strict_math=strict_math, pixels=pixels)
    return run_job(model, Path(source), output, options, settings, Progress())
