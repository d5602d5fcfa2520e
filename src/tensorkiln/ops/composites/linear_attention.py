"""Linear attention: a recurrence whose state is a matrix that maps keys to values."""

from collections.abc import Sequence

from tensorkiln.core.symbolic import Size
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites.recurrent import element_at
from tensorkiln.ops.composites.shaping import unsqueeze
from tensorkiln.ops.composites.transformer import repeat_heads
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.control import Pass, loop
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.reindex import move_axis, reshape, with_shape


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

    steps = (
        by_time(queries, "queries", key_size),
        by_time(keys, "keys", key_size),
        by_time(values, "values", value_size),
    )
    decays = log_decay and by_time(ew.exp(log_decay), "decays", 1 if log_decay.shape[3] == 1 else key_size)
    rates = rate and by_time(rate, "rates", 1)

    def one_pass(time: Value, before: Sequence[Value]) -> Pass:
        (memory,), (query, key, value) = before, (element_at(x, time) for x in steps)
        if decays:
            memory = ew.multiply(memory, unsqueeze(element_at(decays, time), [3]))
        if rates:
            value = ew.multiply(ew.subtract(value, _recalled(memory, key)), element_at(rates, time))
        memory = ew.add(memory, ew.multiply(unsqueeze(key, [3]), unsqueeze(value, [2])))
        return Pass([memory], [_recalled(repeat_heads(memory, query_heads, query_heads // heads), query)])

    last, outputs = loop(state.graph, [state], one_pass, state.graph.sizes(length))
    return move_axis(outputs, 0, 2), last


def _recalled(memory: Value, key: Value) -> Value:
    """A vector times each head's matrix. As a matrix product, it would first copy the matrix into panels."""
    total = reduce(Reducer.SUM, ew.multiply(memory, unsqueeze(key, [3])), [2])
    return reshape(total, (*memory.shape[:2], memory.shape[3]))
