"""If, Loop, Scan and SequenceMap."""

from collections.abc import Sequence

from tensorkiln.core.dtypes import BOOL
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.frontend.onnx.registry import Ints, Node, Subgraph, translates
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.ops.composites.recurrent import element_at, reversed_in_time
from tensorkiln.ops.composites.sequence_flow import Carried, Passage, branch, tensors_only
from tensorkiln.ops.composites.sequences import Listed, TensorSequence
from tensorkiln.ops.primitives import control
from tensorkiln.ops.primitives.control import Pass
from tensorkiln.ops.primitives.primitive import normalize_axis
from tensorkiln.ops.primitives.reindex import move_axis


@translates("If")
def if_(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> Sequence[Carried]:
    return branch(condition, lambda graph: then_branch(graph, ()), lambda graph: else_branch(graph, ()))


@translates("Loop", limits="Ranks must not change. As in ONNX Runtime, the body's condition always counts.")
def loop(
    trip_count: Value | None = None, condition: Value | None = None, *state: Carried, node: Node, body: Subgraph
) -> Sequence[Carried]:
    limits = (x.scalar for x in (trip_count, condition) if x)
    # The body of a loop over an empty list reads items that are not there. Only a collection needs it, for its type.
    if node.outputs <= len(state) and any(limit is not None and limit <= 0 for limit in limits):
        return state
    passage = Passage(node.graph)

    def one_pass(number: Value, before: Sequence[Value]) -> Pass:
        graph = number.graph
        # A pass only runs while the condition holds.
        first, *results = body(graph, (number, graph.constant(True, BOOL), *passage.from_tensors(graph, before)))
        goes_on, *collected = tensors_only([first, *results[len(state) :]], "a loop's condition and collections")
        return Pass(passage.as_tensors(graph, results[: len(state)]), collected, goes_on)

    return passage.settle(
        lambda: control.loop(node.graph, passage.as_tensors(node.graph, state), one_pass, trip_count, condition)
    )


@translates("SequenceMap", 17)
def sequence_map(
    first: TensorSequence, *others: Value | TensorSequence, node: Node, body: Subgraph
) -> Sequence[Carried]:
    for other in others:
        if isinstance(other, TensorSequence):
            node.graph.require_equal(other.length, first.length, "the sequences must have one length")

    def extended(number: Value, mapped: Sequence[Carried]) -> list[Carried]:
        graph = number.graph
        items = [graph.adopt(x) if isinstance(x, Value) else x.adopted_by(graph).at(number) for x in (first, *others)]
        results = tensors_only(body(graph, items), "its body's results")
        if len(results) != node.outputs:
            raise ModelError(f"its body must have {node.outputs} outputs, not {len(results)}")
        sequences = (each for each in mapped if isinstance(each, TensorSequence))
        return [each.spliced(None, 0, [x]) for each, x in zip(sequences, results, strict=True)]

    def one_pass(graph: Graph, inputs: Sequence[Carried]) -> list[Carried]:
        number, goes_on, *mapped = inputs
        assert isinstance(number, Value)
        return [goes_on, *extended(number, mapped)]

    mapped: Sequence[Carried] = [Listed(node.graph, ())] * node.outputs
    if not isinstance(first, Listed):
        return loop(node.graph.sizes(first.length), None, *mapped, node=node, body=one_pass)
    # The items of a list keep their own shapes, and may even differ in rank.
    for number in range(first.length):
        mapped = extended(node.graph.sizes(number), mapped)
    return mapped


@translates("Scan", 9)
def scan(
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> Sequence[Value]:
    if not 0 < num_scan_inputs <= len(inputs):
        raise ModelError(f"it cannot scan {num_scan_inputs} of {len(inputs)} inputs")
    graph, state = inputs[0].graph, inputs[:-num_scan_inputs]
    sequences = []
    for n, x in enumerate(inputs[-num_scan_inputs:]):
        x = move_axis(x, normalize_axis(_setting(scan_input_axes, n), x.rank), 0)
        sequences.append(reversed_in_time(x) if _setting(scan_input_directions, n) else x)
        graph.require_equal(x.shape[0], sequences[0].shape[0], "the scanned inputs must have one length")

    def one_pass(number: Value, before: Sequence[Value]) -> Pass:
        results = tensors_only(
            body(number.graph, (*before, *(element_at(x, number) for x in sequences))), "its results"
        )
        return Pass(results[: len(state)], results[len(state) :])

    results = control.loop(graph, state, one_pass, graph.sizes(sequences[0].shape[0]))
    for n, x in enumerate(results[len(state) :]):
        x = reversed_in_time(x) if _setting(scan_output_directions, n) else x
        results[len(state) + n] = move_axis(x, 0, normalize_axis(_setting(scan_output_axes, n), x.rank))
    return results


@translates("Scan", 8, "Opset 8's sequence_lens is not implemented.")
def batched_scan(
    lengths: Value | None = None, *inputs: Value, body: Subgraph, num_scan_inputs: int, directions: Ints = ()
) -> Sequence[Value]:
    if lengths:
        raise UnsupportedError("sequence_lens is not implemented")

    def one_sample(number: Value, _: Sequence[Value]) -> Pass:
        own = (element_at(x, number) for x in inputs)
        return Pass((), scan(*own, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions))

    graph = inputs[0].graph
    for x in inputs:
        graph.require_equal(x.shape[0], inputs[0].shape[0], "the inputs must have one batch size")
    return control.loop(graph, (), one_sample, graph.sizes(inputs[0].shape[0]))


def _setting(settings: Ints, number: int) -> int:
    return settings[number] if settings else 0
