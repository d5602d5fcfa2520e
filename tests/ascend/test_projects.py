"""A saved project: its two programs, its folder, and what is refused."""

import re
import subprocess

import numpy as np
import pytest
import torch

import tensorkiln as tk
from ascend import operators
from ascend.simulator import INCLUDE, compile_cpp, including, plain_launcher, save_project, title_of
from docs.pages import ROOT
from tensorkiln import lang
from tensorkiln.lang import Input, stage

VECTOR, MATRIX = Input(("n",)), Input(("rows", "width"))
DISPERSION = operators.dispersion.bind(VECTOR)
# What the toolkit would generate from the definition.
ACLNN = """
    template <class... Rest>
    int aclnn{title}GetWorkspaceSize(Rest... rest) {{
        void* all[] = {{rest...}};
        const size_t count = sizeof...(rest) - 2;
        std::vector<aclTensor*> tensors;
        for (size_t n = 0; n < count; ++n) tensors.push_back(static_cast<aclTensor*>(all[n]));
        auto bytes = static_cast<uint64_t*>(all[count]);
        return prepare(ops::definition, tensors, bytes, static_cast<aclOpExecutor**>(all[count + 1]));
    }}
    inline int aclnn{title}(uint8_t* workspace, uint64_t, aclOpExecutor* executor, aclrtStream) {{
        uint8_t* tiling = executor->context.record.data();
        simulator::launch(executor->context.blocks, [&] {{ {name}({tensors}, workspace, tiling); }});
        return 0;
    }}
"""


def direct_program(machine, folder, stem):
    text = including(plain_launcher(folder / "direct" / f"{stem}.asc"), folder / "direct" / "main.cpp")
    return compile_cpp(text, folder / "launch", machine)


def aclnn_program(machine, folder, stem, count):
    name, tensors = f"{stem}_custom", ", ".join(f"executor->tensors[{n}]" for n in range(count))
    generated = ACLNN.format(name=name, title=title_of(name), tensors=tensors)
    sources = including(folder / "op_host" / f"{name}.cpp", folder / "op_kernel" / f"{name}.cpp")
    (folder / f"aclnn_{name}.h").write_text(sources + generated)
    return compile_cpp(including(folder / "aclnn" / "main.cpp"), folder / "call", machine, f"-I{folder}")


def run(program, *sizes):
    done = subprocess.run([program, *map(str, sizes)], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_the_direct_launch_checks_its_result(machine, tmp_path):
    save_project(DISPERSION, tmp_path)
    program = direct_program(machine, tmp_path, "dispersion")
    assert run(program) == (0, "output: 0 of 50001 elements are wrong\n")
    assert run(program, 100003) == (0, "output: 0 of 100003 elements are wrong\n")
    assert run(program, -3) == (2, "n must be from 0 to 2147483647\n")
    kernel = tmp_path / "op_kernel" / "dispersion_kernel.h"
    kernel.write_text(kernel.read_text().replace("2.0f", "2.01f"))
    assert run(direct_program(machine, tmp_path, "dispersion"), 3) == (1, "output: 3 of 3 elements are wrong\n")


@pytest.mark.slow
def test_aclnn_runs_a_kernel_with_a_workspace(machine, tmp_path):
    heads = Input(("heads", "tokens", 16), "float16")
    save_project(operators.attention.bind(heads, heads, heads, Input(("heads",), "float16")), tmp_path)
    assert run(aclnn_program(machine, tmp_path, "attention", 5), 3, 37) == (0, "output: 0 of 1776 elements are wrong\n")
    definition = tmp_path / "op_host" / "attention_custom.cpp"
    subprocess.run(["g++", "-std=c++11", "-pedantic-errors", "-fsyntax-only", f"-I{INCLUDE}", definition], check=True)


def test_users_names_stay_text(machine, tmp_path):
    @lang.operator
    def awkward(workspace, float, größe, X, x, in_, i_n, unused=None):
        total = stage(lambda i: workspace[i] + float[i] + größe[i] + X[()] + lang.extend(x)[i - 1], name='*/ "@stem@\n')
        return total, stage(lambda: lang.sum(lambda i: total[i]) + in_[()] - i_n[()])

    named = Input(('batch */ "size\\',))
    scalar = Input(())
    inputs = named, Input(("tasks",)), named, scalar, Input(("9",)), scalar, scalar
    save_project(awkward.bind(*inputs), tmp_path, "A_b__2d_")
    expected = "output_0: 0 of 7 elements are wrong\noutput_1: 0 of 1 elements are wrong\n"
    assert run(aclnn_program(machine, tmp_path, "ab2d", 9), 7, 8) == (0, expected)
    # The toolkit's API has a parameter for each port, in camel case.
    ports = re.findall(r'Input\("(\w+)"\)', (tmp_path / "op_host" / "ab2d_custom.cpp").read_text())
    assert len({port.replace("_", "").lower() for port in ports}) == 7
    schema = re.findall(r'm\.def\("(.*)"\)', (tmp_path / "pytorch" / "binding.cpp").read_text())[0]
    assert torch._C.parse_schema(schema).arguments[5].name == "in_"


def test_it_describes_itself_and_does_not_run(tmp_path):
    project = save_project(operators.rms_norm.bind(MATRIX, np.zeros(8, np.float16)), tmp_path)
    assert [str(tensor) for tensor in (*project.inputs, *project.outputs)] == [
        "float32[rows, 8]",
        "float16[8]",
        "float32[rows, 8]",
    ]
    with project, pytest.raises(tk.RunError, match="save it, and follow its README"):
        project(np.zeros((2, 8)), np.zeros(8))


def test_the_manual_shows_the_schedule(tmp_path):
    save_project(DISPERSION, tmp_path)
    (shown,) = re.findall(r"```text\n(.*?)```", (ROOT / "docs" / "ascend.md").read_text(), re.DOTALL)
    assert (tmp_path / "tiles.txt").read_text().startswith(shown)


def test_temporaries_are_reused_along_a_long_chain_of_stages(tmp_path):
    @lang.operator
    def chain(x):
        for _ in range(400):
            x = stage(lambda i, x=x: lang.sqrt(x[i]))
        return x

    save_project(chain.bind(VECTOR), tmp_path)
    assert (tmp_path / "tiles.txt").read_text().split("\n\n")[0].count("VECCALC") == 1


def test_saving_again_replaces_only_what_was_generated(tmp_path):
    save_project(DISPERSION, tmp_path / "op")
    (tmp_path / "op" / "direct" / "build").mkdir()
    (tmp_path / "op" / "direct" / "build" / "mine").write_text("kept")
    save_project(DISPERSION, tmp_path / "op", "other")
    assert (tmp_path / "op" / "direct" / "build" / "mine").read_text() == "kept"
    assert not list(tmp_path.rglob("dispersion*"))
    (tmp_path / "op" / "direct" / "dispersion.asc").write_text("mine")
    with pytest.raises(tk.BundleError, match=r"would overwrite direct/dispersion\.asc"):
        save_project(DISPERSION, tmp_path / "op")
    with pytest.raises(tk.BundleError, match="neither empty nor a project"):
        save_project(DISPERSION, tmp_path)


def test_the_files_that_cmake_names_exist(tmp_path):
    save_project(operators.rms_norm.bind(MATRIX, Input(("width",))), tmp_path)
    named = [
        (path.parent, name)
        for path in tmp_path.rglob("CMakeLists.txt")
        for name in re.findall(r"(?:\s|DIR\}/)([\w./]+\.(?:cpp|asc))\b", path.read_text())
    ]
    assert len(named) == 9
    assert all((folder / name).exists() or (folder / "op_kernel" / name).exists() for folder, name in named)


def running_sum(x):
    total = stage(lambda i: x[i], name="total")

    @lang.update
    def step(i):
        total[i + 1] += total[i]

    return total


REFUSED = {
    "total, which is scattered or updated": running_sum,
    "argmax, a reduction that is no sum": lambda x: stage(lambda: lang.argmax(lambda i: x[i]) * 1.0),
    "a read at an index from data": lambda x: stage(lambda i: x[x[i].astype("int32")]),
    "an uneven read of x, whose neighbours": lambda x: stage(lambda i: lang.extend(x, "wrap")[i + 1]),
    "arithmetic in float64": lambda x: stage(lambda i: (x[i].astype("float64") / 3).astype("float32")),
    ">> on int32": lambda x: stage(lambda i: x[i] + (x[i].astype("int32") >> 1)),
    "output, which holds bool": lambda x: stage(lambda i: x[i] > 0),
    "the C function mine": lambda x: lang.external("mine", x, shape=x.shape, dtype="float32", files=[]),
}


@pytest.mark.parametrize("what", REFUSED)
def test_what_has_no_ascend_form_is_refused_by_name(what):
    with pytest.raises(tk.UnsupportedError, match=f"^\\w+: .*{re.escape(what)}.* has no Ascend form$"):
        tk.compile(lang.operator(REFUSED[what]).bind(VECTOR), target="ascend910b", emit="source")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (DISPERSION, {}, 'emit="source"'),
        ("model.onnx", {"emit": "source"}, "takes one operator and no model"),
        (DISPERSION, {"emit": "source", "precision": "half"}, "does not take the option precision"),
        (DISPERSION, {"emit": "source", "constants": {"x": np.ones(2)}}, "does not take the option constants"),
        (operators.dispersion.bind(VECTOR, out=Input(("n",), "float16")), {"emit": "source"}, "takes no out="),
        (operators.dispersion.bind(Input(("n",), "bfloat16")), {"emit": "source"}, "x, which holds bfloat16"),
    ],
)
def test_other_sources_and_options_are_refused(source, options, message):
    with pytest.raises(tk.UnsupportedError, match=message):
        tk.compile(source, target="ascend910b", **options)
