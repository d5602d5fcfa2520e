"""Takes pictures through the model, with the stages overlapping.

Each picture in flight has a thread, which decodes it, hands its tiles to the lanes that run the model, puts their
results together and encodes them. Pillow and the model release the interpreter's lock. Every queue is bounded: the
pictures by their number and their bytes, and each picture's tiles by the number of lanes.
"""

from __future__ import annotations

import itertools
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import InputError
from tensorkiln.images.decoding import Decoded, decode
from tensorkiln.images.encoding import encode
from tensorkiln.images.journal import writing_result
from tensorkiln.images.network import Network
from tensorkiln.images.survey import Picture
from tensorkiln.images.tiles import Cut, Tiler, Tiling
from tensorkiln.runtime.model import Model

_MOST_PICTURE_BYTES = 512 << 20
"""For the pictures in flight. A larger one goes alone."""
_MOST_WORKSPACE_BYTES = 512 << 20
_Result = TypeVar("_Result")


class Arrangement(NamedTuple):
    lanes: int
    """Runs of the model at once, ..."""
    threads: int
    """... the threads inside each, ..."""
    pictures: int
    """... and pictures between the start of decoding and the end of encoding."""


def arrange(cpus: int, pictures: int, workspace_bytes: int) -> Arrangement:
    """Separate runs never wait for each other, but each needs a workspace, and the last ones leave CPUs idle."""
    if pictures >= 2 * cpus and cpus * workspace_bytes <= _MOST_WORKSPACE_BYTES:
        return Arrangement(cpus, 1, 2 * cpus)
    return Arrangement(1, cpus, cpus + 1)


class _Budget:
    """Bytes, granted in the order of asking."""

    def __init__(self, size: int) -> None:
        self._size = self._free = size
        self._turn, self._changed = threading.Lock(), threading.Condition()

    @contextmanager
    def holding(self, wanted: int) -> Iterator[None]:
        size = min(wanted, self._size)
        with self._turn, self._changed:
            self._changed.wait_for(lambda: self._free >= size)
            self._free -= size
        try:
            yield
        finally:
            with self._changed:
                self._free += size
                self._changed.notify()


class Engine:
    def __init__(self, network: Network, tiler: Tiler, arrangement: Arrangement) -> None:
        self.seconds = dict.fromkeys(
            ("decode", "model", "encode") if network.makes_pictures else ("decode", "model"), 0.0
        )
        """Summed over the threads."""
        self.notes: dict[str, None] = {}
        self._network, self._tiler, self._arrangement = network, tiler, arrangement
        self._model = Model(network.bundle, arrangement.threads)
        self._lanes = ThreadPoolExecutor(arrangement.lanes, "tensorkiln-model")
        self._carriers = ThreadPoolExecutor(arrangement.pictures, "tensorkiln-picture")
        self._budget, self._spares = _Budget(_MOST_PICTURE_BYTES), queue.LifoQueue[Array]()
        self._clock, self._is_closed = threading.Lock(), False

    def close(self) -> None:
        """Pictures that are being encoded are finished, and the others given up."""
        self._is_closed = True
        self._lanes.shutdown(cancel_futures=True)
        self._carriers.shutdown(cancel_futures=True)
        self._model.close()

    def each(
        self, work: Callable[[Picture], _Result], pictures: Iterable[Picture]
    ) -> Iterator[tuple[Picture, Future[_Result]]]:
        """Each picture with its outcome, as they finish."""
        waiting, started = iter(pictures), dict[Future[_Result], Picture]()
        while True:
            for picture in itertools.islice(waiting, 2 * self._arrangement.pictures - len(started)):
                started[self._carriers.submit(work, picture)] = picture
            if not started:
                return
            for future in wait(started, return_when=FIRST_COMPLETED).done:
                yield started.pop(future), future

    def scores(self, picture: Picture) -> Array:
        with self._decoded(picture) as (decoded, tiling):
            pixels = self._tile_of(decoded.colour, tiling.rows[0], tiling.columns[0])
            return self._lanes.submit(self._run, pixels, None).result().ravel()

    def transform(self, picture: Picture, destination: Path, format: str, quality: int | None) -> None:
        with self._decoded(picture) as (decoded, tiling):
            result = self._through_model(decoded.colour, tiling)
            decoded.colour.close()
            with self._timed("encode"), writing_result(destination) as file:
                if (alpha := decoded.alpha) is not None:
                    seen = self._network.seen_part((alpha.height, alpha.width))
                    alpha = alpha.resize(result.size, Image.Resampling.BICUBIC, seen)
                encode(result, alpha, decoded.profile, file, format, quality)
            result.close()

    @contextmanager
    def _decoded(self, picture: Picture) -> Iterator[tuple[Decoded, Tiling]]:
        network = self._network
        # Pillow keeps four bytes a pixel, and turning or converting a picture needs it twice.
        needed = 8 * math.prod(picture.extent)
        with suppress(InputError):  # It may fit once it is upright.
            needed += 4 * math.prod(self._tiler.for_picture(picture.extent).result)
        with self._budget.holding(needed):
            if self._is_closed:
                raise InputError("the job was stopped")
            with self._timed("decode"):
                decoded = decode(Path(picture.path), network.channels)
                extent = decoded.colour.height, decoded.colour.width
                tiling = self._tiler.for_picture(extent)
                if network.leaves_resize:
                    size, part = network.seen_extent(extent)[::-1], network.seen_part(extent)
                    decoded.colour = decoded.colour.resize(size, Image.Resampling.BILINEAR, part)
            if decoded.has_more_frames:
                self.notes["Only the first frame of an animation, or the first page of a file, was used."] = None
            if reason := tiling.blended_because:
                self.notes[f"Overlapping tiles were blended, so results differ from untiled ones: {reason}."] = None
            yield decoded, tiling

    def _through_model(self, image: Image.Image, tiling: Tiling) -> Image.Image:
        canvas = None
        for rows, columns, result in self._results(image, tiling):
            with self._timed("encode"):
                kept = result[0, rows.kept, columns.kept]
                part = Image.fromarray(kept if kept.shape[2] > 1 else kept[..., 0].copy())
                if tiling.count == 1:
                    canvas = part
                else:
                    canvas = canvas or Image.new(part.mode, tiling.result[::-1], None)
                    canvas.paste(part, (columns.place, rows.place), _fading(rows, columns))
        assert canvas is not None
        return canvas

    def _results(self, image: Image.Image, tiling: Tiling) -> Iterator[tuple[Cut, Cut, Array]]:
        """Each tile's, in reading order. An array is valid until the next is asked for."""
        waiting, size = itertools.product(tiling.rows, tiling.columns), math.prod(tiling.tile_result)
        started: deque[tuple[Cut, Cut, Array, Future[Array]]] = deque()
        while True:
            for rows, columns in itertools.islice(waiting, self._arrangement.lanes + 1 - len(started)):
                pixels, buffer = self._tile_of(image, rows, columns), self._buffer(size)
                future = self._lanes.submit(self._run, pixels, buffer[:size].reshape(tiling.tile_result))
                started.append((rows, columns, buffer, future))
            if not started:
                return
            rows, columns, buffer, future = started.popleft()
            yield rows, columns, future.result()
            self._spares.put(buffer)

    def _buffer(self, size: int) -> Array:
        try:
            spare = self._spares.get_nowait()
        except queue.Empty:
            return np.empty(size, np.uint8)
        return spare if spare.size >= size else np.empty(size, np.uint8)

    def _tile_of(self, image: Image.Image, rows: Cut, columns: Cut) -> Array:
        with self._timed("decode"):
            right, bottom = (
                min(columns.start + columns.length, image.width),
                min(rows.start + rows.length, image.height),
            )
            box = (columns.start, rows.start, right, bottom)
            pixels = np.atleast_3d(np.asarray(image if box == (0, 0, *image.size) else image.crop(box)))
            missing = ((0, rows.length - pixels.shape[0]), (0, columns.length - pixels.shape[1]), (0, 0))
            return (np.pad(pixels, missing, "edge") if missing[0][1] or missing[1][1] else pixels)[None]

    def _run(self, pixels: Array, out: Array | None) -> Array:
        (taken,), (given,) = self._model.inputs, self._model.outputs
        with self._timed("model"):
            return self._model.run({taken.name: pixels}, out=None if out is None else {given.name: out})[given.name]

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        with self._clock:
            self.seconds[stage] += time.perf_counter() - start


def _fading(rows: Cut, columns: Cut) -> Image.Image | None:
    """How much of a tile shows over those above it and to its left."""
    if not (rows.fade or columns.fade):
        return None
    down, across = (np.minimum(np.arange(1, c.kept.stop - c.kept.start + 1) / (c.fade + 1), 1) for c in (rows, columns))
    return Image.fromarray(np.rint(255 * np.outer(down, across)).astype(np.uint8))
