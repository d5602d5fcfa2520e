"""Large models stay cheap to compile, as counted in kernels, characters and instructions, and stay right."""

import sys

import numpy as np
import pytest

from compiler.scaling import graphs
from compiler.scaling.graphs import WIDTH, Builder
from models import assert_same, normal, onnxruntime_outputs
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model, optimize
from tensorkiln.core.progress import Progress
from tensorkiln.runtime.model import Model


def groups_of(model):
    return optimize(model, Options(), Progress()).groups


def kernel_count(model):
    return len({group.key for group in groups_of(model)})


def compiled_and_checked(model, *row_counts, **options):
    compilation = compile_model(model, Options(**options))
    with Model(compilation.bundle) as compiled:
        for rows in row_counts or (8,):
            feed = {each.name: normal(rows, WIDTH, seed=n) for n, each in enumerate(model.graph.input)}
            assert_same(compiled.run(feed), onnxruntime_outputs(model, feed))
    return compilation


@pytest.mark.parametrize(
    ("make", "size"),
    [
        (graphs.selects, 100),
        (graphs.scalar_chain, 240),
        (graphs.scaled_layers, 24),
        (graphs.wide_concat, 96),
        (graphs.masked_experts, 6),
        (graphs.routed_experts, 6),
    ],
)
def test_a_model_three_times_as_large_has_hardly_more_kernels(make, size):
    assert kernel_count(make(3 * size)) <= kernel_count(make(size)) + 1
    compiled_and_checked(make(size), *((1, 8, 37) if "experts" in make.__name__ else ()))


@pytest.mark.parametrize(("make", "size"), [(graphs.selects, 21), (graphs.atan2, 4)])
def test_nested_selects_are_one_short_kernel(make, size):
    (compiled,) = compiled_and_checked(make(size)).planned.step_groups
    assert len(compiled.kernel.routines[0].source) < 600 * len(compiled.group.members)


def test_a_wide_concatenation_is_joined_in_narrow_kernels():
    groups = groups_of(graphs.wide_layers(600))
    assert max(len(group.inputs) for group in groups) <= 32
    assert len(groups) < 330


def test_a_node_that_absorbs_thousands_names_only_the_first():
    (group,) = groups_of(graphs.folded_scales(1200))
    assert "MatMul_0_0" in group.origins
    assert max(len(member.origins) for member in group.members) <= 256


def test_a_few_variants_keep_their_literals():
    assert all(group.general is None for group in groups_of(graphs.scaled_layers(12)))


def test_slices_share_a_kernel_and_exponents_do_not():
    b = Builder()
    sums = [b.ReduceSum(b.Slice("x", [n + 4], [n], [1], [-1]), [1]) for n in range(0, 24, 3)]
    powers = [b.ReduceMax(b.Pow(b.Abs(b.Add("x", float(n))), 1.5 + n / 8), [1]) for n in range(4)]
    groups = compiled_and_checked(b.model(b.Concat(*sums, *powers, axis=1), x=("rows", WIDTH))).optimized.groups
    keys = [
        {x.key for x in groups if x.anchor and str(x.anchor.op).startswith(name)}
        for name in ("reduce_sum", "reduce_max")
    ]
    assert [len(each) for each in keys] == [1, 4]


def test_zeros_of_either_sign_are_different_arguments():
    b = Builder()
    scalars = [(0.0, 1.0), (-0.0, 2.0), (0.0, 3.0), (-0.0, 4.0)]
    parts = [b.ReduceSum(b.Div(b.Add(b.Abs("x"), shift), zero), [1]) for zero, shift in scalars]
    with Model(compile_model(b.model(b.Concat(*parts, axis=1), x=(1, WIDTH)), Options()).bundle) as model:
        assert model(normal(1, WIDTH)).tolist() == [[np.inf, -np.inf, np.inf, -np.inf]]


def test_the_size_program_grows_with_the_experts_and_not_their_square():
    few, many = (compile_model(graphs.routed_experts(n), Options(emit="source")).planned.plan for n in (6, 24))
    assert len(many.sizes.instructions) < 4.5 * len(few.sizes.instructions)


@pytest.mark.slow
@pytest.mark.parametrize("make", [graphs.scalar_chain, graphs.wide_sum, graphs.wide_layers, graphs.shuffles])
def test_python_calls_grow_with_the_nodes_and_the_stack_does_not(make):
    def work(nodes):
        calls = depth = deepest = 0

        def count(frame, event, argument):
            nonlocal calls, depth, deepest
            calls += event in ("call", "c_call")
            depth += (event == "call") - (event == "return")
            deepest = max(deepest, depth)

        model, options = make(nodes), Options(emit="source")
        compile_model(model, options)
        sys.setprofile(count)
        try:
            compile_model(model, options)
        finally:
            sys.setprofile(None)
        return calls, deepest

    (few_calls, shallow), (many_calls, deep) = work(200), work(600)
    assert many_calls < 3.3 * few_calls
    assert deep < shallow + 10
