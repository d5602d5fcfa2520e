"""The domain `ai.onnx.ml`, which converters write for scikit-learn, LightGBM and XGBoost.

The standard leaves much of it open, and converters are tested against ONNX Runtime. So that decides, where they differ.
"""

from tensorkiln.frontend.onnx.ml import features, linear, scores, trees  # noqa: F401
from tensorkiln.frontend.onnx.registry import ML_OPERATORS

__all__ = ["ML_OPERATORS"]
