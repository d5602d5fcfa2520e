"""What a job is told, and what it reports."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec

from tensorkiln.core.errors import InputError, UnsupportedError
from tensorkiln.runtime.model import MOST_THREADS

MAX_PIXELS = 80_000_000
"""Just below where Pillow starts to suspect a decompression bomb."""
FORMATS = ("jpg", "jpeg", "png", "webp", "tif", "tiff", "bmp", "gif", "avif")
SHORTEST_TILE = 16
SCORES_FILE = "results.jsonl"


def require_pillow() -> None:
    if find_spec("PIL") is None:
        raise UnsupportedError("reading and writing pictures needs Pillow: pip install 'tensorkiln[images]'")


@dataclass(frozen=True)
class Settings:
    format: str | None = None
    quality: int | None = None
    top_k: int = 5
    labels: Sequence[str] | None = None
    tile: int | None = None
    max_pixels: int = MAX_PIXELS
    threads: int | None = None

    def __post_init__(self) -> None:
        if self.format is not None and str(self.format).lower().lstrip(".") not in FORMATS:
            raise InputError(f"format must be one of {', '.join(FORMATS)}, not {self.format!r}")
        if isinstance(self.labels, str) or not all(isinstance(label, str) for label in self.labels or ()):
            raise InputError("labels must be a list of names, one for each class")
        for name, given, low, high in (
            ("quality", 1 if self.quality is None else self.quality, 1, 100),
            ("top_k", self.top_k, 1, None),
            ("tile", SHORTEST_TILE if self.tile is None else self.tile, SHORTEST_TILE, None),
            ("max_pixels", self.max_pixels, 1, None),
            ("threads", 1 if self.threads is None else self.threads, 1, MOST_THREADS),
        ):
            if not (isinstance(given, int) and low <= given <= (high or given)):
                raise InputError(f"{name} must be an int from {low}{f' to {high}' if high else ''}, not {given!r}")

    @property
    def extension(self) -> str | None:
        return None if self.format is None else "." + self.format.lower().lstrip(".")


@dataclass
class Report:
    """How a job went. Files are named by their paths inside the source folder."""

    done: int = 0
    resumed: int = 0
    """Pictures that an earlier run had finished."""
    failures: dict[str, str] = field(default_factory=dict)
    """The reason for each file that was skipped."""
    ignored: list[str] = field(default_factory=list)
    """The files that are not pictures."""
    notes: list[str] = field(default_factory=list)
    """What a user should know of the results, such as that tiles were blended."""
    seconds: dict[str, float] = field(default_factory=dict)
    """By stage, and the `total`. Decode, model and encode overlap, and each is summed over its threads."""
    runs_at_once: int = 0
    threads_per_run: int = 0
