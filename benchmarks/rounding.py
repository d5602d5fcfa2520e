"""How far rounding moves one convolution from its exact result, and how far a bad input spreads."""

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view

import tensorkiln as tk

CHANNELS, SIZE, BAD = 32, 56, 20
SETTINGS = {
    "default": {},
    "strict_math": {"strict_math": True},
    "strict_math, no FMA": {"strict_math": True, "target": "x86_64-linux:sse2"},
    "strict_math, float16 weights": {"strict_math": True, "weights": "float16"},
}


def main() -> None:
    random = np.random.default_rng(0)
    x = random.standard_normal((1, CHANNELS, SIZE, SIZE), np.float32)
    filters = random.standard_normal((CHANNELS, CHANNELS, 3, 3), np.float32) / np.float32(3 * CHANNELS**0.5)
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
        conv (float{list(x.shape)} x) => (float{list(x.shape)} y) {{ y = Conv <pads = [1, 1, 1, 1]> (x, w) }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(filters, "w"))
    windows = sliding_window_view(np.pad(x[0], [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2))
    exact = np.einsum("cyxij,ocij->oyx", windows.astype(float), filters.astype(float))
    is_outside = np.ones((SIZE, SIZE), bool)
    is_outside[BAD - 1 : BAD + 2, BAD - 1 : BAD + 2] = False

    for name, options in SETTINGS.items():
        with tk.compile(model, **{"target": "x86_64-linux:avx2", **options}) as compiled:
            print(f"{name}: an error of {np.abs(compiled(x)[0] - exact).max() / np.abs(exact).max():.0e} of the peak")
            for value in (np.nan, np.inf, -9999, 1e9):
                spoiled = x.copy()
                spoiled[0, :, BAD, BAD] = value
                errors = np.abs(compiled(spoiled)[0] - exact).max(0)[is_outside]
                count = np.count_nonzero(~(errors < 0.01))
                print(
                    f"  {value:g}: {count} pixels outside its reach err by 0.01 or more; the worst {errors.max():.1g}"
                )


if __name__ == "__main__":
    main()
