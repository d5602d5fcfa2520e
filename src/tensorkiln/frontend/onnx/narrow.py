"""Which of ONNX's operators get narrow inputs as they are, and which types the standard gives the others' results."""

from collections.abc import Callable, Sequence

from tensorkiln.frontend.onnx.registry import Withheld
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites.narrow import Narrow
from tensorkiln.ops.composites.sequence_flow import Carried
from tensorkiln.ops.primitives.conversions import held_as, widened

SEE_THE_TYPES = frozenset(
    {
        *("BitCast", "Cast", "CastLike", "DequantizeLinear", "GatherBlockQuantized", "QuantizeLinear"),
        *("Bernoulli", "EyeLike", "MelWeightMatrix", "RandomNormalLike", "RandomUniformLike"),
        *("Identity", "If", "Loop", "Scan", "Shape", "Size"),
        *("Optional", "OptionalGetElement", "OptionalHasElement"),
        *("SequenceConstruct", "SequenceInsert", "SequenceMap", "SplitToSequence"),
    }
)

ONLY_MOVE = frozenset(
    {
        *("CenterCropPad", "Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND"),
        *("Pad", "Reshape", "ReverseSequence", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose"),
        *("Unsqueeze", "Where"),
    }
)

TYPED_BY: dict[str, tuple[int | None, ...]] = {
    "BatchNormalization": (0, 3, 3),
    "LayerNormalization": (0, None, None),
    "LinearAttention": (0, 3),
    "OneHot": (2,),
    "RMSNormalization": (1,),
    "SimplifiedLayerNormalization": (1, None),
    "SkipLayerNormalization": (0, None, None, 0),
    "SkipSimplifiedLayerNormalization": (0, None, None, 0),
}
"""For each result, the input whose type it has, if any.

By default, or if that one is left out, it is the first one of the same wide type.
"""


def translate_widened(
    name: str,
    given: Sequence[Carried | None],
    translate: Callable[[Sequence[Carried | None]], list[Carried | Withheld]],
) -> list[Carried | Withheld]:
    """The results of the operator `name`, whose translation is given inputs of the types that it can take."""
    treatment = Narrow.SEEN if name in SEE_THE_TYPES else Narrow.MOVED if name in ONLY_MOVE else Narrow.WIDENED
    if not treatment.widens(given):
        return translate(given)
    inputs = [x if isinstance(x, Value) else None for x in given]

    def typed(number: int, result: Carried | Withheld) -> Carried | Withheld:
        if not isinstance(result, Value):
            return result
        position = TYPED_BY[name][number] if name in TYPED_BY else len(inputs)
        if position is None:
            return result
        named = inputs[position] if position < len(inputs) else None
        model = named or next((x for x in inputs if x and x.dtype.wide == result.dtype), None)
        return held_as(result, model.dtype) if model else result

    return [typed(*entry) for entry in enumerate(translate([widened(x) if isinstance(x, Value) else x for x in given]))]
