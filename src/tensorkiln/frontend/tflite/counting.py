"""Recognises a While that only counts, so that its number of passes is known before it starts."""

from tensorkiln.frontend.tflite.model import Operator, Subgraph, Tensor


def counter_bounds(condition: Subgraph, body: Subgraph) -> list[tuple[int, Tensor]] | None:
    """If the condition says only that counters are below bounds that do not change: each one's place, and its bound.

    A counter is a value of the loop to which the body adds one. A bound is a tensor of the condition.
    """
    tests, steps = _producers(condition), _producers(body)
    fixed = {own for own, old, new in zip(condition.inputs, body.inputs, body.outputs, strict=True) if old is new}
    bounds, pending = [], list(condition.outputs)
    while pending:
        match tests.pop(pending.pop(), None):
            case Operator(kind="LOGICAL_AND", inputs=(Tensor() as first, Tensor() as second)):
                pending += [first, second]
            case Operator(kind="LESS", inputs=(Tensor() as counter, Tensor() as bound)) if counter in condition.inputs:
                place = condition.inputs.index(counter)
                if not (
                    (bound.read or bound in fixed) and _adds_one(steps.get(body.outputs[place]), body.inputs[place])
                ):
                    return None
                bounds.append((place, bound))
            case _:
                return None
    return bounds


def _producers(subgraph: Subgraph) -> dict[Tensor, Operator]:
    return {tensor: operator for operator in subgraph.operators for tensor in operator.outputs}


def _adds_one(operator: Operator | None, counter: Tensor) -> bool:
    if not (
        operator and operator.kind == "ADD" and counter.type_name in ("int32", "int64") and counter in operator.inputs
    ):
        return False
    is_plain = operator.options.get("fused_activation_function", "NONE") == "NONE"
    return is_plain and any(step.read and step.read().ravel().tolist() == [1] for step in operator.reads)
