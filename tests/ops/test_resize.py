"""Resampling at fixed and symbolic sizes, against ONNX Runtime."""

import itertools

import pytest
from onnx.reference import ReferenceEvaluator

from models import assert_agrees, f32, i64, load, normal, one_node, onnxruntime_outputs, parse
from tensorkiln.core.errors import InputError
from tensorkiln.frontend.source import import_model

ALIGNMENTS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "align_corners"]
SAMPLERS = [
    *(
        {"mode": "nearest", "nearest_mode": mode}
        for mode in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    ),
    {"mode": "linear"},
    {"mode": "cubic"},
    {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
]
IMAGE, OTHER_IMAGES = normal(1, 2, 5, 8), [{"x0": normal(1, 2, *size)} for size in ((4, 4), (9, 3))]


def reference_outputs(model, feed):
    return ReferenceEvaluator(model).run(None, feed)


@pytest.mark.parametrize(("alignment", "sampler"), list(itertools.product(ALIGNMENTS, SAMPLERS)))
@pytest.mark.parametrize(
    "target", [[f32([1, 1, 2, 3])], [f32([1, 1, 1.5, 0.5])], [None, i64([1, 2, 7, 1])]], ids=["whole", "part", "sizes"]
)
def test_resize(alignment, sampler, target):
    attributes = sampler | {"coordinate_transformation_mode": alignment}
    # ONNX Runtime puts some whole symmetric positions just below their value, which changes their floor.
    is_fragile = alignment == "half_pixel_symmetric" and sampler.get("nearest_mode") == "floor"
    oracle = reference_outputs if is_fragile else onnxruntime_outputs
    assert_agrees(*one_node("Resize", [IMAGE], [None, *target], **attributes), oracle=oracle)
    model, feed = one_node("Resize", [IMAGE], [None, *target], symbolic={2, 3}, **attributes)
    assert_agrees(model, feed, *OTHER_IMAGES, oracle=oracle)


@pytest.mark.parametrize(("op_type", "opset"), [("Upsample", 9), ("Resize", 10)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_the_old_versions(op_type, opset, mode):
    scales = f32([1, 1, 1.5, 3 if op_type == "Upsample" else 0.75])
    assert_agrees(*one_node(op_type, [IMAGE], [scales], opset, mode=mode))


def test_repeating_is_one_index_map():
    model, _ = one_node("Resize", [IMAGE], [None, f32([1, 1, 2, 3])], symbolic={2, 3})
    assert [value.op.name for value in import_model(model).order()] == ["input", "reindex"]


def test_a_scale_that_float32_rounds_holds_only_where_the_lengths_agree():
    model, feed = one_node("Resize", [IMAGE], [None, f32([1, 1, 1, 0.7])], symbolic={3}, mode="linear")
    assert_agrees(model, feed, {"x0": normal(1, 2, 5, 10)})
    with pytest.raises(InputError, match=r"scale of 0\.7"):
        load(model)({"x0": normal(1, 2, 5, 1 << 16)})


@pytest.mark.parametrize("scaling", ["s = Mul(f, k)", "s = Div(f, three)", "t = Div(f, two) s = Add(t, k)"])
@pytest.mark.parametrize("rounding", ["Floor", "Ceil", "Identity"])
def test_sizes_that_pass_through_floats(scaling, rounding):
    model = parse(
        f"""(float[1,2,h,w] x0) => (float[1,2,?,?] y) {{
            space = Shape<start=2>(x0)
            f = Cast<to=1>(space)
            {scaling}
            r = {rounding}(s)
            whole = Cast<to=7>(r)
            sizes = Concat<axis=0>(front, whole)
            y = Resize<mode="linear">(x0, "", "", sizes)
        }}""",
        k=f32(1.25),
        two=f32(2),
        three=f32(3),
        front=i64([1, 2]),
    )
    assert_agrees(model, {"x0": IMAGE}, *OTHER_IMAGES)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("border", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_grid_sample(mode, border, align_corners):
    attributes = {"mode": mode, "padding_mode": border, "align_corners": align_corners}
    model, feed = one_node("GridSample", [normal(2, 3, 4, 5), normal(2, 6, 7, 2)], symbolic={2, 3}, **attributes)
    assert_agrees(model, feed, feed | {"x0": normal(2, 3, 7, 2)})


@pytest.mark.parametrize("sampler", SAMPLERS[4:])
def test_antialiasing_from_any_size(sampler):
    model, feed = one_node("Resize", [IMAGE], [None, None, i64([1, 2, 3, 6])], symbolic={2, 3}, antialias=1, **sampler)
    assert_agrees(model, feed, *OTHER_IMAGES, {"x0": normal(1, 2, 40, 6)}, oracle=reference_outputs)


@pytest.mark.parametrize(
    ("call", "opset"), [("Resize(x, scales)", 10), ('Resize<mode="linear">(x, "", scales)', 13)], ids=["old", "new"]
)
def test_scales_that_follow_from_another_picture(call, opset):
    """Before opset 11, PyTorch exports a resize to a given size like this."""
    model = parse(
        f"""(float[1,2,h,w] x, float[p,q] like) => (y) {{
            shape = Shape(x)
            old = Gather(shape, space)
            new = Shape(like)
            before = Cast<to=1>(old)
            after = Cast<to=1>(new)
            ratios = Div(after, before)
            scales = Concat<axis=0>(ones, ratios)
            y = {call}
        }}""",
        opset,
        space=i64([2, 3]),
        ones=f32([1, 1]),
    )
    assert import_model(model).outputs["y"].shape[:2] == (1, 2)
    assert_agrees(model, *({"x": IMAGE, "like": normal(*size)} for size in ((10, 3), (7, 19))))


def test_a_long_signal_is_scaled_by_a_fraction_that_float32_cannot_hold():
    model = parse('(float[1, 1, n] x) => (y) { y = Resize<mode="linear">(x, "", scales) }', scales=f32([1, 1, 1 / 300]))
    assert_agrees(model, *({"x": f32([[range(n)]])} for n in (299_999, 300_000)))
