"""A C function of the user's own, as a stage."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from numpy.typing import DTypeLike

from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Size
from tensorkiln.lang.expr import Operand, native_type
from tensorkiln.lang.expr import node_of as number_of
from tensorkiln.lang.sources import Outside, Source, exactly
from tensorkiln.lang.stages import Sizes, checked_shape
from tensorkiln.lang.tensor import Tensor, source_of
from tensorkiln.lang.tracing import Trace

_SUFFIXES = (".c", ".o", ".a")


def external(
    function: str,
    *arguments: Tensor | Operand,
    shape: Sizes,
    dtype: DTypeLike = "float32",
    files: Sequence[str | os.PathLike[str]],
) -> Tensor:
    """The tensor that `void function(arguments..., T *result)` fills. `files` define the function.

    A tensor is passed as a pointer to its elements in row-major order, an int or a size as `int64_t`, and a float as
    `double`.
    """
    if not (isinstance(function, str) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", function)):
        raise ModelError(f"{function!r} is not the name of a C function")
    if isinstance(files, str | os.PathLike):
        raise ModelError(f"the files of {function} must be a list of paths")
    paths = tuple(Path(file).resolve() for file in files)
    for path in paths:
        if path.suffix not in _SUFFIXES or not path.is_file():
            raise ModelError(f"{function} needs {path}, which must exist and end in one of {', '.join(_SUFFIXES)}")
    sizes, passed = checked_shape(shape, function), tuple(_argument(each, function) for each in arguments)
    return Tensor(
        Outside(
            function,
            native_type(dtype),
            sizes,
            extents=exactly(sizes),
            function=function,
            arguments=passed,
            files=paths,
        )
    )


def _argument(given: Tensor | Operand, function: str) -> Source | Size | float:
    if isinstance(given, Tensor):
        source = source_of(given, function)
        source.is_read = True
        return source
    node = number_of(given)
    if isinstance(node, int | float):
        return node + 0  # A bool becomes an int.
    if not isinstance(node, Size) or not node.symbols.isdisjoint(Trace.current().variables):
        raise ModelError(f"the arguments of {function} must be tensors, sizes or Python numbers")
    return node
