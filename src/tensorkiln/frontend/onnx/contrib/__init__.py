"""ONNX Runtime's contrib operators, by family. Importing a family registers its operators."""

from tensorkiln.frontend.onnx.contrib import attention, block_quantized, fused, quantized, recurrent
from tensorkiln.frontend.onnx.registry import CONTRIB_OPERATORS

__all__ = ["CONTRIB_OPERATORS", "attention", "block_quantized", "fused", "quantized", "recurrent"]
