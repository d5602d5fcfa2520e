"""A whole job: find the pictures, leave out those that are done, and write the results of the rest."""

from __future__ import annotations

import hashlib
import json
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.compiler.options import Options
from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import InputError, RunError
from tensorkiln.core.progress import Progress
from tensorkiln.frontend.source import Source, frontend_for
from tensorkiln.images.engine import Engine, arrange
from tensorkiln.images.journal import SUFFIX, Journal, open_journal, writing_result
from tensorkiln.images.network import Network
from tensorkiln.images.settings import SCORES_FILE, Report, Settings
from tensorkiln.images.survey import FORMAT_BY_EXTENSION, Picture, explain, result_names, survey
from tensorkiln.images.tiles import Tiler
from tensorkiln.support.cpus import usable_cpus


def run_job(
    model: Source,
    source: Path,
    destination: str | os.PathLike[str],
    options: Options,
    settings: Settings,
    progress: Progress,
) -> Report:
    start, output = time.perf_counter(), Path(destination)
    if not source.exists():
        raise InputError(f"there is no file or folder {source}")
    if output.exists() and not output.is_dir():
        _check_file(model, output)
    network = Network(model, options, progress)
    if os.fspath(destination).endswith(os.sep) and not output.exists():
        output.mkdir(parents=True)
    job = Job(network, settings, progress)
    job.report.seconds["compile"] = time.perf_counter() - start
    (job.transform if network.makes_pictures else job.classify)(source, output)
    job.report.seconds["total"] = time.perf_counter() - start
    return job.report


class Job:
    def __init__(self, network: Network, settings: Settings, progress: Progress) -> None:
        self.report = Report()
        self._network, self._settings, self._progress = network, settings, progress
        self._tiler = Tiler(network, settings.tile, settings.max_pixels)
        self._inputs: set[str] = set()
        manifest = network.bundle.manifest
        facts = (
            manifest.library_sha256,
            manifest.weights_id,
            settings.format,
            settings.quality,
            settings.tile,
            settings.top_k,
        )
        self._identity = hashlib.sha256(repr(facts).encode()).hexdigest()

    def transform(self, source: Path, output: Path) -> None:
        """Into a folder, or from one file into another."""
        extension = self._settings.extension
        is_one_file = source.is_file() and output.suffix.lower() in FORMAT_BY_EXTENSION and not output.is_dir()
        if not is_one_file:
            _check_folder(source, output)
        pictures = self._find(source, output)
        if self._network.resizes and not all(map(self._tiler.runs_whole, {picture.extent for picture in pictures})):
            self._network = self._network.leaving_resize(self._progress)
            self._tiler = Tiler(self._network, self._settings.tile, self._settings.max_pixels)
        folder = output.parent if is_one_file else output
        extension = extension or (output.suffix.lower() if is_one_file else None)
        names = [output.name] * len(pictures) if is_one_file else result_names([p.name for p in pictures], extension)
        name_of = dict(zip(pictures, names, strict=True))

        def written(picture: Picture) -> list[object] | None:
            with suppress(OSError):
                return [name_of[picture], (folder / name_of[picture]).stat().st_size]
            return None

        def work(engine: Engine, picture: Picture) -> object:
            destination = self._checked(folder / name_of[picture])
            format = FORMAT_BY_EXTENSION[extension] if extension else picture.format
            engine.transform(picture, destination, format, self._settings.quality)
            return written(picture)

        with nullcontext() if is_one_file else open_journal(folder / SUFFIX, self._identity) as journal:
            pending = [p for p in pictures if not (journal and (was := journal.result_of(p)) and was == written(p))]
            self.report.resumed = len(pictures) - len(pending)
            # The largest first, so that no CPU is left waiting for one at the end.
            for _ in self._run(work, sorted(pending, key=lambda picture: -math.prod(picture.extent)), journal):
                pass

    def classify(self, source: Path, output: Path) -> None:
        output = output / SCORES_FILE if output.is_dir() else output
        if output.suffix.lower() in FORMAT_BY_EXTENSION:
            raise InputError(f"the model gives scores, so the results go into a JSON Lines file, not into {output}")
        labels, classes = self._settings.labels, self._network.classes
        if labels is not None and classes is not None and len(labels) != classes:
            raise InputError(f"the model has {classes} classes, but there are {len(labels)} labels")
        journal_path = output.with_name(f".{output.name}{SUFFIX}")
        pictures = self._find(source, output)
        # A file that an earlier run wrote is no input, even if it lies among them.
        self._inputs -= {os.path.realpath(output)} if journal_path.exists() else set()
        self._checked(output)

        def work(engine: Engine, picture: Picture) -> object:
            return _best(engine.scores(picture), self._settings.top_k)

        with open_journal(journal_path, self._identity) as journal:
            best = {picture: top for picture in pictures if (top := journal.result_of(picture)) is not None}
            self.report.resumed = len(best)
            best.update(self._run(work, [picture for picture in pictures if picture not in best], journal))
            with writing_result(output) as file:
                for picture in filter(best.__contains__, pictures):
                    file.write(_line(picture.name, best[picture], labels))

    def _find(self, source: Path, output: Path) -> list[Picture]:
        with self._progress.phase("find pictures"):
            found = survey(source, output.resolve(), self._settings.max_pixels, self._progress)
        if not (found.pictures or found.failures):
            raise InputError(f"there are no pictures in {source}")
        self.report.seconds["find"] = self._progress.seconds["find pictures"]
        self.report.failures, self._inputs = found.failures, found.real_paths
        self.report.ignored = [name for name in found.ignored if not name.endswith(SUFFIX)]
        return found.pictures

    def _checked(self, destination: Path) -> Path:
        if os.path.realpath(destination) in self._inputs:
            raise InputError(f"{destination} is an input, and is not overwritten")
        return destination

    def _run(
        self, work: Callable[[Engine, Picture], object], pictures: Sequence[Picture], journal: Journal | None
    ) -> Iterator[tuple[Picture, Any]]:
        if not pictures:
            return
        report = self.report
        with self._progress.phase("process"), closing(self._start_engine(pictures)) as engine:
            for count, (picture, outcome) in enumerate(engine.each(lambda picture: work(engine, picture), pictures), 1):
                if error := outcome.exception():
                    report.failures[picture.name] = explain(error)
                else:
                    report.done += 1
                    if journal:
                        journal.add(picture, outcome.result())
                    yield picture, outcome.result()
                self._progress.report("process", count, len(pictures))
        report.seconds |= engine.seconds
        report.notes, report.failures = list(engine.notes), dict(sorted(report.failures.items()))

    def _start_engine(self, pictures: Sequence[Picture]) -> Engine:
        largest = max((picture.extent for picture in pictures), key=math.prod)
        with suppress(InputError):  # It is reported when that picture's turn comes.
            largest = self._tiler.for_picture(largest).tile
        chosen = arrange(self._settings.threads or usable_cpus(), len(pictures), self._network.workspace_bytes(largest))
        self.report.runs_at_once, self.report.threads_per_run = chosen.lanes, chosen.threads
        return Engine(self._network, self._tiler, chosen)


def _check_file(model: Source, output: Path) -> None:
    if not output.is_file():
        raise InputError(f"{output} is a device or a pipe, and results need a file or a folder")
    if isinstance(model, str | os.PathLike) and os.path.isfile(model):
        data = [Path(model).parent / name for name in frontend_for(model).data_files()]
        if any(map(output.samefile, [model, *data])):
            raise InputError(f"{output} is the model, or its data, so the results cannot go there")


def _check_folder(source: Path, output: Path) -> None:
    if output.exists() and not output.is_dir():
        raise InputError(f"{output} is not a folder")
    inside, outside = output.resolve(), source.resolve()
    if inside == outside:
        raise InputError(f"the results would overwrite the pictures in {source}; choose another folder")
    if inside.is_relative_to(outside) and output.exists() and any(output.iterdir()) and not (output / SUFFIX).exists():
        raise InputError(f"{output} is inside {source} and holds files that may be inputs; choose another folder")


def _best(scores: Array, count: int) -> list[tuple[int, float]]:
    numbers = scores.astype(np.float32)
    if not np.isfinite(numbers).all():
        raise RunError("the model's scores are not finite")
    # Through text, so that a float32 keeps its few digits.
    return [(int(index), float(str(numbers[index]))) for index in np.argsort(-numbers, kind="stable")[:count]]


def _line(name: str, best: Sequence[tuple[int, float]], labels: Sequence[str] | None) -> bytes:
    top = [{"class": n, **({"label": labels[n]} if labels and n < len(labels) else {}), "score": x} for n, x in best]
    # The bytes of a name that is not UTF-8 become JSON escapes.
    return json.dumps({"file": name, "top": top}, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
