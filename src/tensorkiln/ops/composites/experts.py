"""A mixture of experts, with work in proportion to the experts that the tokens chose.

The tokens are copied into blocks of equally many rows, each block for one expert. A layer of all the experts is then
one batched matrix product, whose right operand picks a matrix for each block. So neither the graph nor the code grows
with the number of experts, and an expert that no token chose is never read.
"""

from collections.abc import Callable

from tensorkiln.core.dtypes import I64
from tensorkiln.core.symbolic import Size, maximum, minimum
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites.grids import full, positions
from tensorkiln.ops.composites.indexing import pick
from tensorkiln.ops.composites.shaping import unsqueeze
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.matmul import matmul
from tensorkiln.ops.primitives.movement import Gather
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.reindex import broadcast_to, reshape, slice_axis
from tensorkiln.ops.primitives.scan import scan
from tensorkiln.ops.primitives.scatter import put

_FEWEST_ROWS, _MOST_ROWS = 6, 48
"""Of a block. A product of fewer rows only waits for its weights, and one of more runs no faster for each row."""


def mix_experts(
    tokens: Value, chosen: Value, shares: Value, experts: Size, network: Callable[[Value, Value], Value]
) -> Value:
    """For each row of `tokens`, the sum of its chosen experts' results, each times its share.

    `chosen` and `shares` are `[tokens, choices]`, and no token chooses an expert twice. `network` gets the blocks, as
    `[blocks, rows, width]`, and the expert of each.
    """
    graph, (count, choices) = tokens.graph, chosen.shape
    # An expert's last block is half empty on average, so a block is half of its average load.
    rows = minimum(maximum(count, 1), minimum(maximum(count * choices // (2 * experts), _FEWEST_ROWS), _MOST_ROWS))
    places, expert_of_block = _assigned_to_blocks(chosen, experts, rows)
    blocks = expert_of_block.shape[0]

    # The rows that are left over repeat the first token, and nothing reads their results.
    own = reshape(broadcast_to(positions(graph, count, 0, 2), chosen.shape), (count * choices,))
    token_of_row = put(full(graph.constant(0, I64), (blocks * rows,)), reshape(places, own.shape), own, 0)
    results = network(pick(tokens, [reshape(token_of_row, (blocks, rows))]), expert_of_block)

    width = results.shape[2]
    weighted = ew.multiply(pick(reshape(results, (blocks * rows, width)), [places]), unsqueeze(shares, [2]))
    return reshape(reduce(Reducer.SUM, weighted, [1]), (count, width))


def _assigned_to_blocks(chosen: Value, experts: Size, rows: Size) -> tuple[Value, Value]:
    """The row of each choice, counted through all the blocks, and the expert of each block. It is a counting sort."""
    graph, (count, choices) = chosen.graph, chosen.shape
    if count == 1:
        return positions(graph, choices, 1, 2), reshape(chosen, (choices,))
    matches = ew.equal(unsqueeze(chosen, [0]), positions(graph, experts, 0, 3))
    takes = reshape(reduce(Reducer.SUM, ew.cast(matches, I64), [2]), (experts, count))
    loads = reshape(reduce(Reducer.SUM, takes, [1]), (experts,))
    own_blocks = ew.divide(ew.add(loads, graph.sizes(rows - 1)), graph.sizes(rows))
    ends = scan(Reducer.SUM, own_blocks, 0)

    first_rows = ew.multiply(ew.subtract(ends, own_blocks), graph.sizes(rows))
    earlier = scan(Reducer.SUM, takes, 1, exclusive=True)
    places = ew.add(pick(first_rows, [chosen]), pick(earlier, [chosen, positions(graph, count, 0, 2)]))

    most = minimum(count * choices, count * choices // rows + experts)
    blocks = graph.measure(reshape(slice_axis(ends, 0, experts - 1, 1), ()), "blocks", most)
    are_past = ew.less_equal(unsqueeze(ends, [0]), positions(graph, blocks, 0, 2))
    return places, reshape(reduce(Reducer.SUM, ew.cast(are_past, I64), [1]), (blocks,))


def expert_layer(blocks: Value, expert_of_block: Value, weights: Value, bias: Value | None) -> Value:
    """`weights` are `[experts, inputs, outputs]`, and `bias` is `[experts, outputs]`."""
    y = matmul(blocks, blocks.graph.add(Gather(0), weights, expert_of_block))
    return ew.add(y, unsqueeze(pick(bias, [expert_of_block]), [1])) if bias else y
