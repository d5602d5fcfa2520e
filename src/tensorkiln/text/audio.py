"""Sound, as an encoder of speech takes it."""

import os

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import InputError
from tensorkiln.text.packages import require


def as_samples(sound: object, rate: int) -> Array:
    """One channel of float32. A file is mixed down and resampled, and an array is taken to have the rate."""
    samples = _read(sound, rate) if isinstance(sound, str | os.PathLike) else np.asarray(sound)
    if samples.ndim != 1 or samples.dtype.kind != "f":
        given = f"{samples.dtype}{list(samples.shape)}"
        raise InputError(f"sound must be a file, or one axis of floats from -1 to 1 at {rate} Hz, got {given}")
    if not samples.size:
        raise InputError("the sound is empty")
    if not np.isfinite(samples).all():
        raise InputError("the sound has samples that are not finite")
    return samples.astype(np.float32, copy=False)


def _read(path: str | os.PathLike[str], rate: int) -> Array:
    soundfile = require("soundfile", "reading a sound file")
    try:
        with open(path, "rb") as file:
            channels, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
    except OSError as error:
        raise InputError(f"cannot read the sound file {path}: {error.strerror}") from error
    except soundfile.LibsndfileError as error:
        raise InputError(f"cannot read the sound file {path}: {error.error_string}") from error
    samples: Array = channels.mean(axis=1)
    return samples if own_rate == rate else require("soxr", "resampling sound").resample(samples, own_rate, rate)
