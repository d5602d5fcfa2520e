"""A manifest must say what its library does."""

import json
import re
from dataclasses import replace

import pytest

import tensorkiln as tk
from compiler.dynamic_models import bundle_for
from models import parse
from runtime import plans
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import build
from tensorkiln.core.dtypes import DType
from tensorkiln.plan.plan import Port
from tensorkiln.plan.sizes import SizeProgram
from tensorkiln.runtime.manifest import Manifest

EDITS = {
    "a dimension renamed": lambda m: m["dimensions"][0].update(name="other"),
    "a bound moved": lambda m: m["dimensions"][0].update(max=m["dimensions"][0]["max"] - 1),
    "dimensions reordered": lambda m: m["dimensions"].reverse(),
    "a dimension dropped": lambda m: m["dimensions"].pop(),
    "an input renamed": lambda m: m["inputs"][0].update(name="other"),
    "an input's size renamed": lambda m: m["inputs"][0]["shape"].__setitem__(0, "other"),
    "an input's size fixed": lambda m: m["inputs"][0]["shape"].__setitem__(0, 77),
    "an input's type": lambda m: m["inputs"][0].update(dtype="uint8"),
    "inputs reordered": lambda m: m["inputs"].reverse(),
    "an input dropped": lambda m: m["inputs"].pop(),
    "an output's type": lambda m: m["outputs"][0].update(dtype="float16"),
    "an output's rank": lambda m: m["outputs"][0]["shape"].append(1),
    "an output added": lambda m: m["outputs"].append(m["outputs"][0]),
    "no outputs": lambda m: m["outputs"].clear(),
    "a cache dropped": lambda m: m["caches"].clear(),
    "a cache's axis": lambda m: m["caches"][0].update(axis=7),
    "no measured sizes": lambda m: m.update(measures_sizes=False),
    "another name": lambda m: m.update(name="other"),
    "a device": lambda m: m.update(instruction_set="cuda"),
}


def edited(bundle, edit):
    fields = json.loads(json.dumps(bundle.manifest.to_json()))
    edit(fields)
    return replace(bundle, manifest=Manifest.parse(json.dumps(fields).encode()))


@pytest.fixture(scope="module")
def dynamic():
    return bundle_for("host")


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_manifest_is_refused(dynamic, edit):
    with pytest.raises(tk.BundleError, match=r"manifest\.json does not describe lib"):
        tk.Model(edited(dynamic, EDITS[edit]))


def test_the_difference_is_named(bundle):
    message = "it has the input 'x': uint8[rows, 4] where the library has 'x': float32[rows, 4]"
    with pytest.raises(tk.BundleError, match=re.escape(message)):
        tk.Model(edited(bundle, EDITS["an input's type"]))


def test_a_measured_size_is_noticed_without_a_capacity():
    model = parse("""(float[n] x, bool twice) => (float[m] y) {
        y = If(twice) <then_branch = a () => (float[p] u) { u = Concat<axis = 0>(x, x) },
                       else_branch = b () => (float[p] v) { v = Neg(x) }>
    }""")
    with pytest.raises(tk.BundleError, match="depends on the data"):
        tk.Model(edited(build(model, Options()), EDITS["no measured sizes"]))


def test_every_type_and_any_name_is_recognised():
    sizes = SizeProgram()
    names = [*(dtype.value for dtype in DType), "é\n", "a\0b", "\udcff"]
    dtypes = [*DType, *[DType.F32] * 3]
    inputs = tuple(Port(name, dtype, (), ()) for name, dtype in zip(names, dtypes, strict=True))
    with tk.Model(plans.build(plans.stateless(sizes, (), inputs, (), ()))) as model:
        assert [tensor.name for tensor in model.inputs] == names
