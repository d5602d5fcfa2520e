"""`smmla` on the i8mm tier, under qemu."""

import numpy as np
import pytest

from compiler.integer.layers import convolved, extremes
from compiler.targets.runners import run_elsewhere
from models import parse
from tensorkiln.compiler.backends import backend_for
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model, compile_optimized, optimize
from tensorkiln.core.progress import Progress
from tensorkiln.core.target import I8MM
from tensorkiln.selection.operands import Operands


def layers(rows, height, depth=141, columns=37):
    """With a part-filled last word, odd numbers of rows and of columns, and a window with padding and a stride."""
    random = np.random.default_rng(0)
    weights, filters = extremes(random, (columns, depth), np.int8).T, extremes(random, (21, 24, 3, 3), np.int8)
    model = parse(
        f"""(uint8[1,{rows},{depth}] x, uint8[2,24,{height},9] image) => (int32[?,?,?] y, int32[?,?,?,?] z) {{
            y = MatMulInteger(x, w) z = ConvInteger<pads=[1,1,1,1], strides=[2,2]>(image, f)
        }}""",
        w=weights,
        f=filters,
    )

    def check(bundle, rows, height, folder, cpu="max"):
        x, image = extremes(random, (rows, depth), np.uint8)[None], extremes(random, (2, 24, height, 9), np.uint8)
        expected = x.astype(np.int32) @ weights, convolved(image.astype(np.int32), filters.astype(np.int32), 2, 1)
        tier, results = run_elsewhere(bundle, {"x": x, "image": image}, expected, folder, cpu)
        for result, exact in zip(results.values(), expected, strict=True):
            np.testing.assert_array_equal(result, exact)
        return tier

    return model, check


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_any_candidate_is_exact(tmp_path, seed):
    sizes = [(27, 13)] if seed % 2 else [(27, 13), (1, 1), (12, 4), (0, 2)]
    model, check = layers(*(sizes[0] if seed % 2 else ("rows", "height")))
    optimized, random, choices = optimize(model, Options(), Progress()), np.random.default_rng(seed), {}
    for group in (each for each in optimized.groups if each.anchor):
        candidates = backend_for(I8MM).candidates(Operands(group), Options().techniques)
        choices[group.key] = str(random.choice([each.label for each in candidates if "row_pairs" in each.label]))
    bundle = compile_optimized(optimized, "net", Options(target=I8MM.name, choices=choices), Progress()).bundle
    for rows, height in sizes:
        check(bundle, rows, height, tmp_path)


@pytest.mark.slow
def test_it_reads_the_weights_of_the_other_tiers_and_leaves_one_row_to_a_gemv(tmp_path):
    model, check = layers("rows", 13, depth=512, columns=520)
    alone = compile_model(model, Options(target=I8MM.name)).planned
    product = next(each.kernel for each in alone.step_groups if each.group.output.shape[-1] == 520)
    assert product.label.startswith("row_pairs") and alone.plan.derived_bytes == 0
    assert [("smmla" in each.source, "sudot" in each.source) for each in product.routines] == [(1, 0), (0, 1)]
    bundle = compile_model(model, Options(target="aarch64-linux", name="net")).bundle
    assert [check(bundle, rows, 13, tmp_path) for rows in (1, 15)] == ["i8mm"] * 2
    assert check(bundle, 15, 13, tmp_path, "cortex-a76") == "dotprod"
