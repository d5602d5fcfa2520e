"""Linear attention: a recurrence whose state is a matrix that maps keys to values."""

from collections.abc import Sequence

from tensorkiln.core.symbolic import Size
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites.recurrent import element_at
from tensorkiln.ops.composites.shaping import unsqueeze
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.control import Pass, loop
from tensorkiln.ops.primitives.movement import concat
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.reindex import move_axis, reshape, slice_axis, with_shape


def linear_attention(
    queries: Value, keys: Value, values: Value, state: Value, log_decay: Value | None, rate: Value | None
) -> tuple[Value, Value]:
    """What each query reads from the state once its own token is in it, and the last state.

    The state is `[batch, heads, key size, value size]`, and the others are `[batch, heads, length, size]`. The queries
    may have several heads for each of the state's. Before a token is added the state decays, as a whole or by rows.
    With a `rate`, the delta rule adds that share of what the state gets wrong about the value, and not the value.
    """
    (batch, heads, key_size, value_size), (_, query_heads, length, _) = state.shape, queries.shape
    state.graph.require_equal(query_heads % heads, 0, f"{query_heads} heads of queries cannot share {heads} states")

    def by_time(x: Value, name: str, size: Size) -> Value:
        return move_axis(with_shape(x, (batch, x.shape[1], length, size), f"the {name} do not fit the queries"), 2, 0)

    group = query_heads // heads
    queries = reshape(by_time(queries, "queries", key_size), (length, batch, heads, group, key_size))
    keys, values = unsqueeze(by_time(keys, "keys", key_size), [3]), by_time(values, "values", value_size)
    decays = log_decay and by_time(ew.exp(log_decay), "decays", 1 if log_decay.shape[3] == 1 else key_size)
    rates = rate and unsqueeze(by_time(rate, "rates", 1), [3])
    # A query's answer is what it reads from the decayed state, plus a share of what its own token adds. So the state
    # is read once for the queries and the key together, and once more to be written.
    probes = concat([queries, keys], 3) if rates else queries
    probes = ew.multiply(probes, unsqueeze(decays, [3])) if decays else probes
    shares = reduce(Reducer.SUM, ew.multiply(queries, keys), [4])

    def one_pass(time: Value, before: Sequence[Value]) -> Pass:
        (memory,), recalled = before, _recalled(before[0], element_at(probes, time))
        added = unsqueeze(element_at(values, time), [2])
        if rates:
            added = ew.multiply(ew.subtract(added, slice_axis(recalled, 2, group, 1)), element_at(rates, time))
        answers = ew.add(slice_axis(recalled, 2, 0, group), ew.multiply(element_at(shares, time), added))
        if decays:
            memory = ew.multiply(memory, unsqueeze(element_at(decays, time), [3]))
        return Pass([ew.add(memory, ew.multiply(move_axis(element_at(keys, time), 3, 2), added))], [answers])

    last, outputs = loop(state.graph, [state], one_pass, state.graph.sizes(length))
    return move_axis(reshape(outputs, (length, batch, query_heads, value_size)), 0, 2), last


def _recalled(memory: Value, probes: Value) -> Value:
    """A few rows times each head's matrix. As a matrix product, it would first copy the matrix into panels."""
    total = reduce(Reducer.SUM, ew.multiply(unsqueeze(memory, [2]), unsqueeze(probes, [4])), [3])
    return reshape(total, (*probes.shape[:3], memory.shape[3]))
