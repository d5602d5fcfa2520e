"""The operators that are imported through the function bodies that the standard gives for them."""

from tensorkiln.frontend.onnx.registry import register

_FIRST_OPSETS = {
    "Attention": 23,
    "BlackmanWindow": 17,
    "CausalConvWithState": 27,
    "GeGLU": 29,
    "GroupedMatMul": 29,
    "HammingWindow": 17,
    "HannWindow": 17,
    "LinearAttention": 27,
    "LogCumSumExp": 29,
    "NegativeLogLikelihoodLoss": 12,
    "Pack": 29,
    "RotaryEmbedding": 23,
    "SoftmaxCrossEntropyLoss": 12,
    "SwiGLU": 28,
    "Unpack": 29,
}

for _name, _since in _FIRST_OPSETS.items():
    register(_name, None, _since)
