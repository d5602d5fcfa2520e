"""ONNX Runtime's LSTM with quantised weights."""

from collections.abc import Sequence
from typing import Any

from tensorkiln.frontend.onnx.contrib.quantized import dynamic_matmul
from tensorkiln.frontend.onnx.operators.recurrent import Matrices, make_layer, run_lstm
from tensorkiln.frontend.onnx.registry import contrib, with_attributes_of
from tensorkiln.graph.graph import Value


@contrib("DynamicQuantizeLSTM")
@with_attributes_of(make_layer)
def quantized_lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    *,
    input_forget: bool = False,
    **attributes: Any,
) -> Sequence[Value]:
    matrices = Matrices(w, (w_scale, w_zero), dynamic_matmul), Matrices(r, (r_scale, r_zero), dynamic_matmul)
    layer = make_layer(("Sigmoid", "Tanh", "Tanh"), x, *matrices, bias, lengths, **attributes)
    return run_lstm(layer, initial_h, initial_c, peepholes, input_forget)
