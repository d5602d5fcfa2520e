"""ONNX Runtime's LSTM with quantised weights."""

from collections.abc import Sequence

from tensorkiln.frontend.onnx.contrib.quantized import dynamic_matmul
from tensorkiln.frontend.onnx.operators.recurrent import Direction, Layer, Matrices, run_lstm
from tensorkiln.frontend.onnx.registry import contrib
from tensorkiln.graph.graph import Value
from tensorkiln.ops.primitives.elementwise import sigmoid, tanh


@contrib("DynamicQuantizeLSTM", "The usual activations.")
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
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    input_forget: bool = False,
) -> Sequence[Value]:
    matrices = Matrices(w, (w_scale, w_zero), dynamic_matmul), Matrices(r, (r_scale, r_zero), dynamic_matmul)
    functions = (sigmoid, tanh, tanh) * (2 if direction == "bidirectional" else 1)
    layer = Layer(x, *matrices, bias, lengths, direction, False, clip, functions)
    return run_lstm(layer, initial_h, initial_c, peepholes, input_forget)
