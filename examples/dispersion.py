"""y = alpha * x + sqrt(x), written once and called in four ways. Needs the `torch` extra."""

import ctypes
import tempfile

import numpy as np
import onnx
import torch
from checking import check, report

import tensorkiln as tk
import tensorkiln.torch
from tensorkiln import lang


@lang.operator
def dispersion(x, *, alpha: float = 1.0):
    return lang.stage(lambda *i: alpha * x[i] + lang.sqrt(x[i]), shape=x.shape)


def direct_call():
    return lambda x: dispersion(x, alpha=2.0)


def raw_kernel():
    """What a C program would call. `kernel.header` and `kernel.source` hold its text."""
    kernel = dispersion.bind(lang.Input(("n",)), alpha=2.0).kernel()
    pointer, size = ctypes.c_void_p, ctypes.c_int64
    workspace_size = ctypes.CFUNCTYPE(size, size)(kernel.workspace_size_address)
    function = ctypes.CFUNCTYPE(None, pointer, pointer, size, pointer)(kernel.address)

    def call(x):
        y, workspace = np.empty_like(x), ctypes.create_string_buffer(workspace_size(x.size))
        function(x.ctypes.data, y.ctypes.data, x.size, workspace)
        return y

    return call


def library():
    """A bundle with the same C API as a model's."""
    with tempfile.TemporaryDirectory() as folder:
        tk.compile(dispersion.bind(lang.Input(("n",)), alpha=2.0)).save(f"{folder}/dispersion")
        return tk.load(f"{folder}/dispersion")


def pytorch_operator():
    op = tensorkiln.torch.custom_op(dispersion, "example::dispersion")
    x = torch.tensor([0.25, 4.0], requires_grad=True)
    op(x, alpha=2.0).sum().backward()
    check("the derived gradient", x.grad, [3.0, 2.25])
    return lambda x: op(torch.from_numpy(x), alpha=2.0)


def onnx_operator():
    """The operator shares a kernel with the node before it."""
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17, "example" : 1]>
        net (float[n] x) => (float[n] y) {
            magnitude = Abs(x)
            y = example.Dispersion <alpha = 2.0> (magnitude)
        }""")
    return tk.compile(model, operators={"example::Dispersion": dispersion})


def main():
    calls = {
        way.__name__.replace("_", " "): way()
        for way in (direct_call, raw_kernel, library, pytorch_operator, onnx_operator)
    }
    for size in (8, 1 << 20):
        x = np.random.default_rng(0).random(size, np.float32)
        for name, call in calls.items():
            check(name, call(x), 2 * x + np.sqrt(x))
        timed = {name: lambda call=call, x=x: call(x) for name, call in calls.items()}
        report(f"{size} elements", timed | {"NumPy": lambda x=x: 2 * x + np.sqrt(x)})


if __name__ == "__main__":
    main()
