"""Users' own C files, objects and archives in a library."""

import ctypes
import math
import shutil
import subprocess

import pytest

import tensorkiln as tk
from tensorkiln.compiler.bundling import load_kernels
from tensorkiln.core.target import SSE2, find_target, host
from tensorkiln.toolchain.build import Compilers, Source, build_library
from tensorkiln.toolchain.link import shared_library
from tensorkiln.toolchain.outside import read_outside

CALLER = "double mine(double); double call(double x) { return mine(x); }"
MINE = """
#include <math.h>
#include <stdlib.h>
#include "factor.h"
double mine(double x) { volatile double *p = malloc(8); *p = tanh(x); x = *p; free((void *)p); return FACTOR * x; }
"""


@pytest.fixture
def source(tmp_path):
    (tmp_path / "factor.h").write_text("#define FACTOR 2\n")
    (tmp_path / "mine.c").write_text(MINE)
    return tmp_path / "mine.c"


def result(files, target=None):
    call = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(("call", load_kernels(CALLER, target or host(), files)))
    return call(0.5) / math.tanh(0.5)


def test_a_c_file_calls_the_c_library_and_is_rebuilt_when_its_header_changes(source):
    assert result([source]) == result([source], SSE2) == 2
    source.with_name("factor.h").write_text("#define FACTOR 4\n")
    assert result([source]) == 4


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
@pytest.mark.parametrize("file", ["mine.o", "mine.a"])
def test_objects_and_archives(source, file):
    for factor in (2, 4):
        source.with_name("factor.h").write_text(f"#define FACTOR {factor}\n")
        subprocess.run("gcc -c -fPIC mine.c && ar rcs mine.a mine.o", shell=True, cwd=source.parent, check=True)
        assert result([source.with_name(file)]) == factor


def link_for(platform, files):
    target = find_target(platform)
    link = shared_library("made.dll", target, ["call"])
    caller = Source(CALLER, ("-fvisibility=default",))
    with Compilers() as compilers:
        return build_library([caller], link, target, read_outside(files, target), compilers)[0]


@pytest.mark.parametrize("platform", ["aarch64-linux", "aarch64-android", "aarch64-macos", "x86_64-windows"])
def test_other_platforms_import_what_a_file_calls(source, platform):
    assert b"tanh\0" in link_for(platform, [source])


@pytest.mark.parametrize("platform", ["host", "aarch64-macos", "x86_64-windows", "wasm32"])
def test_a_function_that_no_file_defines(source, platform):
    source.write_text("#include <math.h>\ndouble other(double x) { return x; }")
    with pytest.raises(tk.ToolchainError, match=r"neither .* files nor the C library for \S+ define mine$"):
        link_for(platform, [source])


def test_a_mistake_is_reported_at_its_line(source):
    source.write_text("#include <math.h>\n\ndouble mine(double x) { return oops; }")
    with pytest.raises(tk.ToolchainError, match=r"mine\.c:3:.*oops"):
        result([source])
