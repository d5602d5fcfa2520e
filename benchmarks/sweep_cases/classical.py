"""The operators of classical machine learning."""

import numpy as np
from onnx.numpy_helper import from_array

from sweep_cases.notation import ML, Case, Free, floats, graph, integers, node

FEATURES, CLASSES, TREES, DEPTH, VECTORS = 32, 4, 20, 6, 100
X, FEW = floats(Free(1000), FEATURES), floats(Free(100), FEATURES)
LABELS = range(CLASSES)
BRANCHES, NODES = 2**DEPTH - 1, 2 ** (DEPTH + 1) - 1
_random = np.random.default_rng(0)


def _numbers(count: int) -> list[float]:
    return _random.uniform(-1, 1, count).tolist()


def _ml(name: str, *inputs: object, **attributes: object) -> Case:
    return node(f"{ML}.{name}", *inputs, **attributes)


def _trees(votes: str, targets: int) -> dict[str, object]:
    """Full trees, whose nodes are numbered level by level."""
    trees, nodes = np.divmod(np.arange(TREES * NODES), NODES)
    is_leaf = nodes >= BRANCHES
    return {
        "nodes_treeids": trees.tolist(),
        "nodes_nodeids": nodes.tolist(),
        "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_LEQ").tolist(),
        "nodes_featureids": _random.integers(0, FEATURES, len(nodes)).tolist(),
        "nodes_values": _numbers(len(nodes)),
        "nodes_truenodeids": np.where(is_leaf, 0, 2 * nodes + 1).tolist(),
        "nodes_falsenodeids": np.where(is_leaf, 0, 2 * nodes + 2).tolist(),
        f"{votes}_treeids": trees[is_leaf].tolist(),
        f"{votes}_nodeids": nodes[is_leaf].tolist(),
        f"{votes}_ids": (trees[is_leaf] % targets).tolist(),
        f"{votes}_weights": _numbers(is_leaf.sum()),
    }


def _trees_with_leaves_apart() -> dict[str, object]:
    trees, nodes = np.divmod(np.arange(TREES * BRANCHES), BRANCHES)
    attributes = {
        "tree_roots": range(0, len(nodes), BRANCHES),
        "nodes_modes": from_array(np.zeros(len(nodes), np.uint8)),
        "nodes_featureids": _random.integers(0, FEATURES, len(nodes)).tolist(),
        "nodes_splits": from_array(np.float32(_numbers(len(nodes)))),
        "leaf_targetids": [0] * TREES * 2**DEPTH,
        "leaf_weights": from_array(np.float32(_numbers(TREES * 2**DEPTH))),
    }
    for side, child in {"true": 2 * nodes + 1, "false": 2 * nodes + 2}.items():
        is_leaf = child >= BRANCHES
        places = np.where(is_leaf, trees * 2**DEPTH + child - BRANCHES, trees * BRANCHES + child)
        attributes |= {f"nodes_{side}leafs": is_leaf.astype(int).tolist(), f"nodes_{side}nodeids": places.tolist()}
    return attributes


SUPPORT = {"kernel_type": "RBF", "kernel_params": [0.02, 0.0, 3.0], "support_vectors": _numbers(VECTORS * FEATURES)}

CASES = [
    _ml("ArrayFeatureExtractor", X, np.arange(0, FEATURES, 3)),
    _ml("Binarizer", X),
    _ml("FeatureVectorizer", X, X, inputdimensions=[FEATURES] * 2),
    _ml("Imputer", X, imputed_value_floats=_numbers(FEATURES), replaced_value_float=np.nan),
    _ml("LabelEncoder", integers(Free(5000), below=1000), keys_int64s=range(1000), values_floats=_numbers(1000)),
    _ml("OneHotEncoder", integers(Free(1000), below=50), cats_int64s=range(50)),
    _ml("Normalizer", X, norm="L2"),
    _ml("Scaler", X, offset=_numbers(FEATURES), scale=_numbers(FEATURES)),
    _ml("LinearRegressor", X, coefficients=_numbers(FEATURES), intercepts=[0.5]),
    _ml(
        "LinearClassifier",
        X,
        outputs=2,
        coefficients=_numbers(CLASSES * FEATURES),
        intercepts=_numbers(CLASSES),
        classlabels_ints=LABELS,
        post_transform="SOFTMAX",
    ),
    _ml("SVMRegressor", FEW, n_supports=VECTORS, coefficients=_numbers(VECTORS), rho=[0.5], **SUPPORT),
    _ml(
        "SVMClassifier",
        FEW,
        outputs=2,
        classlabels_ints=LABELS,
        vectors_per_class=[VECTORS // CLASSES] * CLASSES,
        coefficients=_numbers(VECTORS * (CLASSES - 1)),
        rho=_numbers(CLASSES * (CLASSES - 1) // 2),
        **SUPPORT,
    ),
    _ml("TreeEnsemble", FEW, n_targets=1, **_trees_with_leaves_apart()),
    _ml("TreeEnsembleRegressor", FEW, n_targets=1, **_trees("target", 1)),
    _ml("TreeEnsembleClassifier", FEW, outputs=2, classlabels_int64s=LABELS, **_trees("class", CLASSES)),
    graph("ZipMap", f"y = {ML}.ZipMap<classlabels_int64s={list(LABELS)}>(x)", x=floats(Free(100), CLASSES)),
]
