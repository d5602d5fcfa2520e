"""The walk over a graph: order, scopes, functions, and what is said when a model cannot be imported."""

import onnx.parser
import pytest

from frontend.cases import CASES
from models import assert_same, f32, i64, load, normal, onnxruntime_outputs, parse
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.frontend.source import import_model


def with_functions(text):
    return onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 18, "own": 1]> main ' + text)


def test_a_long_chain_in_reverse_order():
    lines = [f"v{n + 1} = Neg(v{n})" for n in reversed(range(3001))]
    graph = import_model(parse(f"(float[2] v0) => (float[2] v3001) {{ {' '.join(lines)} }}"))
    assert [value.origins for value in graph.order()[1:]] == [(f"v{n + 1}",) for n in range(3001)]


def test_declared_shapes_are_not_trusted():
    model = parse("(float[2,3] x) => (int64[7] y) <float[9] t> { t = Transpose(x) y = Neg(t) }")
    assert str(import_model(model).outputs["y"].type) == "f32[3, 2]"


def test_everything_unsupported_is_reported_at_once():
    model = parse(
        """(float[1,1,4,4] x, string[2] h) => (float[] y, string[2] g) {
            [first] a = Unheard(x)
            [second] b = Unheard(a)
            [third] c = Relu<slope=2>(b)
            [fourth] d = Cast<to=14>(c)
            [fifth] e = DepthToSpace<blocksize=1, mode="XYZ">(d)
            y = other.domain.Fused(e)
            g = Neg(h)
        }"""
    )
    with pytest.raises(UnsupportedError) as raised:
        import_model(model)
    assert str(raised.value).splitlines() == [
        "6 things in the model are unsupported:",
        "  input 'h': the element type string is not implemented",
        "  Unheard 'first', 'second': the operator is not implemented",
        "  Relu 'third': the attribute 'slope' is not implemented",
        "  Cast 'fourth': the element type complex64 is not implemented",
        "  DepthToSpace 'fifth': mode='XYZ' is not implemented, only 'DCR', 'CRD'",
        "  Fused 'y': this operator of the domain 'other.domain' is not implemented; see operators=",
    ]


@pytest.mark.parametrize("opset", [6, 999])
def test_an_opset_whose_meaning_is_unknown(opset):
    model = parse("(float[2] x) => (float[2] y) { y = Add(x, x) }")
    model.opset_import[0].version = opset
    with pytest.raises(UnsupportedError, match=f"opset {opset}"):
        import_model(model)


def test_an_old_opset_is_accepted_for_an_operator_that_has_not_changed_since():
    model = parse("(float[2] x) => (float[2] y) { y = Neg(x) }")
    model.opset_import[0].version = 6
    assert_same(load(model)({"x": normal(2)}), [-normal(2)])


def test_an_output_that_is_not_implemented_matters_only_if_it_is_used():
    model = parse("(float[1,1,4] x) => (float[] y) { y, extra = Neg(x) }")
    assert_same(load(model)({"x": normal(1, 1, 4)}), [-normal(1, 1, 4)])
    with pytest.raises(UnsupportedError, match="only the first 1"):
        import_model(model, outputs=["extra"])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Add(x, y) y = Neg(a)", "cycle through"),
        ("y = Neg(ghost)", "Neg 'y' needs 'ghost'"),
        ("y = Neg(x) y = Abs(x)", "both Neg 'y' and Abs 'y'"),
        ("y = Add(x)", "Add 'y': 'b' is missing"),
        ("y = Neg(x, x)", "cannot take 2 inputs"),
        ("y = Concat(x, x)", "'axis' is missing"),
        ("y = Softmax<axis=1.0>(x)", "must be of type int, not float"),
        ("y = Softmax<axis=2>(x)", "axis 2 is out of range"),
        ("y = Add(x, five)", r"cannot broadcast|cannot take"),
        ("y = Reshape(x, five)", r"cannot reshape f32\[2, 3\] to \[5, -1\]"),
        ("y = Gather(x, five)", "index 5 is out of range"),
    ],
)
def test_a_malformed_graph(body, message):
    with pytest.raises(ModelError, match=message):
        import_model(parse(f"(float[2,3] x) => (float[] y) {{ {body} }}", five=i64([5, -1])))


def test_known_branches_read_the_scopes_around_them():
    model, feeds = CASES["nested_if_reads_outer_scope"]()
    for feed in feeds:
        run = load(model, constants={"p": feed["p"], "q": feed["q"]})
        assert_same(run({"x": feed["x"]}), onnxruntime_outputs(model, feed))


def test_a_fixed_shape_decides_a_branch():
    model, feeds = CASES["if_branches_differ_in_rank"]()
    for feed in feeds:
        assert_same(load(model, shapes={"x": feed["x"].shape})(feed), onnxruntime_outputs(model, feed))


def test_functions_pass_on_attributes_defaults_and_omitted_inputs():
    model = with_functions(
        """(float[4] x) => (float[4] y, float[4] z) { y = own.Outer<slope=0.5>(x) z = own.Inner(x) }
        <domain: "own", opset_import: ["": 18, "own": 1]>
        Outer <slope> (x) => (y) { top = Constant<value_float=1.0>() y = own.Inner<a: float = @slope>(x, top) }
        <domain: "own", opset_import: ["": 18]>
        Inner <a: float = 0.25> (x, top) => (y) { t = LeakyRelu<alpha: float = @a>(x) y = Clip(t, "", top) }"""
    )
    assert_same(load(model)({"x": f32([-4, 0, 1, 3])}), [f32([-2, 0, 1, 1]), f32([-1, 0, 1, 3])])


def test_a_function_that_calls_itself():
    model = with_functions(
        """(float[4] x) => (float[4] y) { y = own.Forever(x) }
        <domain: "own", opset_import: ["own": 1]> Forever (x) => (y) { y = own.Forever(x) }"""
    )
    with pytest.raises(ModelError, match=r"^Forever 'y': functions and branches are nested"):
        import_model(model)
