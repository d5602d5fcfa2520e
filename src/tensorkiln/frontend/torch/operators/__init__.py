"""The translations of ATen's operators. Importing a module registers those in it."""

from tensorkiln.frontend.torch.operators import (  # noqa: F401
    arithmetic,
    attention,
    counting,
    indexing,
    layers,
    movement,
    recurrent,
    reductions,
    resampling,
    structure,
)
from tensorkiln.frontend.torch.registry import OPERATORS

__all__ = ["OPERATORS"]
