"""The graph passes, in order. Constant folding, CSE and dead-code removal are part of each."""

from __future__ import annotations

from collections.abc import Iterator, Set
from dataclasses import dataclass

from tensorkiln.core.techniques import Technique
from tensorkiln.graph.graph import Graph
from tensorkiln.graph.rewrite import NearMiss, RewriteLog, Rule, rewrite
from tensorkiln.graph.verify import verifying_after
from tensorkiln.passes import (
    affine,
    decoder_attention,
    group_norms,
    layout,
    linear,
    quantized,
    recognize,
    reductions,
    requantize,
    siblings,
    tables,
    tied,
    windows,
)
from tensorkiln.passes.weights import weight_rules

_WEIGHT_BITS = {"int8": 8, "int4": 4}


@dataclass(frozen=True)
class Pass:
    name: str
    rules: tuple[Rule, ...]
    revisit: bool = True

    def run(self, graph: Graph, log: RewriteLog | None = None) -> list[NearMiss]:
        with verifying_after(self.name, graph):
            return [miss for each in graph.family() for miss in rewrite(each, self.rules, self.revisit, log)]


def graph_passes(
    techniques: Set[Technique], weights: str | None = None, precision: str = "float32", lanes: int = 8
) -> Iterator[Pass]:
    yield Pass("simplify", (affine.drop_unit_factor, quantized.decode_all_but_weights, quantized.move_unsigned_bytes))
    if Technique.FUSED_ATTENTION in techniques:
        # Before layout, which would put transposes between a scale and its scores.
        yield Pass("attention", (recognize.recognize_attention,))
        yield Pass("decoder_attention", (decoder_attention.mask_to_window, decoder_attention.group_heads))
    # One sweep: an operand that had no order of its own gets a transpose, which a second would move back.
    norms = (group_norms.normalize_by_channel, group_norms.scale_groups_by_channel, group_norms.restore_image)
    yield Pass("layout", (*norms, layout.merge_index_maps, layout.follow_producers_order), revisit=False)
    # After layout, so that a norm over channels is along the last axis; before folding takes a GELU's factors apart.
    yield Pass("recognize", (recognize.recognize_activation, recognize.recognize_norm))
    yield Pass("pointwise", (windows.absorb_wide_padding, affine.pointwise_conv_to_matmul))
    on_bytes = (quantized.use_integer_layer, quantized.merge_offsets) if Technique.INTEGER_LAYERS in techniques else ()
    yield Pass("integer", (*on_bytes, quantized.pool_before_decoding, quantized.cancel_requantization))
    yield Pass("tables", (tables.extend_table,))
    # What is left has float inputs. Its weights are decoded now, so that the scales below can fold into them.
    yield Pass("packed", (quantized.keep_weights_packed,))
    yield Pass("decode", (quantized.decode_constants,))
    folds = (affine.fold_scale_into_weights, affine.merge_biases)
    if Technique.FOLDED_SCALES in techniques:
        yield Pass("affine", folds)
        yield Pass("requantize", (requantize.multiply_by_reciprocal, requantize.fold_offset_into_bias, *folds))
        # After those, which look for the quantisations that this spells out.
        yield Pass("truncate", (requantize.round_by_truncating,))
    if Technique.MERGED_LAYERS in techniques:
        merges = (linear.merge_pointwise_layers, linear.merge_into_convolution, affine.merge_biases)
        yield Pass("merge", (linear.sum_before_layer, *merges))
    if Technique.SUB_PIXEL in techniques:
        yield Pass("sub_pixel", (linear.convolve_before_enlarging, linear.multiply_before_enlarging))
    if Technique.TAPS_AS_CHANNELS in techniques:
        yield Pass("taps", windows.narrow_output_rules(lanes))
    if Technique.SIBLING_LAYERS in techniques:
        yield Pass("siblings", (siblings.merge_sibling_layers,))
    yield Pass("tied_weights", (tied.gather_from_tied_weights,))
    if bits := _WEIGHT_BITS.get(weights or precision):
        yield Pass("weights", weight_rules(bits, has_byte_activations=precision == "int8"))
    yield Pass("reductions", (reductions.reduce_in_two_steps,))
