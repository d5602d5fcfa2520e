"""The examples of the kernel language: the blur beside Halide, attention beside PyTorch, and each way's overhead.

Needs torch and halide.
"""

import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from turns import rounds_of

from tensorkiln.support.cpus import usable_cpus

sys.path.append(str(Path(__file__).parents[1] / "examples"))


def halide_blur(schedule: str, image: np.ndarray, out: np.ndarray) -> partial[None]:
    import halide as hl

    source, across, down = hl.ImageParam(hl.Float(32), 2), hl.Func("across"), hl.Func("down")
    x, y, band, row = map(hl.Var, ("x", "y", "band", "row"))
    across[x, y] = (source[x, y] + source[x + 1, y] + source[x + 2, y]) * hl.f32(1 / 3)
    down[x, y] = (across[x, y] + across[x, y + 1] + across[x, y + 2]) * hl.f32(1 / 3)
    lanes = hl.get_host_target().natural_vector_size(hl.Float(32))
    down.split(y, band, row, 16).parallel(band).vectorize(x, lanes)
    if schedule == "stored":
        across.compute_root().split(y, band, row, 16).parallel(band).vectorize(x, lanes)
    elif schedule == "banded":
        across.compute_at(down, band).vectorize(x, lanes)
    return partial(down.compile_to_callable([source]), hl.Buffer(image), hl.Buffer(out))


def compare_blur() -> None:
    import blur

    image = np.random.default_rng(0).random((1920, 2560), np.float32)
    ours, theirs, copy = np.empty((1918, 2558), np.float32), np.empty((1918, 2558), np.float32), np.empty_like(image)
    print("| schedule | tensorkiln ms | Halide ms | copy ms | Halide over tensorkiln |")
    for schedule in blur.SCHEDULES:
        runs = {
            "ours": partial(blur.blur.with_schedule(schedule), image, out=ours),
            "theirs": halide_blur(schedule.__name__, image, theirs),
            "copy": partial(np.copyto, copy, image),
        }
        rounds = rounds_of(runs, 7, 0.15)
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)
        cells = " | ".join(f"{1e3 * median(times[name] for times in rounds):.2f}" for name in runs)
        print(f"| {schedule.__name__} | {cells} | {median(t['theirs'] / t['ours'] for t in rounds):.2f} |")


def added_memory(name: str) -> None:
    """Run in a process of its own: how far one large call raises the peak, after a small one has compiled it."""
    import attention

    function, tensors = getattr(attention, name), attention.inputs()
    function(*attention.inputs(tokens=8))
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before = peak_kilobytes()
    function(*tensors)
    print((peak_kilobytes() - before) // 1024)


def peak_kilobytes() -> int:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def compare_attention() -> None:
    import attention
    import torch

    torch.set_num_threads(usable_cpus())
    names = ("attention", "eager")
    rounds = rounds_of({name: partial(getattr(attention, name), *attention.inputs()) for name in names}, 7)
    for name in names:
        added = subprocess.run([sys.executable, __file__, name], check=True, capture_output=True, text=True).stdout
        print(f"{name}: {1e3 * median(times[name] for times in rounds):.1f} ms, {added.strip()} MiB more at its peak")
    print(f"speedup {median(times['eager'] / times['attention'] for times in rounds):.2f}")


def compare_overheads() -> None:
    import dispersion

    ways = ("direct_call", "raw_kernel", "library", "pytorch_operator", "onnx_operator")
    rounds = rounds_of({way: partial(getattr(dispersion, way)(), np.ones(8, np.float32)) for way in ways}, 5, 0.05)
    for way in ways:
        print(f"| {way.replace('_', ' ')} | {1e6 * median(times[way] for times in rounds):.1f} us |")


if __name__ == "__main__":
    if sys.argv[1:]:
        added_memory(sys.argv[1])
    else:
        compare_blur()
        compare_attention()
        compare_overheads()
