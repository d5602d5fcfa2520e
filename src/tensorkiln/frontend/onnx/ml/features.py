"""The operators that prepare features."""

from typing import Literal

import numpy as np

from tensorkiln.core.dtypes import F32, F64, I64, Array
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.symbolic import product
from tensorkiln.frontend.onnx.ml.scores import as_rows
from tensorkiln.frontend.onnx.registry import FloatArray, IntArray, Ints, Node, Strings, translates_ml
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites.indexing import look_up, take
from tensorkiln.ops.composites.shaping import pad_or_crop, unsqueeze
from tensorkiln.ops.composites.statistics import p_norm
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.movement import concat
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.reindex import reshape, with_rank

_NO_STRINGS = "strings are not implemented; turn them into numbers outside the model"


def _for_each_feature(settings: Array, x: Value, name: str) -> Value:
    if len(settings) != 1:
        x.graph.require_equal(x.shape[-1], len(settings), f"{name} has {len(settings)} values for {x.type}")
    return x.graph.constant(settings, x.dtype)


@translates_ml("Scaler")
def scaler(x: Value, *, offset: FloatArray, scale: FloatArray) -> Value:
    x = x if x.dtype == F64 else ew.cast(x, F32)
    centred = ew.subtract(x, _for_each_feature(offset, x, "offset"))
    return ew.cast(ew.multiply(centred, _for_each_feature(scale, x, "scale")), F32)


@translates_ml("Normalizer", "MAX divides by the greatest element, and not by the greatest magnitude.")
def normalizer(x: Value, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Value:
    rows = as_rows(x)
    size = reduce(Reducer.MAX_NUMBER, rows, [1]) if norm == "MAX" else p_norm(rows, [1], 1 if norm == "L1" else 2)
    return reshape(ew.divide(rows, ew.where(ew.equal(size, 0), 1, size)), x.shape)


@translates_ml("Binarizer", "A NaN gives 0.")
def binarizer(x: Value, *, threshold: float = 0.0) -> Value:
    return ew.cast(ew.less(threshold, x if x.dtype.is_float else ew.cast(x, F64)), x.dtype)


@translates_ml("Imputer")
def imputer(
    x: Value,
    *,
    imputed_value_floats: FloatArray | None = None,
    imputed_value_int64s: IntArray | None = None,
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    imputed: Array | None
    if x.dtype.is_float:
        name, imputed, replaced = "imputed_value_floats", imputed_value_floats, replaced_value_float
    else:
        name, imputed, replaced = "imputed_value_int64s", imputed_value_int64s, replaced_value_int64
    if imputed is None:
        raise ModelError(f"{name!r} is missing")
    is_missing = ew.is_nan(x) if np.isnan(replaced) else ew.equal(x, replaced)
    return ew.where(is_missing, _for_each_feature(imputed, x, name), x)


@translates_ml("OneHotEncoder", "Numbers only. With `zeros=0`, an unknown category fails the run.")
def one_hot_encoder(
    x: Value, *, cats_int64s: IntArray | None = None, cats_strings: Strings = (), zeros: bool = True
) -> Value:
    if cats_strings:
        raise UnsupportedError(_NO_STRINGS)
    if cats_int64s is None:
        raise ModelError("it has no categories")
    x = unsqueeze(x, [x.rank])
    matches = ew.equal(ew.cast(x, I64), x.graph.constant(cats_int64s))
    if x.dtype.is_float:
        # What a NaN or a huge number becomes as an integer depends on the processor.
        matches = ew.bit_and(matches, ew.less(ew.absolute(x), 2.0**63))
    if not zeros:
        is_known = reduce(Reducer.MAX, matches, [x.rank - 1])
        x.graph.add_check(reduce(Reducer.MIN, is_known, range(x.rank)), "a value is in none of the categories")
    return ew.cast(matches, F32)


@translates_ml("LabelEncoder", "Numbers only. The first of equal keys counts. A NaN is found from opset 4.")
def label_encoder(
    x: Value,
    *,
    node: Node,
    keys_floats: FloatArray | None = None,
    keys_int64s: IntArray | None = None,
    keys_tensor: Array | None = None,
    values_floats: FloatArray | None = None,
    values_int64s: IntArray | None = None,
    values_tensor: Array | None = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_tensor: Array | None = None,
    classes_strings: Strings = (),
    keys_strings: Strings = (),
    values_strings: Strings = (),
    default_string: str = "_Unused",
) -> Value:
    if classes_strings or keys_strings or values_strings:
        raise UnsupportedError(_NO_STRINGS)
    keys = next((each for each in (keys_floats, keys_int64s, keys_tensor) if each is not None), None)
    values = next((each for each in (values_floats, values_int64s, values_tensor) if each is not None), None)
    if keys is None or values is None or keys.ndim != 1 or keys.shape != values.shape:
        raise ModelError("it must have a list of keys, and a value for each")
    if keys.dtype != x.dtype.numpy:
        raise ModelError(f"keys of {keys.dtype} do not fit {x.type}")
    default = default_float if values.dtype.kind == "f" else default_int64
    default = default if default_tensor is None else default_tensor.item()
    is_nan = np.isnan(keys)
    found = look_up(x, keys[~is_nan], values[~is_nan], default)
    return ew.where(ew.is_nan(x), values[is_nan][0].item(), found) if is_nan.any() and node.opset >= 4 else found


@translates_ml("ArrayFeatureExtractor", "From a vector it gives a matrix of one row.")
def array_feature_extractor(x: Value, columns: Value) -> Value:
    x = with_rank(x, max(x.rank, 2))
    return take(x, reshape(columns, (columns.type.elements,)), x.rank - 1)


@translates_ml("FeatureVectorizer")
def feature_vectorizer(*inputs: Value, inputdimensions: Ints) -> Value:
    if len(inputdimensions) != len(inputs):
        raise ModelError(f"inputdimensions has {len(inputdimensions)} values for {len(inputs)} inputs")
    parts = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        rows = as_rows(reshape(x, (x.shape[0], product(x.shape[1:]))) if x.rank > 2 else x)
        parts.append(pad_or_crop(rows, [(0, 0), (0, width - rows.shape[1])]))
    return concat(parts, 1)
