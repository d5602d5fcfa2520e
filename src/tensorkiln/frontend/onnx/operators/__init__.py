"""The standard's operators, by family. Importing a family registers its operators."""

from tensorkiln.core.errors import UnsupportedError
from tensorkiln.frontend.onnx.operators import (  # noqa: F401
    arithmetic,
    control,
    defined,
    layers,
    movement,
    optionals,
    quantized,
    random,
    recurrent,
    reductions,
    resampling,
    scattering,
    selecting,
    sequences,
    signals,
    structure,
    text,
)
from tensorkiln.frontend.onnx.registry import NEWEST_OPSET, OLDEST_OPSET, OPERATORS, Operator

__all__ = ["OPERATORS", "find_operator"]


def find_operator(name: str, opset: int) -> Operator:
    """The meaning that the name has in this opset."""
    if opset < OLDEST_OPSET and _is_unchanged(name, opset, OLDEST_OPSET):
        opset = OLDEST_OPSET
    if not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise UnsupportedError(
            f"opset {opset} is not implemented, only {OLDEST_OPSET} to {NEWEST_OPSET}; "
            "export the model again, or use onnx.version_converter"
        )
    if name not in OPERATORS:
        raise UnsupportedError("the operator is not implemented")
    meanings = [operator for operator in OPERATORS[name] if operator.since <= opset]
    if not meanings:
        raise UnsupportedError(f"the operator needs opset {OPERATORS[name][0].since}, and the model has {opset}")
    return meanings[-1]


def _is_unchanged(name: str, earlier: int, later: int) -> bool:
    """Some converters name the oldest opset that has their operators, such as 1 for a lone Identity."""
    # The whole package is slow to load, so only the models that get here pay for it.
    from onnx import defs

    return defs.has(name, later) and defs.get_schema(name, later).since_version <= earlier
