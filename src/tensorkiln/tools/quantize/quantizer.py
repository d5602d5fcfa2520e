"""The whole job: calibrate, quantise, measure, and give layers back to float until the error is small enough."""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice

import numpy as np
import onnx
from onnx import helper

from tensorkiln import __version__
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import build
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.progress import Progress
from tensorkiln.frontend.onnx.ordering import node_name
from tensorkiln.frontend.source import Source, import_model
from tensorkiln.runtime.model import Model
from tensorkiln.tools.quantize import emit
from tensorkiln.tools.quantize.census import WeightedNode, weighted_nodes
from tensorkiln.tools.quantize.measure import Error, calibrate, counted, errors_between
from tensorkiln.tools.quantize.plain import CANNOT_UPGRADE, PER_CHANNEL_OPSET, plain_model
from tensorkiln.tools.quantize.ranges import Method
from tensorkiln.tools.quantize.samples import Samples
from tensorkiln.tools.quantize.source import FloatModel
from tensorkiln.tools.quantize.steps import Step, find_steps, place

_RANKING_RUNS = 8
"""Each costs a run for every layer. They only set the order, and the error is then measured on all the samples."""
_UPGRADE_TOLERANCE = 1e-3


@dataclass(frozen=True)
class LayerReport:
    node: str
    operator: str
    value: str
    quantized: bool
    error: float | None
    """That of its result in the quantised model, with all that earlier layers add. None inside a branch or a loop."""
    sensitivity: float | None
    """The outputs' error if this layer alone is quantised. It is measured only to meet a limit."""
    reason: str | None
    """Why it stays in float."""


@dataclass(frozen=True)
class Quantization:
    model: onnx.ModelProto
    layers: list[LayerReport]
    outputs: dict[str, float]
    """The error of each."""


def quantize(
    original: Source, source: FloatModel, samples: Samples, method: Method, max_error: float | None, progress: Progress
) -> Quantization:
    """`source` is what `read_float_model` made of `original`."""
    with progress.phase("compile"):
        # The import checks every node, so all that follows can rely on their operands and attributes.
        output_ranks = {name: v.rank for name, v in import_model(original, samples.shapes).outputs.items()}
        job = _Job(plain_model(source, samples.shapes), samples, progress)
    with job.reference:
        if source.opset < PER_CHANNEL_OPSET:
            job.check_upgrade(original)
        job.calibrate(method)

        @cache
        def errors_with(in_float: frozenset[Step]) -> dict[str, float]:
            return job.measure(in_float)

        def suffices(in_float: Collection[Step]) -> bool:
            return max_error is None or all(errors_with(frozenset(in_float))[n] <= max_error for n in source.outputs)

        in_float, sensitivities = [], {}
        if not suffices(()):
            sensitivities = job.sensitivities()
            ranked = sorted(sensitivities, key=sensitivities.__getitem__, reverse=True)
            # More float layers need not always err less, but a count that bisection returns has been tried, or is all.
            in_float = ranked[: bisect_left(range(len(ranked)), True, 1, key=lambda count: suffices(ranked[:count]))]
        errors = errors_with(frozenset(in_float))

    model = job.model_with(in_float)
    _complete_interface(
        model, {name: len(shape) for name, shape in samples.shapes.items()} | output_ranks, job.reference
    )

    def report(each: WeightedNode) -> LayerReport:
        step = job.step_of(each)
        value = step.results[0] if step else each.result
        reason = each.obstacle if step is None else "the error would exceed the limit" if step in in_float else None
        error, alone = None if each.is_nested else errors[value], sensitivities.get(step) if step else None
        return LayerReport(node_name(each.node), each.node.op_type, value, reason is None, error, alone, reason)

    return Quantization(model, [*map(report, job.weighted)], {name: errors[name] for name in source.outputs})


class _Job:
    def __init__(self, source: FloatModel, samples: Samples, progress: Progress) -> None:
        self._source, self._samples, self._progress = source, samples, progress
        self._steps = find_steps(source)
        self.layers = [step for step in self._steps if step.layer]
        self._by_result = {step.node.output[0]: step for step in self.layers}
        self.weighted = weighted_nodes(source, (step.layer for step in self.layers if step.layer))
        if not self.layers:
            wanted = "no Conv, ConvTranspose, Gemm or MatMul with constant float32 weights, outside any branch or loop"
            has_halves = any(array.dtype == np.float16 for array in source.constants.values())
            advice = "; its weights are float16, so start from the float32 model" * has_halves
            raise ModelError(f"the model has nothing to quantise: {wanted}{advice}")
        # With fewer integer layers, no other value is ever in 8 bits.
        fullest = place(self._steps, source.outputs)
        integer = [step for step in self._steps if step in fullest.integer]
        touched = (name for step in integer for name in step.operands + step.results * (step in fullest.rounded))
        self._in_bytes = list(dict.fromkeys(touched))
        others = (each.result for each in self.weighted if not (each.is_nested or self.step_of(each)))
        self._reported = [*(step.results[0] for step in self.layers), *others, *source.outputs]
        # Nothing is folded in the reference, so the errors take in all that is done to the model.
        unfolded = source.assemble(source.nodes, source.constants, source.outputs)
        self.reference = self._compile(unfolded, self._in_bytes + self._reported)

    def step_of(self, weighted: WeightedNode) -> Step | None:
        """If it can be quantised."""
        return None if weighted.is_nested else self._by_result.get(weighted.result)

    def _compile(self, model: Source, outputs: Sequence[str]) -> Model:
        return Model(build(model, Options(shapes=self._samples.shapes, outputs=outputs, name="model")))

    def check_upgrade(self, original: Source) -> None:
        with self._progress.phase("check the new opset"), self._compile(original, self._source.outputs) as model:
            errors = errors_between(model, self.reference, islice(self._samples, 1))
        if max(errors.values()) > _UPGRADE_TOLERANCE:
            raise UnsupportedError(f"{CANNOT_UPGRADE}: the converted model gives other results")

    def calibrate(self, method: Method) -> None:
        with self._progress.phase("calibrate"):
            feeds = counted(self._samples, "calibrate", self._progress)
            self._calibration = calibrate(self.reference, feeds, self._in_bytes, self.layers, method)

    def model_with(self, in_float: Collection[Step]) -> onnx.ModelProto:
        placement = place(self._steps, self._source.outputs, in_float)
        return emit.quantized_model(self._source, self._steps, placement, self._calibration)

    def measure(self, in_float: Collection[Step]) -> dict[str, float]:
        phase = f"measure with {len(in_float)} in float" if in_float else "measure"
        with self._progress.phase(phase), self._compile(self.model_with(in_float), self._reported) as model:
            return errors_between(model, self.reference, counted(self._samples, phase, self._progress))

    def sensitivities(self) -> dict[Step, float]:
        """One compile serves every layer, as an input picks the one to quantise."""
        phase, outputs = "rank the layers", self._source.outputs
        errors = {step: {name: Error() for name in outputs} for step in self.layers}
        runs = range(0, len(self._samples), -(-len(self._samples) // _RANKING_RUNS))
        switched = emit.switched_model(self._source, self._steps, self._calibration)
        switch = switched.graph.input[-1].name
        with self._progress.phase(phase), self._compile(switched, outputs) as model:
            for done, feed in enumerate(islice(self._samples, 0, None, runs.step), 1):
                expected = model.run(feed | {switch: np.int64(-1)})
                for number, step in enumerate(self.layers):
                    for name, got in model.run(feed | {switch: np.int64(number)}).items():
                        errors[step][name].add(got, expected[name])
                self._progress.report(phase, done, len(runs))
        return {step: max(error.share for error in own.values()) for step, own in errors.items()}


def _complete_interface(model: onnx.ModelProto, ranks: dict[str, int], reference: Model) -> None:
    """ONNX's checker wants a type and a rank for each input and output, which some exporters leave out."""
    model.producer_name, model.producer_version = "tensorkiln", __version__
    dtypes = {tensor.name: tensor.dtype for tensor in (*reference.inputs, *reference.outputs)}
    for value in (*model.graph.input, *model.graph.output):
        if not value.type.tensor_type.HasField("shape"):
            code = helper.np_dtype_to_tensor_dtype(dtypes[value.name])
            value.type.CopyFrom(helper.make_tensor_type_proto(code, [None] * ranks[value.name]))
