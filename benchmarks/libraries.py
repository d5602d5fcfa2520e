"""Whole jobs of other people's libraries, unedited: on ONNX Runtime, and after `tensorkiln.ort.install()`.

Each measurement is a new process, and the two engines take turns. It exits with 1 if their answers differ.
Needs `pip install rapidocr magika silero-vad piper-tts`, beside the extra `benchmarks`.
"""

import argparse
import importlib
import os
import pickle
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import platformdirs

FOLDER = platformdirs.user_cache_path("tensorkiln-benchmarks")
SPEECH = FOLDER / "speech.npy"
TOLERANCE = 2e-3
"""Of the largest number in an answer."""
LINES = (
    "The kiln was lit on Tuesday, a little before six in the morning.",
    "By noon it had reached 600 degrees, and the first cones began to bend.",
    "Nobody opens the door until the bricks are cool enough to touch.",
    "Forty bowls went in, and thirty-eight came out whole.",
)


class Answer(NamedTuple):
    exact: object
    numbers: np.ndarray


Job = Callable[[], Answer]


def rapidocr() -> Job:
    """Finds and reads 16 lines on a page."""
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr import RapidOCR

    page = Image.new("RGB", (1024, 768), "white")
    ImageDraw.Draw(page).multiline_text((40, 30), "\n".join(LINES * 4), "black", ImageFont.load_default(26), spacing=18)
    reader = RapidOCR(params={"Global.log_level": "error"})

    def job() -> Answer:
        result = reader(page)
        return Answer((result.txts, result.boxes.tolist()), np.array(result.scores))

    return job


def magika() -> Job:
    """Names the types of 200 files."""
    from magika import Magika

    files = sorted(path for path in Path(sysconfig.get_path("stdlib")).glob("[a-l]*/*") if path.is_file())[:200]
    identifier = Magika()

    def job() -> Answer:
        results = identifier.identify_paths(files)
        return Answer([str(result.output.label) for result in results], np.array([result.score for result in results]))

    return job


def silero() -> Job:
    """Finds the speech in a minute of sound."""
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    sound, model = torch.from_numpy(np.resize(np.load(SPEECH), 60 * 16000)), load_silero_vad(onnx=True)

    def job() -> Answer:
        spans = get_speech_timestamps(sound, model)
        return Answer(spans, model.audio_forward(sound[: 3 * 16000], 16000).numpy())

    return job


def piper() -> Job:
    """Speaks four sentences. The noise is off, since the engines draw different numbers."""
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", file) for file in (name, f"{name}.json")))

    def job() -> Answer:
        chunks = voice.synthesize(" ".join(LINES), SynthesisConfig(noise_scale=0, noise_w_scale=0))
        sounds = [chunk.audio_float_array for chunk in chunks]
        return Answer([*map(len, sounds)], np.concatenate(sounds))

    return job


def resnet50() -> Job:
    """No library, but a plain session and one run."""
    import onnxruntime

    session = onnxruntime.InferenceSession(FOLDER / "resnet50.onnx")
    feed = {session.get_inputs()[0].name: np.random.default_rng(0).random((1, 3, 224, 224), np.float32)}
    return lambda: Answer(None, session.run(None, feed)[0])


JOBS = {job.__name__: job for job in (rapidocr, magika, silero, piper, resnet50)}


class Measured(NamedTuple):
    first_answer_seconds: float
    start_seconds: float
    """For the imports, and whatever sessions the library makes before it has a job."""
    job_seconds: float
    answer: Answer


def measure_here(name: str, engine: str) -> Measured:
    start = time.perf_counter()
    if engine == "tensorkiln":
        importlib.import_module("tensorkiln.ort").install()
    job = JOBS[name]()
    started = time.perf_counter()
    answer, ends = job(), [time.perf_counter()]
    while len(ends) < 3 or ends[-1] - ends[0] < 1:
        job()
        ends.append(time.perf_counter())
    maps = Path("/proc/self/maps")
    if engine == "tensorkiln" and maps.exists() and "onnxruntime_pybind11_state" in maps.read_text():
        raise RuntimeError("ONNX Runtime was loaded")
    return Measured(ends[0] - start, started - start, float(np.median(np.diff(ends))), answer)


def measure(name: str, engine: str, scratch: Path) -> Measured:
    command = [sys.executable, __file__, name, "--child", engine, str(scratch / "result")]
    settings = {"TENSORKILN_CACHE_DIR": str(scratch / "cache"), "ORT_DISABLE_TELEMETRY": "1"}
    subprocess.run(command, check=True, env=os.environ | settings)
    return pickle.loads((scratch / "result").read_bytes())


def prepare(name: str, scratch: Path) -> None:
    """What the job reads, so that neither engine's time has a download in it."""
    if name == "resnet50":
        from models import chosen

        assert chosen([name])[0].path.exists()
    if name == "silero" and not SPEECH.exists():
        sound = measure("piper", "onnxruntime", scratch).answer.numbers
        at_16_khz = np.interp(np.arange(0, len(sound), 22050 / 16000), np.arange(len(sound)), sound)
        SPEECH.parent.mkdir(parents=True, exist_ok=True)
        np.save(SPEECH, np.concatenate([at_16_khz, np.zeros(2 * 16000)]).astype(np.float32))


def compare(name: str, rounds: int) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        prepare(name, scratch := Path(folder))
        reference, cold = (measure(name, engine, scratch) for engine in ("onnxruntime", "tensorkiln"))
        turns = [[measure(name, engine, scratch) for engine in ("onnxruntime", "tensorkiln")] for _ in range(rounds)]
    theirs, ours = zip(*turns, strict=True)
    wanted, given = reference.answer, ours[-1].answer
    is_same = given.exact == wanted.exact
    error = np.abs(given.numbers - wanted.numbers).max() / np.abs(wanted.numbers).max() if is_same else np.inf
    jobs = [median(each.job_seconds for each in runs) for runs in (theirs, ours)]
    starts = [median(each.start_seconds for each in runs) for runs in (theirs, ours)]
    print(
        f"| {name} | {1000 * jobs[0]:.0f} | {1000 * jobs[1]:.0f} | {jobs[0] / jobs[1]:.2f} "
        f"| {starts[0]:.2f} | {starts[1]:.2f} | {cold.first_answer_seconds:.1f} | {error:.0e} |",
        flush=True,
    )
    return bool(error <= TOLERANCE)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}; the default is all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        engine, result = arguments.child
        Path(result).write_bytes(pickle.dumps(measure_here(*arguments.jobs, engine)))
        return 0
    print(
        "| Job | ONNX Runtime, ms | tensorkiln, ms | Times as fast | Its start, s | Our start, s "
        "| First answer with an empty cache, s | Difference |\n|---|--:|--:|--:|--:|--:|--:|--:|"
    )
    are_same = [compare(name, arguments.rounds) for name in arguments.jobs or JOBS]
    return 0 if all(are_same) else 1


if __name__ == "__main__":
    sys.exit(main())
