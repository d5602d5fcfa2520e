"""Every node test of the ONNX standard gives its expected outputs when compiled, or is in standard_refused.txt.

Starting the C compiler and linking cost more than a small kernel does, so many cases stand side by side in one model.
"""

from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest
from onnx import helper

import tensorkiln as tk
from frontend.onnx.standard_cases import StandardCase, standard_cases
from models import f32, i64, parse

REFUSED = Path(__file__).with_name("standard_refused.txt")
PARTS = 32


def add_prefix(graph, prefix):
    """To every name of a value or of a dimension, in nested graphs too."""
    ports = (*graph.input, *graph.output, *graph.value_info)
    for named in (*ports, *graph.initializer):
        named.name = prefix + named.name
    for dimension in (dimension for port in ports for dimension in port.type.tensor_type.shape.dim):
        if dimension.dim_param:
            dimension.dim_param = prefix + dimension.dim_param
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [name and prefix + name for name in names]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                add_prefix(attribute.g, prefix)


def run_side_by_side(cases):
    """Each case's results. They must have the same opsets."""
    prefixes = {case: f"{case.name}__" if len(cases) > 1 else "" for case in cases}
    merged, constants, feed = onnx.GraphProto(), {}, {}
    for case, prefix in prefixes.items():
        graph = onnx.GraphProto()
        graph.CopyFrom(case.model.graph)
        add_prefix(graph, prefix)
        merged.MergeFrom(graph)
        constants |= {prefix + name: array for name, array in case.constants.items()}
        feed |= {prefix + name: array for name, array in case.feed.items()}
    model = helper.make_model(merged, opset_imports=cases[0].model.opset_import)
    with tk.compile(model, constants=constants, name="cases", threads=2) as compiled:
        results = compiled.run(feed)
    return [{port.name: results[prefixes[case] + port.name] for port in case.model.graph.output} for case in cases]


def failures_of(cases):
    """The error of each case that fails, by name. One that stops the whole model is found by halving."""
    try:
        results = run_side_by_side(cases)
    except Exception as error:
        if len(cases) == 1:
            return {cases[0].name: error}
        half = len(cases) // 2
        found = failures_of(cases[:half]) | failures_of(cases[half:])
        return found or {f"{cases[0].name} to {cases[-1].name}, only together": error}
    failures = {}
    for case, outputs in zip(cases, results, strict=True):
        try:
            case.check(outputs)
        except AssertionError as error:
            failures[case.name] = error
    return failures


def assert_all_pass(cases):
    def model_of(case):
        """A random case stands alone, since its draws depend on its names and on the nodes before it."""
        return case.opsets, case.name if case.is_random else ""

    failures = {}
    for _, together in groupby(sorted(cases, key=model_of), model_of):
        failures |= failures_of(list(together))
    if failures:
        raise ExceptionGroup(f"these cases fail: {', '.join(failures)}", list(failures.values()))


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_every_case_is_right_or_known_to_be_refused(part):
    # Neighbours by name have many kernels in common.
    everything = sorted(standard_cases(), key=lambda case: (case.opsets, case.name))
    cases = everything[len(everything) * part // PARTS : len(everything) * (part + 1) // PARTS]
    refused, listed = {case.name for case in cases if case.constants is None}, set(REFUSED.read_text().split())
    assert refused == listed & {case.name for case in cases}
    assert_all_pass([case for case in cases if case.name not in refused])


@pytest.mark.slow
def test_the_list_of_refusals_names_only_cases():
    assert set(REFUSED.read_text().split()) <= {case.name for case in standard_cases()}


def test_a_failure_is_traced_to_its_case():
    def case(name, node):
        model = parse(f"(float[2] x, int64 i) => (float y) {{ y = {node} }}")
        data = ([f32([3, 4]), i64(2 if name == "stops" else 1)], [f32(4)])
        return StandardCase(SimpleNamespace(name=name, model=model, data_sets=[data], rtol=0, atol=0))

    cases = [case("right", "Gather(x, i)"), case("wrong", "ReduceMin<keepdims=0>(x)"), case("stops", "Gather(x, i)")]
    failures = {name: type(error) for name, error in failures_of(cases).items()}
    assert failures == {"wrong": AssertionError, "stops": tk.RunError}
