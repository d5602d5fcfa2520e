"""Ascend NPUs. The result is a project for the vendor's toolkit and not a library, so there is no graph, plan or
runtime, and this back end is no `Backend`. It starts from the same algorithms as the others.
"""

from __future__ import annotations

from dataclasses import fields

from tensorkiln.codegen.ascend.project import project_files
from tensorkiln.compiler.options import OptionError, Options
from tensorkiln.compiler.project import Project
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.target import ASCEND, ASCEND_TAKES
from tensorkiln.frontend.custom import OperatorSource
from tensorkiln.frontend.source import Source, default_name
from tensorkiln.kernel.traced import Port
from tensorkiln.runtime.manifest import Tensor
from tensorkiln.schedules.ascend.kernel import schedule_operator
from tensorkiln.schedules.ascend.tiles import Kernel

_HONOURED = ("target", "emit", "name", "strict_math")
"""No rewrite changes rounding here, so `strict_math` always holds."""


def build_project(source: Source, options: Options) -> Project:
    if not isinstance(source, OperatorSource) or options.emit != "source":
        raise OptionError(ASCEND_TAKES)
    for each in fields(options):
        if each.name not in _HONOURED and getattr(options, each.name) != getattr(Options(), each.name):
            raise OptionError(f"{ASCEND} does not take the option {each.name}")
    name = default_name(source) if options.name is None else options.name
    operator = source._trace()
    if not operator.inputs:
        raise UnsupportedError(f"{name}: an operator with no inputs has no Ascend form")
    try:
        forward = schedule_operator(operator)
    except UnsupportedError as error:
        raise UnsupportedError(f"{name}: {error}") from None
    gradients = [_gradient(source, name, port.name) for port in operator.inputs]
    files = project_files(name, forward, gradients)
    return Project(name, tuple(map(_described, operator.inputs)), tuple(map(_described, operator.outputs)), files)


def _gradient(source: OperatorSource, name: str, input: str) -> Kernel | str:
    """An operator is of use without one, so the reason is kept for whoever asks for it."""
    try:
        return schedule_operator(source._trace_gradient(input))
    except (ModelError, UnsupportedError) as error:
        return f"{name} has no gradient for {input}: {error}"


def _described(port: Port) -> Tensor:
    shape = tuple(size if isinstance(size, int) else str(size) for size in port.tensor.shape)
    return Tensor(port.name, port.stored.numpy, shape)
