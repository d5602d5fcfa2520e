"""How operators meet the narrow element types, such as float16.

Most translations never see one. They get their inputs widened, and their results are then given the narrow type
that the standard prescribes, without being rounded to it. The tables list the operators that differ.
"""

from collections.abc import Callable, Sequence

from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites.sequence_flow import Carried
from tensorkiln.ops.primitives.conversions import held_as, is_held_wide, widened

SEE_THE_TYPES = frozenset(
    {
        *("BitCast", "Cast", "CastLike", "DequantizeLinear", "GatherBlockQuantized", "QuantizeLinear"),
        *("Bernoulli", "EyeLike", "MelWeightMatrix", "RandomNormalLike", "RandomUniformLike"),
        *("Identity", "If", "Loop", "OptionalGetElement", "Scan", "Shape", "Size"),
        *("SequenceConstruct", "SequenceInsert", "SplitToSequence"),
    }
)
"""These get their inputs as they are, and choose the types of their results."""

ONLY_MOVE = frozenset(
    {
        *("CenterCropPad", "Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND"),
        *("Pad", "Reshape", "ReverseSequence", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose"),
        *("Unsqueeze", "Where"),
    }
)
"""These move narrow elements as they are, unless that would round a result that is still wide."""

TYPED_BY: dict[str, tuple[int | None, ...]] = {
    "BatchNormalization": (0, 3, 3),
    "LayerNormalization": (0, None, None),
    "OneHot": (2,),
    "RMSNormalization": (1,),
    "SimplifiedLayerNormalization": (1, None),
    "SkipLayerNormalization": (0, None, None, 0),
    "SkipSimplifiedLayerNormalization": (0, None, None, 0),
}
"""For each result, the input whose type it has, if any. By default that is the first one of the same wide type."""


def translate_widened(
    name: str, given: Sequence[Carried | None], translate: Callable[[Sequence[Carried | None]], list[Carried]]
) -> list[Carried]:
    """The results of the operator `name`, whose translation is given inputs of the types that it can take."""
    inputs = [x if isinstance(x, Value) else None for x in given]
    narrow = [x for x in inputs if x and x.dtype.is_narrow]
    if not narrow or name in SEE_THE_TYPES or (name in ONLY_MOVE and not any(map(is_held_wide, narrow))):
        return translate(given)

    def typed(number: int, result: Carried) -> Value:
        assert isinstance(result, Value)
        if name in TYPED_BY:
            position = TYPED_BY[name][number]
            model = None if position is None else inputs[position]
        else:
            model = next((x for x in inputs if x and x.dtype.wide == result.dtype), None)
        return held_as(result, model.dtype) if model else result

    return [typed(*entry) for entry in enumerate(translate([widened(x) if isinstance(x, Value) else x for x in given]))]
