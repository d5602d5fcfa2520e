"""ONNX Runtime's contrib operators, by family. Importing a family registers its operators."""

from tensorkiln.frontend.onnx.contrib import (  # noqa: F401
    attention,
    block_quantized,
    experts,
    fused,
    grouped_attention,
    linear_attention,
    quantized,
    recurrent,
    rotary,
)
from tensorkiln.frontend.onnx.registry import CONTRIB_OPERATORS

__all__ = ["CONTRIB_OPERATORS"]
