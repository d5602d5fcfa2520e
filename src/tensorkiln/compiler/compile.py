"""`tensorkiln.compile`. Its keywords, and their help, are the declared options."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec, Protocol, cast

from tensorkiln.compiler.options import Options, PublicOptions, declarations
from tensorkiln.compiler.pipeline import build
from tensorkiln.core.target import ASCEND
from tensorkiln.frontend.source import Source
from tensorkiln.runtime.model import JustCompiled, Model

_P = ParamSpec("_P")


@dataclass(frozen=True, kw_only=True)
class _Keywords(PublicOptions):
    threads: int | None = None


class _Compile(Protocol[_P]):
    def __call__(self, source: Source, *args: _P.args, **kwargs: _P.kwargs) -> Model: ...


def _with_keywords_of(keywords: Callable[_P, object]) -> Callable[[Callable[..., Model]], _Compile[_P]]:
    """Shows them to `help`, to editors and to type checkers."""

    def decorate(function: Callable[..., Model]) -> _Compile[_P]:
        signature = inspect.signature(function)
        parameters = [signature.parameters["source"], *inspect.signature(keywords).parameters.values()]
        vars(function)["__signature__"] = signature.replace(parameters=parameters)
        lines = (f"\n    {name}: {each.help}" for name, each in declarations(PublicOptions).items())
        function.__doc__ = inspect.cleandoc(function.__doc__ or "") + "".join(lines)
        return cast("_Compile[_P]", function)

    return decorate


@_with_keywords_of(_Keywords)
def compile(source: Source, *, threads: int | None = None, **options: Any) -> Model:
    """Compile a model and open the result. One for another machine can be saved, but not run.

    The source is a path, `hf:ORG/REPO/FILE`, bytes, an ONNX ModelProto, a PyTorch ExportedProgram or a bound operator.

    Args:
        threads: How many threads a run uses. The default is the CPUs that the process may use.
    """
    if unknown := options.keys() - declarations(PublicOptions):
        raise TypeError(f"compile() got an unexpected keyword argument {min(unknown)!r}")
    chosen = Options(**options)
    if chosen.target == ASCEND:
        from tensorkiln.compiler.backends.ascend import build_project

        return build_project(source, chosen)
    return JustCompiled(build(source, chosen), threads)
