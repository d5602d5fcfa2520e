"""The optimisations that can be switched off: to keep the rounding as written, or to measure what each gives."""

from enum import Enum


class Technique(Enum):
    WINOGRAD = "winograd"
    FOLDED_SCALES = "folded scales"
    MERGED_LAYERS = "merged layers"
    SUB_PIXEL = "sub-pixel convolution"
    TAPS_AS_CHANNELS = "taps as channels"
    BAND_FUSION = "band fusion"
    LAYER_CHAINS = "layer chains"
    FUSED_ATTENTION = "fused attention"
    INTEGER_LAYERS = "integer layers"
    SIBLING_LAYERS = "sibling layers"
    IN_PLACE = "in-place updates"


CPU_ONLY = frozenset({Technique.WINOGRAD, Technique.BAND_FUSION, Technique.LAYER_CHAINS, Technique.TAPS_AS_CHANNELS})
GPU_ONLY = frozenset({Technique.SIBLING_LAYERS})

CHANGE_ROUNDING = frozenset(
    {
        Technique.WINOGRAD,
        Technique.FOLDED_SCALES,
        Technique.MERGED_LAYERS,
        Technique.SUB_PIXEL,
        Technique.TAPS_AS_CHANNELS,
        Technique.FUSED_ATTENTION,
    }
)
"""These compute something that is equal only in exact arithmetic."""
