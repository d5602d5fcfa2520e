"""What test_cuda_host.py runs, in a process of its own because the emulator takes the place of any driver."""

import ctypes
import itertools
import os
import traceback

import numpy as np
import pytest

import tensorkiln as tk
from gpu import emulator
from gpu.emulator import DeviceArray
from gpu.handwritten_plan import PRELUDES, assert_right, build, expected, feed_of
from tensorkiln.runtime.native import OpenModel
from tensorkiln.toolchain import nvrtc


def copies_overlap_the_kernels_and_a_repeated_run_is_replayed(settings):
    run = "upload upload same same scale add download copy download copy download"
    with tk.Model(build("cuda")) as model:
        assert emulator.take_log() == "cubin80 cubin80 cubin80 allocate pageable-upload allocate zero add"
        logs = []
        for seed, n in enumerate([100, 100, 100, 7, 7, 101]):
            assert_right(model, n, seed)
            logs.append(emulator.take_log())
        grown, captured = f"{'allocate ' * 11}{run}", f"capture {run} replay"
        assert logs == [grown, captured, "replay", run, captured, f"{'allocate ' * 9}{run}"]
        assert_right(model, 0)
        with pytest.raises(tk.RunError, match="x starts with NaN"):
            model(np.float32([np.nan]), np.float32([0]))
        assert_right(model, 1)


def preparing_the_same_sizes_again_keeps_the_graph(settings):
    native, arrays = OpenModel(build("cuda"), 1), [np.zeros(3, "f") for _ in range(4)]
    context = native.new_context()
    for _ in range(3):
        emulator.take_log()
        context.prepare([(3,)] * 2, {"n": 3})
        context.run(arrays[:2], arrays[2:])
    assert emulator.take_log() == "replay"
    native.close()


def each_gpu_gets_its_own_code(settings):
    for target, gpu, refuses, image in (
        ("cuda", 75, 0, "ptx75"),
        ("cuda", 86, 0, "cubin80"),
        ("cuda", 87, 1, "ptx80"),
        ("cuda", 90, 0, "cubin90"),
        ("cuda", 120, 0, "ptx90"),
        ("cuda:sm_80,sm_89", 86, 0, "cubin80"),
        ("cuda:sm_80,sm_89", 89, 0, "cubin89"),
        ("cuda:sm_80,sm_89", 90, 0, "ptx89"),
    ):
        settings.capability, settings.accepts_cubins = gpu, not refuses
        tk.Model(build(target)).close()
        assert emulator.take_log().split()[:3] == [image] * 3


def kernels_overlap_only_if_they_wait_and_the_driver_can_capture_that(settings):
    settings.capability = 90
    plain, early = "same same scale add", "same early same early scale early add"
    for target, minor, timed, launches in (
        ("cuda", 3, False, early),
        ("cuda", 2, False, plain if nvrtc.major_release() == 12 else early),
        ("cuda", 3, True, plain),
        ("cuda:sm_80,sm_89", 3, False, plain),
    ):
        settings.driver_version = 1000 * nvrtc.major_release() + 10 * minor
        with tk.Model(build(target, timed=timed)) as model:
            assert "early" not in emulator.take_log()
            assert_right(model, 50)
            assert "early" not in emulator.take_log()  # Each kernel follows the wait for a tensor.
            inputs = {name: DeviceArray(array.copy()) for name, array in feed_of(50).items()}
            model.run(inputs, out={name: DeviceArray(np.zeros(50, "f")) for name in ("early", "late")})
            assert emulator.take_log().startswith(f"{launches} copy")


def a_kernel_gets_its_shared_memory_or_the_gpu_is_refused(settings):
    settings.capability = 86
    with tk.Model(build("cuda", shared_bytes=99 << 10)) as model, emulator.recording() as launches:
        assert_right(model, 50)
    shapes = [(each.kernel, each.blocks, each.threads, each.shared_bytes) for each in launches]
    assert shapes == [("same", 1, 32, 0), ("same", 1, 32, 0), ("scale", 2, 32, 99 << 10), ("add", 2, 32, 0)]
    with pytest.raises(tk.BundleError, match="gives a block 101376 bytes of shared memory, and a kernel needs 102400"):
        tk.Model(build("cuda", shared_bytes=100 << 10))


def what_cannot_run_the_model_is_named(settings):
    for name, value, message in (
        ("capability", 70, "Emulator 0 is too old: the kernels need sm_75, and it is sm_70"),
        ("driver_version", 11080, f"the driver is older than CUDA {nvrtc.major_release()}"),
        ("devices", 0, "cuInit failed with CUDA error 100"),
    ):
        setattr(settings, name, value)
        with pytest.raises(tk.BundleError, match=message):
            tk.Model(build("cuda"))


def a_lack_of_memory_is_an_error_that_passes(settings):
    settings.largest_allocation = 1 << 20
    with tk.Model(build("cuda")) as model:
        with pytest.raises(tk.RunError, match="cuMemAlloc failed with CUDA error 2"):
            assert_right(model, 1 << 20)
        assert_right(model, 5)


def any_call_may_fail_and_nothing_leaks(settings):
    for count in itertools.count():
        settings.calls_until_failure = count
        try:
            with tk.Model(build("cuda")) as model:
                for seed in range(3):
                    try:
                        assert_right(model, 40, seed)
                    except tk.RunError:
                        assert settings.calls_until_failure == -1
                        assert_right(model, 40, seed)
        except tk.BundleError as error:
            assert "failed with CUDA error 999" in str(error)
        assert emulator.live_objects() == 0, count
        if settings.calls_until_failure >= 0:
            break
    assert count > 100


def arrays_on_the_device_are_used_in_place_after_their_stream(settings):
    with tk.Model(build("cuda")) as model:
        inputs, out = ({name: DeviceArray(np.zeros(50, "f")) for name in names} for names in ("xz", ("early", "late")))
        logs = []
        for seed in range(4):
            if seed == 3:
                out["late"] = DeviceArray(np.zeros(50, "f"), stream=1)
            for name, array in (feed := feed_of(50, seed)).items():
                places = (ctypes.c_void_p(each.ctypes.data) for each in (inputs[name].array, array))
                emulator.driver().emulator_copy_later(*places, ctypes.c_size_t(array.nbytes))
            emulator.take_log()
            assert model.run(inputs, out=out) == out
            np.testing.assert_equal({name: each.array for name, each in out.items()}, expected(feed))
            logs.append(emulator.take_log().replace("allocate ", ""))
        run = "same same scale add copy download copy"  # Only the check's flag comes to the host.
        assert logs == [run, f"capture {run} replay", "replay", run]
        assert_right(model, 50)


def a_call_that_only_resembles_the_last_is_checked_afresh(settings):
    feed = feed_of(48)
    inputs = {name: DeviceArray(array) for name, array in feed.items()}
    first, second = DeviceArray(np.zeros(48, "f")), DeviceArray(np.zeros(48, "f"))
    with tk.Model(build("cuda")) as model:
        for names, other_size in ((("early", "late"), 0), (("late", "early"), 7), (("late", "early"), 0)):
            first.array[:] = second.array[:] = 0
            results = model.run(inputs, out=dict(zip(names, (first, second), strict=True)))
            np.testing.assert_equal({name: each.array for name, each in results.items()}, expected(feed))
            if other_size:
                assert_right(model, other_size)
        first.__cuda_array_interface__["shape"] = (47,)
        with pytest.raises(tk.InputError, match=r"must be float32\[48\], got float32\[47\]"):
            model.run(inputs, out={"late": first, "early": second})


def wrong_arrays_on_the_device_are_refused(settings):
    def array(size=8, dtype="f", **changes):
        return DeviceArray(np.zeros(size, dtype), **changes)

    x = array(stream=1)
    with tk.Model(build("cuda")) as model:
        with pytest.raises(tk.InputError, match="out must give one for each"):
            model(x, x)
        for z, late, message in (
            (np.zeros(8, "f"), array(), "'z' must be a CUDA array"),
            (array(dtype="d"), array(), r"must be float32\[n\], got float64\[8\]"),
            (array(9), array(), "with n=8"),
            (DeviceArray(np.zeros(16, "f")[::2]), array(), "must be contiguous"),
            (DeviceArray(np.zeros(9, "f")[1:]), array(), "multiple of 16 bytes"),
            (x, array(7), r"must be float32\[8\], got float32\[7\]"),
            (x, array(data=(64, True)), "must be writable"),
            (x, x, "overlap"),
            (x, array(stream=2), "of one stream"),
        ):
            with pytest.raises(tk.InputError, match=message):
                model.run({"x": x, "z": z}, out={"early": array(), "late": late})


def a_timed_build_reads_events(settings):
    settings.kernel_nanoseconds = 10**6
    native, marks = OpenModel(build("cuda", timed=True), 1), np.zeros((4, 3), np.int64)
    context, arrays = native.new_context(), [np.zeros(3, "f") for _ in range(4)]
    context.prepare([(3,)] * 2, {"n": 3})
    native.record(context, marks)
    for _ in range(3):
        emulator.take_log()
        context.run(arrays[:2], arrays[2:])
    assert emulator.take_log() == "replay"
    assert native.device_name == "Emulator 0"
    assert marks.tolist() == [[n * 10**6, (n + 1) * 10**6, 1] for n in range(4)]
    native.close()


def a_fault_in_a_kernel_is_an_error_that_names_it(settings):
    settings.accepts_cubins = False
    prelude = PRELUDES["cuda"] + "#undef I\n#define I ((int)threadIdx.x - (n > 40))\n"
    with tk.Model(build("cuda", prelude)) as model:
        assert_right(model, 32)
        with pytest.raises(tk.RunError, match=r"CUDA error 700: scale: global access .* is out of bounds"):
            assert_right(model, 50)


SCENARIOS = [
    copies_overlap_the_kernels_and_a_repeated_run_is_replayed,
    preparing_the_same_sizes_again_keeps_the_graph,
    each_gpu_gets_its_own_code,
    kernels_overlap_only_if_they_wait_and_the_driver_can_capture_that,
    a_kernel_gets_its_shared_memory_or_the_gpu_is_refused,
    what_cannot_run_the_model_is_named,
    a_lack_of_memory_is_an_error_that_passes,
    any_call_may_fail_and_nothing_leaks,
    arrays_on_the_device_are_used_in_place_after_their_stream,
    a_call_that_only_resembles_the_last_is_checked_afresh,
    wrong_arrays_on_the_device_are_refused,
    a_timed_build_reads_events,
    a_fault_in_a_kernel_is_an_error_that_names_it,
]


def main():
    """Prints the name of each scenario that passes. Each gets a child process, and so a fresh driver."""
    emulator.install()
    build("cuda", timed=True)
    with emulator.settings(capability=90):  # The cubins stand for this PTX, which waits where an early launch must.
        tk.Model(build("cuda")).close()
    emulator.take_log()
    for scenario in SCENARIOS:
        if not os.fork():
            try:
                with emulator.settings(accepts_cubins=True, driver_version=1000 * nvrtc.major_release() + 40):
                    scenario(emulator.current_settings())
                assert emulator.take_misuse() == ""
                assert emulator.live_objects() == emulator.driver().emulator_context_depth() == 0
                print(scenario.__name__, flush=True)
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        os.wait()
