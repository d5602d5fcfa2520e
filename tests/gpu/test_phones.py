"""OpenCL as phones have it. The libraries here, as in all the GPU tests, get the arithmetic of phones.py."""

import ctypes.util
import itertools
import operator
import os
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tensorkiln as tk
from compiler.targets.runners import needs
from gpu.environment import needs_opencl, needs_ziglang, python, succeed
from gpu.handwritten_plan import build
from gpu.llama import llama
from kernel import test_maths as maths
from models import assert_same, f32, i64, normal, onnxruntime_outputs, parse
from tensorkiln import lang
from tensorkiln.codegen.text import device_prelude
from tensorkiln.compiler.backends.gpu import OpenClBackend
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model
from tensorkiln.runtime import program_cache

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
RANDOM = np.random.default_rng(0)


def compiled(source, **options):
    """All under one name, so that the runtime is compiled once."""
    return compile_model(source, Options(target="opencl", name="net", **options))


def routines_of(compilation):
    return [routine for each in compilation.planned.step_groups for routine in each.kernel.routines]


def kernels_of(compilation):
    return "".join({routine.symbol: routine.source for routine in routines_of(compilation)}.values())


def run(compilation, feed):
    with tk.Model(compilation.bundle) as model:
        return model.run(feed)


def elementwise(nodes, opset=20, **feed):
    """The results of `nodes`, each of which is an output, on vectors of one length. Also the kernels."""
    types = {"float32": "float", "float64": "double"}
    inputs = ", ".join(f"{types.get(x.dtype.name, x.dtype.name)}[n] {name}" for name, x in feed.items())
    body = " ".join(f"{name} = {node}" for name, node in nodes.items())
    model = parse(f"({inputs}) => ({', '.join(nodes)}) {{ {body} }}", opset)
    compilation = compiled(model)
    return run(compilation, feed), kernels_of(compilation)


def assert_identical(results, expected):
    for name, wanted in expected.items():
        assert results[name].dtype == wanted.dtype
        assert maths.identical(results[name], wanted).all(), name


@needs_opencl
def test_the_elementary_functions_keep_their_bounds_with_no_float64():
    """A sample, since test_maths.py runs the same operations, with no fused multiply-add, on more arguments."""
    x, y, exact = (each[::-7] for each in maths.powers())
    signed = np.where(np.arange(len(x)) % 2, x, -x)
    results, kernels = elementwise({"power": "Pow(x, y)", "sin": "Sin(z)", "tanh": "Tanh(z)"}, x=x, y=y, z=signed)
    maths.assert_within(maths.ulps(results.pop("power"), exact), 0.51, x, y)
    for name, result in results.items():
        meaning, bound = maths.ULP_BOUNDS[getattr(maths.maths, name)]
        maths.assert_within(maths.ulps(result, meaning(signed.astype(float))), bound, signed)
    assert "double" not in kernels


@needs_opencl
def test_quotients_roots_and_remainders_are_exact():
    whole = [grid.ravel().astype("f") for grid in np.meshgrid(range(300), range(300))]
    x, y = map(np.concatenate, zip(maths.pairs(), whole, strict=True))
    results, kernels = elementwise({"quotient": "Div(x, y)", "root": "Sqrt(x)", "rest": "Mod<fmod=1>(x, y)"}, x=x, y=y)
    is_subnormal = np.abs(x / y) <= maths.TINY
    assert np.abs(results["quotient"] - x / y)[is_subnormal].max() <= f32(1e-45)
    results["quotient"] = np.where(is_subnormal, np.copysign(x / y, results["quotient"]), results["quotient"])
    assert_identical(results, {"quotient": x / y, "root": np.sqrt(x), "rest": np.fmod(x, y)})
    assert "double" not in kernels


@needs_opencl
def test_what_rounds_a_quotient_gets_the_right_integer():
    source = parse(
        """(float[1,1,h,4] x, float[1,1,rows,4] like, float[256] ties) => (y, codes) {
            sizes = Shape(like)
            y = Resize<mode="nearest", nearest_mode="floor", coordinate_transformation_mode="asymmetric">(x, , , sizes)
            codes = QuantizeLinear(ties, scale)
        }""",
        scale=f32(7),
    )
    with tk.Model(compiled(source, strict_math=True).bundle) as model:
        for old, new in itertools.product((3, 7, 14, 50), (15, 21, 42)):
            feed = {"x": normal(1, 1, old, 4), "like": normal(1, 1, new, 4), "ties": f32(np.arange(256) * 7 + 3.5)}
            assert_same(model.run(feed), onnxruntime_outputs(source, feed), rtol=0, atol=0)


@needs_opencl
def test_an_integer_is_rounded_once_to_a_narrow_float():
    ties = [(2 * code + 1 << shift) + nudge for code in (128, 255) for shift in (0, 22, 54) for nudge in (-1, 0, 1)]
    x = i64([0, 2049, 65519, 65520, 2**63 - 1, *ties])
    x = np.concatenate([x, -x, -x - 1])
    results, kernels = elementwise({"half": "Cast<to=10>(x)", "brain": "Cast<to=16>(x)"}, x=x)
    steps = [1 << max(abs(n).bit_length() - 8, 0) for n in x.tolist()]
    nearest = [
        (n + (step // 2 - 1 + n // step % 2) * (step > 1)) // step * step
        for n, step in zip(x.tolist(), steps, strict=True)
    ]
    assert_identical(results, {"half": x.astype("e"), "brain": np.array(nearest, float).astype(ml_dtypes.bfloat16)})
    assert "double" not in kernels


@needs_opencl
@pytest.mark.parametrize("mode", ["phone", pytest.param("native", marks=pytest.mark.native_opencl)])
def test_float64_is_exact_whether_or_not_it_is_emulated(mode):
    edges = np.array([0, 5e-324, 1e-310, 2.3e-308, 1e-45, 0.5, 1, 3, 2**53 - 1, 3.5e38, 1.7e308, np.inf, np.nan])
    grids = np.meshgrid(*[np.concatenate([edges, -edges])] * 2)
    # Of any size, of like sizes, and with so few bits that results tie.
    anywhere, near = (
        RANDOM.integers(1 << 64, size=(2, 9000), dtype=np.uint64).view(float),
        RANDOM.normal(size=(2, 9000)),
    )
    short = RANDOM.integers(1 << 27, size=(2, 9000)) * 2.0 ** RANDOM.integers(-40, 5, (2, 9000))
    x, y = np.concatenate([anywhere, near, short, np.reshape(grids, (2, -1))], axis=1)
    n, single = x.view(np.int64) >> RANDOM.integers(64, size=len(x)), y.astype("f")
    binary = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
    binary |= {"Less": operator.lt, "LessOrEqual": operator.le, "Equal": operator.eq}
    nodes = {f"y{name}": f"{name}(x, y)" for name in binary} | {"root": "Sqrt(x)", "down": "Floor(x)"}
    nodes |= {"narrowed": "Cast<to=1>(x)", "widened": "Cast<to=11>(single)"}
    nodes |= {"single_root": "Sqrt(single)", "single_quotient": "Div(single, single_root)"}
    results, _ = elementwise(nodes | {"real": "Cast<to=11>(n)", "whole": "Cast<to=7>(x)"}, x=x, y=y, n=n, single=single)
    expected = {f"y{name}": meaning(x, y) for name, meaning in binary.items()} | {
        "root": np.sqrt(x),
        "down": np.floor(x),
    }
    expected |= {"narrowed": x.astype("f"), "widened": single.astype(float), "real": n.astype(float)}
    expected |= {"single_root": np.sqrt(single), "single_quotient": single / np.sqrt(single)}
    assert_identical(results, expected)
    np.testing.assert_array_equal(results["whole"][np.abs(x) < 2**63], x[np.abs(x) < 2**63].astype(np.int64))


def test_a_formula_of_the_users_gets_no_float64_either():
    @lang.operator
    def waves(x):
        @lang.stage
        def y(i):
            return lang.sin(lang.cos(x[i])) ** x[i]

        return y

    assert "double" not in kernels_of(compiled(waves.bind(normal(8))))


@pytest.mark.parametrize("extensions", ["-all", "-all,+cl_khr_fp16"])
def test_a_compiler_with_no_float64_builds_a_llama_and_the_emulation(extensions, tmp_path):
    needs("clang-15")
    kernels = kernels_of(compiled(llama()))
    assert "double" not in kernels
    kernels += kernels_of(compiled(parse("(double[4] x) => (y) { y = Tanh(x) }")))
    (tmp_path / "kernels.cl").write_text(device_prelude("opencl") + kernels)
    flags = ["-cl-std=CL1.2", "-target", "spir64", "-Xclang", f"-cl-ext={extensions}", "-Werror", "-fsyntax-only"]
    succeed(["clang-15", *flags, "kernels.cl"], tmp_path)


def many_inputs(count, nodes, shape="2,4", **weights):
    inputs = ", ".join(f"float[{shape.format(n)}] x{n}" for n in range(count))
    return parse(f"({inputs}) => (y) {{ {nodes} }}", **weights)


WIDE = {
    "concatenation": many_inputs(
        64,
        " ".join(f"s{n} = Add(x{n}, x{n + 32})" for n in range(32))
        + f" y = Concat<axis=0>({', '.join(f's{n}' for n in range(32))})",
    ),
    "epilogue": many_inputs(
        81,
        "t0 = MatMul(x80, w) "
        + " ".join(f"s{n} = Sub(x{n}, x{n + 40}) t{n + 1} = Add(t{n}, s{n})" for n in range(40))
        + " y = Mul(t40, t0)",
        w=normal(4, 4),
    ),
}


@needs_opencl
@pytest.mark.parametrize("name", WIDE)
def test_a_group_with_too_many_arguments_is_split(name):
    compilation = compiled(WIDE[name])
    assert max(16 * (len(each.reads) + 1) + 4 * len(each.sizes) for each in routines_of(compilation)) <= 1024
    assert sum(group.anchor is not None for group in compilation.optimized.groups) == (name == "epilogue")
    feed = {x.name: normal(2, 4, seed=seed) for seed, x in enumerate(WIDE[name].graph.input)}
    assert_same(run(compilation, feed), onnxruntime_outputs(WIDE[name], feed))


def test_an_operator_with_too_many_arguments_is_refused(monkeypatch):
    @lang.operator
    def outer(a, b, c):
        return lang.stage(lambda i, j, k: a[i] * b[j] * c[k])

    monkeypatch.setattr(OpenClBackend, "argument_bytes", 48)
    with pytest.raises(tk.UnsupportedError, match=r"'outer' takes 4 tensors .* 64 bytes .* target is 48"):
        compiled(outer.bind(normal(2), normal(2), normal(2)))


@pytest.fixture
def on_a_pixel(tmp_path):
    """Opens and checks a model in a process of its own. Returns the steps that the driver took."""
    real = Path(succeed(["gcc", f"-print-file-name={ctypes.util.find_library('OpenCL')}"]).stdout.strip()).resolve()
    source = Path(__file__).with_name("pixel_driver.c")
    succeed(["gcc", "-shared", "-fPIC", f'-DREAL_LIBRARY="{real}"', source, "-o", "libOpenCL.so.1"], tmp_path)
    compiled(parse("(float[4] x) => (y) { y = Neg(x) }")).bundle.save(tmp_path / "net")
    script = "import numpy as np, tensorkiln as tk; assert (tk.load('net')(np.ones(4, 'f')) == -1).all()"

    def steps(**changes):
        usual = {"DRIVER_VERSION": "1", "FP_CONFIG": "0", "TENSORKILN_CACHE_DIR": str(tmp_path / "cache")}
        return succeed(python(script), tmp_path, LD_LIBRARY_PATH=str(tmp_path), **usual | changes).stderr.splitlines()

    return steps


@needs_opencl
def test_a_pixels_driver_builds_a_program_once(on_a_pixel, tmp_path):
    built, restored = ["source", "flags -cl-std=CL1.2 -w"], ["binary", "flags -cl-std=CL1.2 -w"]
    assert on_a_pixel() == built
    assert on_a_pixel(REFUSES_BINARIES="1") == [*restored, *built]
    (file,) = (tmp_path / "cache/programs").iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert on_a_pixel() == built
    assert on_a_pixel() == restored
    assert on_a_pixel(DRIVER_VERSION="2") == built
    assert on_a_pixel(FP_CONFIG="32") == ["source", "flags -cl-std=CL1.2 -w -DTK_HAS_FMA"]
    assert len(list(file.parent.iterdir())) == 3


def test_the_oldest_programs_make_room_and_a_folder_that_cannot_be_had_is_no_error(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path))
    folder = Path(os.fsdecode(program_cache.program_folder()))
    for age in range(3):
        (folder / str(age)).touch()
        os.truncate(folder / str(age), 50 << 20)
        os.utime(folder / str(age), (9 - age, 9 - age))
    program_cache.program_folder()
    assert sorted(os.listdir(folder)) == ["0", "1"]
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(folder / "0"))
    assert program_cache.program_folder() is None
    monkeypatch.delenv("TENSORKILN_CACHE_DIR")
    monkeypatch.setitem(sys.modules, "platformdirs", None)
    assert program_cache.program_folder() is None


@pytest.mark.slow
@needs_ziglang
@pytest.mark.parametrize("platform", ["aarch64-android", "aarch64-macos", "x86_64-windows"])
def test_each_platforms_library_links(platform):
    library = build(f"{platform}:opencl").library
    assert b"net_set_cache_folder" in library and (b"libOpenCL-pixel.so" in library) == ("android" in platform)
