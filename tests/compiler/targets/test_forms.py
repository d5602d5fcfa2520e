"""Archives, CMake projects, embedded weights and freestanding libraries, used as their documentation says."""

import re
from functools import cache

import numpy as np
import pytest

import tensorkiln as tk
from compiler.differential import assert_close
from compiler.targets.runners import emulated, layer, link_for, needs, shell, tool
from models import onnxruntime_outputs, parse
from runtime import plans
from tensorkiln import lang
from tensorkiln.core.target import find_target, host
from tensorkiln.toolchain import zig

PLATFORM = host().platform
STRICT = "-std=c11 -Wall -Wextra -Wpedantic -Werror"


def compile_layer(folder, seed=0, **options):
    model, feed = layer(seed)
    tk.compile(model, **{"name": "net", **options}).save(folder)
    feed["x"].tofile(folder / "x")


@cache
def expected(seed=0):
    return onnxruntime_outputs(*layer(seed))[0]


def assert_shows_the_result(printed):
    shown = np.array(printed.split(":")[1].removesuffix("...\n").split(), float)
    assert shown.any()
    np.testing.assert_allclose(shown, expected().flat[:6], atol=1e-4)


def build_example(folder, flags=""):
    tool(re.search(r"\* {5}(.*)", (folder / "example.c").read_text())[1] + flags, folder)


@pytest.mark.parametrize("emit", ["shared", "static"])
@pytest.mark.parametrize("embed_weights", [False, True], ids=["file", "embedded"])
@pytest.mark.parametrize("freestanding", [False, True], ids=["hosted", "freestanding"])
def test_each_form_runs_its_example(emit, embed_weights, freestanding, tmp_path):
    compile_layer(tmp_path, emit=emit, embed_weights=embed_weights, freestanding=freestanding)
    assert (tmp_path / "net.weights").exists() != embed_weights
    build_example(tmp_path, f" {STRICT}")
    assert_shows_the_result(shell("./example x", tmp_path))
    if emit == "shared":
        with tk.load(tmp_path, threads=2) as model:
            assert_close(model.run(layer()[1]), [expected()], "loaded")
            model.save(tmp_path.with_name(f"{tmp_path.name}-copy"))


@pytest.mark.parametrize("target", ["x86_64-linux:avx2", "aarch64-linux", "wasm32"])
def test_a_freestanding_archive_needs_only_memcpy_and_memset(target, tmp_path):
    compile_layer(tmp_path, target=target, emit="static", freestanding=True, embed_weights=True)
    undefined = re.findall(r" U (\w+)", tool("llvm-nm libnet.a", tmp_path))
    linkers_own = {"__stack_pointer", "__indirect_function_table", "_GLOBAL_OFFSET_TABLE_"}
    assert {name for name in undefined if not name.startswith("net_")} - linkers_own <= {"memcpy", "memset"}
    if target == "aarch64-linux":
        link_for(target, "example.c", "libnet.a", tmp_path)
        assert_shows_the_result(shell(f"{emulated(target, 'cortex-a53')} x", tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["aarch64-android", "aarch64-macos", "x86_64-windows:avx2"])
@pytest.mark.parametrize("emit", ["shared", "static"])
def test_weights_embed_on_other_platforms(target, emit):
    weights = plans.build(plans.layers()).weights.tobytes()
    assert weights in plans.build(plans.layers(), target=find_target(target), emit=emit, embed_weights=True).library


@pytest.mark.parametrize(("emit", "suffix"), [("shared", "so"), ("static", "a")])
def test_two_models_with_the_same_kernels_link_into_one_program(emit, suffix, tmp_path):
    for seed, name in enumerate("ab"):
        compile_layer(tmp_path / name, seed, name=name, emit=emit, embed_weights=True)
    (tmp_path / "both.c").write_text("""
        #include <stdio.h>
        #include "a/a.h"
        #include "b/b.h"
        #define RUN(m) { m##_model *model; m##_context *context; size_t size; \\
            if (m##_model_open(NULL, NULL, &model) || m##_context_create(model, pool, &context) || \\
                m##_context_prepare(context, NULL, &size) || \\
                m##_context_run(context, (const void *[]){x}, (void *[]){y}, room, sizeof room)) return 1; \\
            fwrite(y, sizeof y, 1, stdout); }
        float x[16 * 144], y[32 * 144];
        _Alignas(64) char room[1 << 22];
        int main(void) {
            tensorkiln_pool *pool;
            if (!fread(x, sizeof x, 1, stdin) || a_pool_create(2, &pool)) return 1;
            RUN(a) RUN(b)
        }""")
    libraries = f"-Wl,--whole-archive a/liba.{suffix} b/libb.{suffix} -Wl,--no-whole-archive -Wl,-rpath,a:b"
    tool(f"gcc {STRICT} both.c {libraries} -pthread && ./a.out < a/x > y", tmp_path)
    np.testing.assert_allclose(np.fromfile(tmp_path / "y", "f"), np.ravel([expected(0), expected(1)]), atol=1e-3)
    if emit == "static":
        defined = re.findall(r" [A-TV-Z] (\w+)", tool("nm a/liba.a", tmp_path))
        assert defined and all(name.startswith("a_") for name in defined)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_the_source_builds_with_cmake(compiler, tmp_path, monkeypatch):
    needs("cmake", "make", "gcc")
    folder = tmp_path / "with space" / "net"
    compile_layer(folder, target=PLATFORM, emit="source", embed_weights=compiler == "gcc")
    if compiler == "clang":  # The pinned one, with the system's headers and linker.
        flags = f'--target={host().triple} -isystem "{zig.resource("include")}"'
        program = tmp_path / "clang"
        program.write_text(f'#!/bin/sh\nexec "{zig.resource("../zig")}" clang {flags} "$@"')
        program.chmod(0o755)
    monkeypatch.setenv("CC", "gcc" if compiler == "gcc" else str(program))
    build_example(folder)
    assert_shows_the_result(shell("./example x", folder))


def test_saving_another_form_leaves_nothing_of_the_last(tmp_path):
    compile_layer(tmp_path, emit="source")
    compile_layer(tmp_path, embed_weights=True)
    assert {file.name for file in tmp_path.iterdir()} == {"libnet.so", "net.h", "example.c", "manifest.json", "x"}


@pytest.mark.parametrize(
    ("options", "message"),
    [({"target": "aarch64-android"}, "is for aarch64-android.*--via"), ({"emit": "static"}, "emit=static.*C program")],
)
def test_a_model_for_elsewhere_can_be_saved_but_not_run(options, message, tmp_path):
    source, feed = layer()
    with tk.compile(source, **options) as model:
        model.save(tmp_path)
        assert model.inputs[0].name == "x"
        with pytest.raises(tk.RunError, match=message):
            model.run(feed)
    with pytest.raises(tk.BundleError, match=message):
        tk.load(tmp_path)


def test_an_unknown_form():
    with pytest.raises(tk.UnsupportedError, match="emit must be one of shared, static, source"):
        tk.compile(layer()[0], emit="dll")


@pytest.mark.parametrize("form", [{"emit": "static"}, {"emit": "source"}, {"target": "portable"}], ids=str)
def test_an_external_function_goes_with_the_model(form, tmp_path):
    (tmp_path / "factor.h").write_text("#define FACTOR 2\n")
    (tmp_path / "mine.c").write_text(
        '#include <math.h>\n#include "factor.h"\nvoid mine(const float *x, float *y) { *y = FACTOR * expf(*x); }'
    )

    @lang.operator
    def doubled(x):
        return lang.external("mine", x, shape=(1,), files=[tmp_path / "mine.c"])

    model = parse("(float[1] x) => (float[1] y) { y = Exp(x) }")
    tk.compile(model, name="net", operators={"Exp": doubled}, **form).save(tmp_path / "net")
    (tmp_path / "factor.h").unlink()
    build_example(tmp_path / "net")
    assert shell("./example", tmp_path / "net") == "y [1]: 2\n"
