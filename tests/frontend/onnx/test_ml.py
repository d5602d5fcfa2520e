"""The operators of `ai.onnx.ml` against ONNX Runtime, and what they refuse."""

import numpy as np
import onnx.parser
import pytest
from onnx import helper

import tensorkiln as tk
from frontend.onnx import ml_nodes
from frontend.onnx.ml_nodes import GENERATORS, Problem, side_by_side
from models import assert_agrees, assert_same, f32, i64, load, onnxruntime_outputs
from property_tests import seeds
from tensorkiln.cli import main
from tensorkiln.frontend.source import import_model

STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_featureids": [1, 0, 0],
    "nodes_values": [0.5, 0, 0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
    "target_treeids": [0, 0],
    "target_nodeids": [1, 2],
    "target_ids": [0, 0],
    "target_weights": [10.0, 20.0],
    "n_targets": 1,
}


def parse(text, **constants):
    graph = onnx.parser.parse_graph("main " + text)
    graph.initializer.extend(onnx.numpy_helper.from_array(data, name) for name, data in constants.items())
    opsets = [helper.make_opsetid("ai.onnx.ml", 1), helper.make_opsetid("", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


@pytest.mark.parametrize("draw", GENERATORS)
def test_random_nodes(draw):
    for seed in seeds(100 if draw is ml_nodes.tree_classifier else 40):
        assert_agrees(*side_by_side([draw(np.random.default_rng(seed))]))


@pytest.mark.slow
@pytest.mark.parametrize("draw", GENERATORS)
def test_random_nodes_compiled(draw):
    for seed in seeds(1):
        model, feed = side_by_side([draw(np.random.default_rng([seed, n])) for n in range(3)])
        with tk.compile(model, threads=2) as compiled:
            for rows in (ml_nodes.ROWS, 2, 1):
                part = {name: x[:rows] if x.ndim > 1 else x for name, x in feed.items()}
                assert_same(compiled.run(part), onnxruntime_outputs(model, part))


def stumps(count, **changes):
    repeated = {name: value * count if isinstance(value, list) else value for name, value in STUMP.items()}
    trees = np.arange(count)
    return repeated | {"nodes_treeids": trees.repeat(3).tolist(), "target_treeids": trees.repeat(2).tolist()} | changes


def test_votes_are_added_in_order_so_that_ties_fall_as_in_onnxruntime():
    rng = np.random.default_rng(0)
    attributes = stumps(100, nodes_values=rng.random(300).tolist(), target_weights=[0.01] * 200)
    attributes |= {"target_ids": rng.integers(3, size=200).tolist(), "n_targets": 3}
    model, feed = side_by_side([Problem("TreeEnsembleRegressor", f32(rng.random((99, 2))), attributes)])
    with tk.compile(model) as compiled:
        for x in (feed["x0"], feed["x0"][:1], feed["x0"][:0]):
            assert_same(compiled.run({"x0": x}), [onnxruntime_outputs(model, feed)[0][: len(x)]], rtol=0, atol=0)


def test_a_sum_over_trees_that_is_long_enough_for_blocks():
    rng = np.random.default_rng(0)
    attributes = stumps(2100, nodes_values=rng.random(6300).tolist())
    model, feed = side_by_side([Problem("TreeEnsembleRegressor", f32(rng.random((70, 2))), attributes)])
    with tk.compile(model) as compiled:
        for part in (feed, {"x0": feed["x0"][:1]}):
            assert_same(compiled.run(part), onnxruntime_outputs(model, part), rtol=0)


def test_the_graph_does_not_grow_with_the_trees_or_their_depth():
    depth = 2000
    chain = {
        "nodes_treeids": [0] * (depth + 2),
        "nodes_nodeids": list(range(depth + 2)),
        "nodes_modes": ["BRANCH_LEQ"] * depth + ["LEAF"] * 2,
        "nodes_featureids": [1] * (depth + 2),
        "nodes_values": [float(n) for n in range(depth + 2)],
        "nodes_truenodeids": [depth + 1] * (depth + 2),
        "nodes_falsenodeids": list(range(1, depth + 3)),
        "target_nodeids": [depth, depth + 1],
    }
    x = f32([[0, depth - 1], [0, depth]])
    models = [side_by_side([Problem("TreeEnsembleRegressor", x, STUMP | more)]) for more in (chain, stumps(500), {})]
    assert len({len(import_model(model).order()) for model, _ in models}) == 1
    assert_same(load(models[0][0])({"x0": x}), [f32([[20], [10]])])


def test_a_float64_threshold_is_not_rounded_to_the_features_type():
    thresholds = onnx.numpy_helper.from_array(np.array([0.1, 0, 0]))
    x = f32([[0, 0.1], [0, np.nextafter(f32(0.1), f32(0))]])
    attributes = STUMP | {"nodes_values": [], "nodes_values_as_tensor": thresholds}
    model, feed = side_by_side([Problem("TreeEnsembleRegressor", x, attributes)])
    assert_same(load(model)(feed), [f32([[20], [10]])])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_falsenodeids": [7, 0, 0]}, "tree 0 has no node 7"),
        ({"target_treeids": [0, 1]}, "tree 1 has no node 2"),
        ({"nodes_nodeids": [0, 1, 1]}, "one id"),
        ({"nodes_featureids": [2, 0, 0]}, "need 3 features"),
        ({"nodes_featureids": [-1, 0, 0]}, "negative"),
        ({"nodes_values": [0.5]}, "one length"),
        ({"target_ids": [0, 1]}, "not among its 1"),
        ({"base_values": [1.0, 2.0]}, "base_values must have 1"),
    ],
)
def test_damaged_trees(changes, message):
    model, _ = side_by_side([Problem("TreeEnsembleRegressor", f32([[0, 0]]), STUMP | changes)])
    with pytest.raises(tk.ModelError, match=message):
        import_model(model)


def test_a_converters_zip_map_gives_a_tensor_and_string_labels_say_what_to_do():
    model = parse(
        """(float[n,1] x) => (string[n] label, seq(map(string, float[])) shares) {
            chosen, scores = ai.onnx.ml.LinearClassifier<
                classlabels_strings=["no", "yes"], coefficients=[-1.0, 1.0], intercepts=[0.0, 0.5]>(x)
            label = Identity(chosen)
            shares = ai.onnx.ml.ZipMap<classlabels_strings=["no", "yes"]>(scores)
        }"""
    )
    with pytest.raises(tk.UnsupportedError, match=r"columns are for 'no', 'yes'\n.* outputs=\['shares'\]$"):
        import_model(model)
    assert_same(load(model, outputs=["shares"])({"x": f32([[2]])}), [f32([[-2, 2.5]])])


def test_verify_compares_the_scores_of_a_zip_map(tmp_path):
    model = parse(
        """(float[n,2] x) => (seq(map(int64, float[])) shares) {
            shares = ai.onnx.ml.ZipMap<classlabels_int64s=[7, 3]>(x)
        }"""
    )
    del model.opset_import[1]  # As in the exports of XGBoost.
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["verify", str(tmp_path / "model.onnx")])


def test_operators_with_several_inputs():
    model = parse(
        """(float[n,2,2] x, float[n,3] counts, int64[n,1] at) => (float[] joined, float[] picked, int64[] labels) {
            joined = ai.onnx.ml.FeatureVectorizer<inputdimensions=[3, 5]>(x, counts)
            picked = ai.onnx.ml.ArrayFeatureExtractor(x, at)
            labels = ai.onnx.ml.ArrayFeatureExtractor(classes, at)
        }""",
        classes=i64([7, 9]),
    )
    model.opset_import[1].version = 17
    feed = {"x": f32(range(12)).reshape(3, 2, 2), "counts": f32(range(9)).reshape(3, 3), "at": i64([[1], [0], [1]])}
    assert_agrees(model, feed)


def test_a_nan_is_a_key_only_from_opset_4():
    problem = Problem("LabelEncoder", f32([[np.nan, 1]]), {"keys_floats": [np.nan, 1.0], "values_int64s": [5, 6]})
    for opset in (2, 4):
        assert_agrees(*side_by_side([problem], opset))


def test_keys_keep_their_digits_among_float16_weights():
    keys = f32(np.random.default_rng(0).random(2000))
    table = {"keys_floats": keys.tolist(), "values_int64s": list(range(len(keys)))}
    model, feed = side_by_side([Problem("LabelEncoder", keys[::-1], table)])
    with tk.compile(model, weights="float16") as compiled:
        assert_same(compiled.run(feed), onnxruntime_outputs(model, feed))


def test_an_unknown_category_fails_the_run_if_zeros_are_not_allowed():
    model, feed = side_by_side([Problem("OneHotEncoder", f32([[0], [2]]), {"cats_int64s": [0, 2], "zeros": 0})])
    assert_agrees(model, feed)
    with pytest.raises(tk.RunError, match="none of the categories"):
        load(model)({"x0": f32([[0], [np.nan]])})
