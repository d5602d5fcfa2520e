"""The `shapes`, `constants` and `outputs` options."""

import numpy as np
import pytest

from models import f32, load, parse
from tensorkiln.core.dim import LARGEST_DIMENSION, Dim
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.frontend.source import import_model

PAIR = parse("(float[batch,seq] a, float[batch,seq] b, int64 n) => (float[] y) { s = Add(a, b) y = Neg(s) }")


def shapes_of(graph):
    return [value.shape for value in graph.inputs.values()]


def test_a_name_is_one_symbol_with_a_typical_size():
    a, b, _ = shapes_of(import_model(PAIR))
    assert a == b
    assert [(s.name, s.low, s.high, s.typical) for s in a] == [
        ("batch", 0, LARGEST_DIMENSION, 1),
        ("seq", 0, LARGEST_DIMENSION, 128),
    ]


def test_each_unnamed_dimension_is_a_fresh_symbol():
    model = parse("(float[?,0,-1,q,x_dim0] x) => (float[] y) { y = Neg(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[3].dim_param = "?"
    (shape,) = shapes_of(import_model(model))
    assert [s.name for s in shape] == ["x_dim0_2", "x_dim1", "x_dim2", "x_dim3", "x_dim0"]
    assert [s.typical for s in shape] == [1, 512, 512, 512, 512]


def test_a_shape_reaches_the_inputs_that_share_its_names():
    a, b, _ = shapes_of(import_model(PAIR, {"a": (np.int32(2), Dim("tokens", min=1, max=64))}))
    assert a == b
    assert (a[0], type(a[0]), a[1].name, a[1].low, a[1].high, a[1].typical) == (2, int, "tokens", 1, 64, 64)


def test_constants_are_cast_and_copied():
    given = f32([[1, 2]])
    run = load(PAIR, constants={"a": given, "b": [[10, 20]], "n": 3.0})
    given[:] = 0
    np.testing.assert_array_equal(run({})["y"], f32([[-11, -22]]), strict=True)


def test_an_input_with_an_initializer_is_a_weight_unless_an_option_names_it():
    model = parse("(float[1] x, float[1] w) => (float[1] y) { y = Mul(x, w) }", w=f32([2]))
    assert load(model)({"x": f32([3])})["y"] == 6
    assert load(model, constants={"w": 4})({"x": f32([3])})["y"] == 12
    assert load(model, shapes={"w": (1,)})({"x": f32([3]), "w": f32([5])})["y"] == 15


def test_outputs_select_values_and_leave_out_what_they_do_not_need():
    model = parse("(float[2] x) => (float[] y) { s = Neg(x) y = Unheard(s) }")
    results = load(model, outputs=["s", "x"])({"x": f32([1, 2])})
    assert {name: array.tolist() for name, array in results.items()} == {"s": [-1, -2], "x": [1, 2]}


def test_an_operand_that_must_be_known_points_to_constants():
    model = parse("(float[6] x, int64[1] axes) => (float[] y) { a = Abs(axes) y = Unsqueeze(x, a) }")
    with pytest.raises(UnsupportedError, match=r"Unsqueeze 'y': 'axes' .* input 'axes'.* constants="):
        load(model)
    assert load(model, constants={"axes": [1]})({"x": np.zeros(6, np.float32)})["y"].shape == (6, 1)


def test_an_input_without_a_shape_points_to_shapes():
    model = parse("(float[] x) => (float[] y) { y = Neg(x) }")
    with pytest.raises(ModelError, match="shapes="):
        import_model(model)
    assert shapes_of(import_model(model, {"x": (2, 3)})) == [(2, 3)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shapes": [(1, 2)]}, "must be a dict"),
        ({"shapes": {"c": (1, 2)}}, "inputs are 'a', 'b', 'n'"),
        ({"shapes": {"a": "12"}}, "tuple of sizes"),
        ({"shapes": {"a": (1, 2, 3)}}, "has 3 axes"),
        ({"shapes": {"a": (1, -2)}}, "holds -2"),
        ({"shapes": {"a": (1, 2.0)}}, "holds 2.0"),
        ({"shapes": {"a": (1, True)}}, "holds True"),
        ({"shapes": {"a": (1, 2**31)}}, "holds 2147483648"),
        ({"shapes": {"a": (Dim("d", max=2), Dim("d", max=3))}}, "one name"),
        ({"shapes": {"a": (1, 2), "b": (1, 3)}}, "Add 's': cannot broadcast"),
        ({"shapes": {"n": ()}, "constants": {"n": 1}}, "both"),
        ({"constants": {"n": 1.5}}, "do not fit"),
        ({"constants": {"n": "one"}}, "must hold int64"),
        ({"constants": {"n": [1, 2]}}, "has the shape"),
        ({"constants": {"a": [[1], [2, 3]]}}, "not an array"),
        ({"outputs": "y"}, "list of one or more"),
        ({"outputs": []}, "list of one or more"),
        ({"outputs": ["z"]}, "no value named 'z'"),
    ],
)
def test_a_wrong_option(options, cause):
    with pytest.raises(ModelError, match=cause):
        import_model(PAIR, **options)
