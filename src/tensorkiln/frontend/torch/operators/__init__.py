"""The translations of ATen's operators. Importing a module registers those in it."""

from tensorkiln.frontend.torch.operators import (  # noqa: F401
    arithmetic,
    attention,
    control,
    counting,
    flex_attention,
    indexing,
    layers,
    linear_systems,
    movement,
    quantized,
    random,
    recurrent,
    reductions,
    resampling,
    strided,
    structure,
)
from tensorkiln.frontend.torch.registry import OPERATORS

__all__ = ["OPERATORS"]
