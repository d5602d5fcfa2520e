"""Compares a compiled model with a reference, and finds the node at which they part."""

import math
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import build
from tensorkiln.core.dtypes import Array, DType, dtype_of
from tensorkiln.core.errors import InputError, RunError, TensorkilnError, UnsupportedError
from tensorkiln.core.progress import Progress
from tensorkiln.frontend.protocol import Frontend, SourceNode
from tensorkiln.frontend.source import frontend_for, import_model
from tensorkiln.graph.interpreter import interpret
from tensorkiln.runtime.manifest import Manifest
from tensorkiln.runtime.model import Model
from tensorkiln.support.cpus import usable_cpus
from tensorkiln.tools.bench.engine_process import engine_process
from tensorkiln.tools.bench.engines import Engine, ReferenceEngine
from tensorkiln.tools.bench.peer_files import variable_ports, with_fresh_variables, write_for_peers
from tensorkiln.tools.bench.race import difference
from tensorkiln.tools.remote.machine import RemoteMachine
from tensorkiln.tools.remote.model import RemoteModel
from tensorkiln.tools.samples import blaming_samples, complete_inputs

Evaluator = Callable[[Sequence[str]], Mapping[str, Array]]
"""Computes the named values of one model on one feed."""

_TOLERANCE = 1e-3
_TOLERANCE_BY_TYPE = {DType.F16: 0.01, DType.BF16: 0.05}
"""Several steps of a type that a reference may round to after any layer."""
_MOST_FAILED_TRIALS = 8
"""Each costs a compile and rules out only one value. An unsupported value is refused early, and is not counted."""


@dataclass(frozen=True)
class Comparison:
    name: str
    got: Array
    expected: Array
    difference: float | None
    """The largest error as a share of the largest value, or None if shapes, NaNs or infinities differ."""
    matches: bool


@dataclass(frozen=True)
class Culprit:
    """A node whose result is wrong although its operands are right."""

    node: str
    operator: str
    result: Comparison
    operands: list[Comparison]
    unchecked: list[str]
    """The operands that could not be compared, so that the fault may lie before them."""


@dataclass(frozen=True)
class Verification:
    outputs: list[Comparison]
    culprit: Culprit | None
    tolerance: float
    search_failure: str | None = None
    """Why the search for a culprit was given up. The outputs were compared all the same."""

    @property
    def matches(self) -> bool:
        return all(output.matches for output in self.outputs)


def verify(
    source: Path,
    options: Options,
    given: dict[str, Array],
    threads: int | None,
    engine: ReferenceEngine | None,
    tolerance: float | None,
    progress: Progress,
    via: Sequence[str] | None = None,
) -> Verification:
    """Inputs that are not `given` are generated. With no `engine`, the reference is the interpreter.

    With `via`, the compiled model runs through that command, and the reference still runs here.
    """
    frontend = frontend_for(source)
    if engine and engine.package not in frontend.engines:
        raise UnsupportedError(f"{engine.title} cannot run this {frontend.format} file, so try --against interpreter")
    bundle = build(source, options, progress)
    feed = complete_inputs(bundle.manifest, given)
    names = [tensor.name for tensor in bundle.manifest.outputs]
    if engine and (variables := variable_ports(source, bundle.manifest, options)):
        if stuck := [name for name in variables if name in given]:
            raise InputError(f"{engine.title} cannot be given the variable {stuck[0]!r}, so try --against interpreter")
        feed = with_fresh_variables(source, bundle.manifest, options, feed)
        names = [name for name in names if name not in variables]

    def compiled(wanted: Sequence[str]) -> Mapping[str, Array]:
        # A state pair needs its output, which a model that is cut short does not have.
        subject = bundle if wanted == names else build(source, replace(options, outputs=wanted, state=None))
        with RemoteModel(machine, subject, threads) if machine else Model(subject, threads) as model:
            return model.run(feed)

    def interpreted(wanted: Sequence[str]) -> Mapping[str, Array]:
        graph = import_model(
            source,
            options.shapes,
            options.constants,
            wanted,
            strict_math=options.strict_math,
            signature=options.signature,
        )
        return interpret(graph, feed)

    reference: Evaluator = interpreted
    if engine:
        reference = partial(_run_reference, engine, source, bundle.manifest, options, feed, threads or usable_cpus())
    if tolerance is None:
        ports = [DType(tensor.dtype.name) for tensor in (*bundle.manifest.inputs, *bundle.manifest.outputs)]
        rounded = [DType.F16] if options.weights == "float16" or options.precision == "half" else []
        tolerance = usual_tolerance([*ports, *frontend.weight_types(), *rounded])
    # Narrow types move every layer a little, so a search would blame whichever node first passes the tolerance.
    searched = None if options.weights or options.precision != "float32" else frontend
    if options.signature is not None:
        searched = None  # A frontend lists the nodes of its main function.
    with (
        RemoteMachine(via, bundle.manifest.platform) if via else nullcontext() as machine,
        blaming_samples(feed, given),
    ):
        return compare(searched, names, compiled, reference, tolerance, progress)


def usual_tolerance(dtypes: Iterable[DType]) -> float:
    """How far two right results may differ, as a share of their peak, in a model that has these types."""
    return max((_TOLERANCE_BY_TYPE.get(dtype, _TOLERANCE) for dtype in dtypes), default=_TOLERANCE)


def compare(
    searched: Frontend | None,
    names: Sequence[str],
    subject: Evaluator,
    reference: Evaluator,
    tolerance: float,
    progress: Progress,
) -> Verification:
    """The first node that differs is looked for only if a model is given to be `searched`."""

    def check(wanted: Sequence[str]) -> list[Comparison]:
        got, expected = subject(wanted), reference(wanted)
        return [_compare_arrays(name, got[name], expected[name], tolerance) for name in wanted]

    with progress.phase("compare"):
        outputs = check(names)
    if searched is None or not (wrong := [output for output in outputs if not output.matches]):
        return Verification(outputs, None, tolerance)
    with progress.phase("find the first difference"):
        nodes = searched.nodes_behind([output.name for output in wrong])
        try:
            return Verification(outputs, _bisect(nodes, wrong, check), tolerance)
        except TensorkilnError as error:
            return Verification(outputs, None, tolerance, search_failure=str(error.__cause__ or error))


def _compare_arrays(name: str, got: Array, expected: Array, tolerance: float) -> Comparison:
    error = difference([got], [expected])
    if not math.isfinite(error):
        return Comparison(name, got, expected, None, matches=False)
    matches = error <= tolerance if dtype_of(got).is_float else bool((got == expected).all())
    return Comparison(name, got, expected, error, matches)


def _bisect(
    nodes: Sequence[SourceNode], wrong: Sequence[Comparison], check: Callable[[Sequence[str]], list[Comparison]]
) -> Culprit | None:
    """Each trial keeps a single value, so all that comes before it is fused as in the whole model."""
    producers = {name: node for node in nodes for name in node.results}

    def ancestors(name: str) -> list[str]:
        read = set(producers[name].reads)
        for node in reversed(nodes):
            if not read.isdisjoint(node.results):
                read.update(node.reads)
        return [value for value in producers if value in read]

    known: dict[str, Comparison | None] = {output.name: output for output in wrong}
    suspect = next(filter(None, map(known.get, producers)), None)
    cleared: set[str] = set()
    failures = 0
    while suspect:
        node = producers[suspect.name]
        operands = [name for name in dict.fromkeys(node.reads) if name in producers]
        # A right value only suggests that its ancestors are: a Relu or a Shape can hide an error.
        # So the operands are tried in the end, cleared or not.
        candidates = [name for name in ancestors(suspect.name) if name not in cleared and name not in known]
        if not (candidates := candidates or [name for name in operands if name not in known]):
            unchecked = [name for name in operands if known[name] is None]
            return Culprit(node.name, node.operator, suspect, [*filter(None, map(known.get, operands))], unchecked)
        middle = candidates[len(candidates) // 2]
        try:
            trial = known[middle] = check([middle])[0]
        except TensorkilnError as error:  # Not every value can be an output, here or in the reference.
            failures += not isinstance(error, UnsupportedError)
            if failures > _MOST_FAILED_TRIALS:
                raise
            known[middle] = None
            continue
        if trial.matches:
            cleared.update(ancestors(middle))
        else:
            suspect = trial
    return None


def _run_reference(
    reference: ReferenceEngine,
    source: Path,
    manifest: Manifest,
    options: Options,
    feed: dict[str, Array],
    threads: int,
    wanted: Sequence[str],
) -> dict[str, Array]:
    with tempfile.TemporaryDirectory(prefix="tensorkiln-") as folder:
        path = write_for_peers(source, manifest, options, Path(folder), wanted)

        def run(engine: Engine) -> dict[str, Array]:
            with engine_process(engine, path, threads, feed) as process:
                return dict(zip(wanted, process.call("run_first").outputs, strict=True))

        first, second = reference.attempts
        with suppress(RunError):
            return run(first)
        try:
            return run(second)
        except RunError as error:
            raise RunError(f"{reference.title} cannot run the model, so try --against interpreter: {error}") from error
