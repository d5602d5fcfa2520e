"""The optimisations that can be switched off: to keep the rounding as written, or to measure what each gives."""

from enum import Enum


class Technique(Enum):
    WINOGRAD = "winograd"
    MERGED_LAYERS = "merged layers"
    SUB_PIXEL = "sub-pixel convolution"
    BAND_FUSION = "band fusion"
    FUSED_ATTENTION = "fused attention"
    IN_PLACE = "in-place updates"


CHANGE_ROUNDING = frozenset({Technique.WINOGRAD, Technique.MERGED_LAYERS, Technique.SUB_PIXEL})
"""These compute something that is equal only in exact arithmetic."""
