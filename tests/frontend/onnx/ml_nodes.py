"""Random nodes of `ai.onnx.ml`, each with an input that lands on its thresholds and has missing values."""

from itertools import count
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

FEATURES, ROWS = 4, 70
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
THRESHOLDS = [-np.inf, -1, -0.0, 0, 0.1, 1, 2, 3, np.inf]


class Problem(NamedTuple):
    operator: str
    x: np.ndarray
    attributes: dict


def side_by_side(problems, opset=5):
    """One model with a symbolic batch, and its feed."""
    nodes, inputs, feed = [], [], {}
    for n, (operator, x, attributes) in enumerate(problems):
        outputs = [f"label{n}"] * operator.endswith("Classifier") + [f"y{n}"]
        given = {name: value for name, value in attributes.items() if not (isinstance(value, list) and not value)}
        nodes.append(helper.make_node(operator, [f"x{n}"], outputs, domain="ai.onnx.ml", **given))
        shape = [f"rows{n}", *x.shape[1:]] if x.ndim > 1 else x.shape
        inputs.append(helper.make_tensor_value_info(f"x{n}", helper.np_dtype_to_tensor_dtype(x.dtype), shape))
        feed[f"x{n}"] = x
    results = [onnx.ValueInfoProto(name=name) for node in nodes for name in node.output]
    if any(node.op_type in ("TreeEnsembleClassifier", "TreeEnsembleRegressor") for node in nodes):
        opset = min(opset, 4)  # ONNX Runtime drops them after that.
    opsets = [helper.make_opsetid("ai.onnx.ml", opset), helper.make_opsetid("", 17)]
    graph = helper.make_graph(nodes, "main", inputs, results)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def pick(rng, options):
    return options[rng.integers(len(options))]


def awkward_rows(rng, dtype):
    if not np.issubdtype(dtype, np.floating):
        return rng.integers(-2, 5, (ROWS, FEATURES)).astype(dtype)
    x = rng.choice([*THRESHOLDS, np.nan, np.float32(0.1)], (ROWS, FEATURES)).astype(dtype)
    return np.where(rng.random(x.shape) < 0.3, np.nextafter(x, rng.choice([-9, 9], x.shape).astype(dtype)), x)


def _named_nodes(rng, prefix, targets, dtype):
    """The attributes of some trees before opset 5. Weights are eighths, so that sums are exact and often tie."""
    layout, lowest = pick(rng, ["first", "dense", "by_tree", "sparse"]), pick(rng, [-4, 0, 1])
    modes, nodes, votes = pick(rng, [MODES, MODES, MODES[:1], MODES[1:2]]), [], []

    def grow(tree, ids, depth):
        own, place = next(ids), len(nodes)
        nodes.append((tree, own, "LEAF", 0, 0.0, 0, 0, 0))
        if depth and rng.random() < 0.8:
            test = pick(rng, modes), pick(rng, range(FEATURES)), float(pick(rng, THRESHOLDS)), pick(rng, (0, 1))
            nodes[place] = (tree, own, *test, grow(tree, ids, depth - 1), grow(tree, ids, depth - 1))
        else:
            chosen = {"first": [0], "dense": range(targets), "by_tree": [tree % targets]}
            for target in chosen.get(layout, rng.integers(targets, size=rng.integers(1, 3)).tolist()):
                votes.append((tree, own, target, rng.integers(lowest, 5) / 8))
        return own

    for tree in range(rng.integers(1, 6)):
        grow(tree, count(), rng.integers(6))
    names = [f"nodes_{name}" for name in ("treeids", "nodeids", "modes", "featureids", "values")]
    names += ["nodes_missing_value_tracks_true", "nodes_truenodeids", "nodes_falsenodeids"]
    names += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    attributes = dict(zip(names, map(list, [*zip(*nodes, strict=True), *zip(*votes, strict=True)]), strict=True))
    for name in ("nodes_values", f"{prefix}_weights") if dtype == np.float64 and rng.random() < 0.7 else ():
        attributes[f"{name}_as_tensor"] = numpy_helper.from_array(np.array(attributes.pop(name)))
    return attributes


def _eighths(rng, length):
    return (rng.integers(-2, 3, length) / 8).tolist()


def tree_regressor(rng):
    targets, dtype = pick(rng, (1, 1, 3, 9)), pick(rng, (np.float32, np.float64))
    attributes = _named_nodes(rng, "target", targets, dtype) | {
        "n_targets": targets,
        "aggregate_function": pick(rng, ["SUM", "AVERAGE", "MIN", "MAX"]),
        "base_values": _eighths(rng, pick(rng, (0, targets))),
        "post_transform": pick(rng, TRANSFORMS),
    }
    return Problem("TreeEnsembleRegressor", awkward_rows(rng, dtype), attributes)


def tree_classifier(rng):
    classes, dtype = pick(rng, (1, 2, 2, 2, 3, 5)), pick(rng, (np.float32, np.float64, np.int64, np.int32))
    attributes = _named_nodes(rng, "class", classes, dtype)
    base, transform = pick(rng, (0, classes)), pick(rng, TRANSFORMS)
    if classes == 2 and base == 0:
        # In the cases left out here, ONNX Runtime leaves the second column unwritten.
        base, transform = pick(rng, (0, 1)) * (not any(attributes["class_ids"])), pick(rng, TRANSFORMS[:-1])
    attributes |= {"classlabels_int64s": [7, 3, 9, -1, 4][:classes], "post_transform": transform}
    attributes["base_values"] = _eighths(rng, base)
    return Problem("TreeEnsembleClassifier", awkward_rows(rng, dtype), attributes)


def tree_ensemble(rng):
    targets, dtype = pick(rng, (1, 3)), pick(rng, (np.float32, np.float64))
    nodes, leaves = [], count()

    def grow(depth, is_root=False):
        if not is_root and (not depth or rng.random() < 0.2):
            return next(leaves), 1
        place = len(nodes)
        nodes.append(None)
        test = pick(rng, range(7)), pick(rng, THRESHOLDS), pick(rng, range(FEATURES)), pick(rng, (0, 1))
        nodes[place] = (*test, *grow(depth - 1), *grow(depth - 1))
        return place, 0

    roots = [grow(rng.integers(1, 5), is_root=True)[0] for _ in range(rng.integers(1, 5))]
    modes, splits, *others = map(list, zip(*nodes, strict=True))
    names = "featureids", "missing_value_tracks_true", "truenodeids", "trueleafs", "falsenodeids", "falseleafs"
    attributes = {f"nodes_{name}": column for name, column in zip(names, others, strict=True)}
    # With other members than small whole numbers, ONNX Runtime takes 1.5 for 1.
    members = [x for _ in range(modes.count(6)) for x in (*rng.choice(range(1, 7), rng.integers(1, 6)), np.nan)]
    leaf_count = next(leaves)
    tensors = {"nodes_splits": splits, "leaf_weights": _eighths(rng, leaf_count), "membership_values": members}
    attributes |= {name: numpy_helper.from_array(np.array(x, dtype)) for name, x in tensors.items() if x} | {
        "nodes_modes": numpy_helper.from_array(np.array(modes, np.uint8)),
        "tree_roots": roots,
        "leaf_targetids": rng.integers(targets, size=leaf_count).tolist(),
        "n_targets": targets,
        "aggregate_function": pick(rng, range(4)),
        "post_transform": pick(rng, range(5)),
    }
    return Problem("TreeEnsemble", awkward_rows(rng, dtype), attributes)


def _plain_rows(rng, dtypes=(np.float32, np.float64, np.int64, np.int32)):
    return rng.normal(0, 2, pick(rng, [(ROWS, FEATURES)] * 4 + [(FEATURES,)])).astype(pick(rng, dtypes))


def _numbers(rng, length, lowest=-0.3):
    return rng.uniform(lowest, 0.3, length).tolist()


def linear_regressor(rng):
    targets = pick(rng, (1, 3))
    attributes = {
        "targets": targets,
        "coefficients": _numbers(rng, targets * FEATURES),
        "intercepts": _numbers(rng, pick(rng, (0, targets))),
        "post_transform": pick(rng, TRANSFORMS[:-1]),
    }
    return Problem("LinearRegressor", _plain_rows(rng, [np.float32]), attributes)


def linear_classifier(rng):
    columns = pick(rng, (1, 2, 3))
    attributes = {
        "classlabels_ints": [7, 3, 9][: max(columns, 2)],
        "coefficients": _numbers(rng, columns * FEATURES),
        "intercepts": _numbers(rng, columns),
        "post_transform": pick(rng, TRANSFORMS[:-1]),
    }
    return Problem("LinearClassifier", _plain_rows(rng), attributes)


def _kernel(rng, vectors):
    return {
        "kernel_type": pick(rng, ["LINEAR", "POLY", "RBF", "SIGMOID"]),
        "kernel_params": [0.3, 0.5, pick(rng, (2.0, 3.0, 5.0))],
        "support_vectors": _numbers(rng, vectors * FEATURES, -1),
        "post_transform": pick(rng, TRANSFORMS[:-1]),
    }


def svm_regressor(rng):
    vectors = pick(rng, (0, 1, 9))
    attributes = {"n_supports": vectors, "coefficients": _numbers(rng, vectors or FEATURES), "rho": _numbers(rng, 1)}
    attributes |= _kernel(rng, vectors) | {"one_class": pick(rng, (0, 1))}
    return Problem("SVMRegressor", _plain_rows(rng, [np.float32]), attributes)


def svm_classifier(rng):
    classes = pick(rng, (2, 2, 3, 5))
    counts = rng.integers(1, 5, classes).tolist() if rng.random() < 0.8 else []
    pairs, weights = classes * (classes - 1) // 2, (classes - 1) * sum(counts) or classes * FEATURES
    attributes = _kernel(rng, sum(counts)) | {
        "classlabels_ints": [7, 3, 9, -1, 4][:classes],
        "vectors_per_class": counts,
        "coefficients": _numbers(rng, weights, pick(rng, (-0.3, 0))),
        "rho": _numbers(rng, pairs),
    }
    if counts and rng.random() < 0.5:
        attributes |= {"prob_a": _numbers(rng, pairs, -4), "prob_b": _numbers(rng, pairs)}
    return Problem("SVMClassifier", _plain_rows(rng), attributes)


def preprocessor(rng):
    floats, integers, width = awkward_rows(rng, np.float32), awkward_rows(rng, np.int64), pick(rng, (1, FEATURES))
    keys = rng.choice([*THRESHOLDS, np.nan], rng.integers(1, 12)).tolist()
    table = {"keys_tensor": rng.integers(-2, 30, 20), "values_tensor": rng.normal(size=20), "default_tensor": [0.5]}
    gaps = {"imputed_value_floats": _numbers(rng, width), "replaced_value_float": pick(rng, (np.nan, 1.0))}
    problems = [
        ("Scaler", _plain_rows(rng), {"offset": _numbers(rng, width), "scale": _numbers(rng, width)}),
        ("Normalizer", _plain_rows(rng) * rng.integers(2), {"norm": pick(rng, ["MAX", "L1", "L2"])}),
        ("Binarizer", np.nan_to_num(floats), {"threshold": 0.1}),
        ("Imputer", floats, gaps),
        ("Imputer", integers, {"imputed_value_int64s": [7, 8, 9, 10][:width], "replaced_value_int64": -1}),
        ("OneHotEncoder", pick(rng, (integers, np.nan_to_num(floats, nan=9).clip(-5, 5))), {"cats_int64s": [3, 0, -1]}),
        ("LabelEncoder", floats, {"keys_floats": keys, "values_int64s": list(range(len(keys)))}),
        ("LabelEncoder", integers, {"keys_int64s": [4, -1, 2], "values_floats": [0.5, 2, 3], "default_float": 9.0}),
        ("LabelEncoder", integers, {name: numpy_helper.from_array(np.array(x)) for name, x in table.items()}),
        ("FeatureVectorizer", _plain_rows(rng), {"inputdimensions": [pick(rng, (2, FEATURES, 6))]}),
    ]
    return Problem(*pick(rng, problems))


GENERATORS = [
    *(tree_regressor, tree_classifier, tree_ensemble, linear_regressor, linear_classifier),
    *(svm_regressor, svm_classifier, preprocessor),
]
