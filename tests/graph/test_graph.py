"""What holds by construction in a graph: folding, sharing, and the removal of what is unused."""

import numpy as np
import pytest

from tensorkiln.core.dtypes import F32
from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import symbol
from tensorkiln.graph.graph import Graph
from tensorkiln.graph.printer import format_graph
from tensorkiln.graph.rewrite import Declined, NearMiss, rewrite
from tensorkiln.graph.types import TensorType
from tensorkiln.graph.verify import verify
from tensorkiln.ops.primitives.elementwise import absolute, add, multiply, negate
from tensorkiln.ops.primitives.reindex import broadcast_to, reshape, transpose

N = symbol("n", 0, 100, 8)


@pytest.fixture
def graph():
    return Graph()


@pytest.fixture
def x(graph):
    return graph.add_input("x", TensorType(F32, (N, 6)))


def test_equal_nodes_are_one_and_the_sign_of_zero_counts(x):
    assert add(x, 0.0) is add(x, 0.0)
    assert add(x, 0.0) is not add(x, -0.0)


def test_constants_fold_unless_they_would_grow_large(graph):
    pair = add(graph.constant([1, 2], F32), 1)
    assert pair.data.tolist() == [2, 3]
    assert broadcast_to(pair, (1 << 20, 2)).data is None


def test_a_transposed_weight_is_a_view(graph):
    weight = np.arange(6000, dtype=np.float32).reshape(60, 100)
    folded = transpose(reshape(graph.constant(weight), (6, 10, 100)), (2, 0, 1)).data
    assert np.shares_memory(folded, weight)
    np.testing.assert_array_equal(folded, weight.reshape(6, 10, 100).transpose(2, 0, 1))


def test_arithmetic_on_shapes_stays_symbolic(graph, x):
    assert multiply(graph.sizes(x.shape), 2).known_sizes.tolist() == [2 * N, 12]


def test_index_maps_that_cancel_leave_nothing(x):
    assert transpose(transpose(x, (1, 0)), (1, 0)) is x
    assert reshape(reshape(x, (N, 2, 3)), (N, 6)) is x


def test_a_requirement_is_proved_refuted_or_kept(graph):
    graph.require(100 - N, "proved")
    graph.require(N - 3, "kept")
    with pytest.raises(ModelError, match="refuted"):
        graph.require(N - 101, "refuted")
    assert list(graph.requirements.values()) == ["kept"]


def test_replacing_merges_the_users_that_become_equal(graph, x):
    twice_negated = negate(negate(x))
    graph.add_output("y", add(absolute(twice_negated), absolute(x)))
    graph.replace(twice_negated, x)
    verify(graph)
    assert [value.op.name for value in graph.order()] == ["input", "absolute", "add"]
    assert not twice_negated.is_live


def test_rewriting_runs_to_a_fixed_point_and_reports_near_misses(graph, x):
    def cancel_negations(value):
        if value.op is not negate:
            return None
        (inner,) = value.operands
        return inner.operands[0] if inner.op is negate else Declined("it stands alone")

    with graph.deriving_from(["last"]):
        graph.add_output("y", negate(absolute(negate(negate(negate(negate(x)))))))
    assert rewrite(graph, [cancel_negations]) == [NearMiss("cancel_negations", ("last",), "it stands alone")]
    verify(graph)
    assert format_graph(graph).splitlines() == [
        "%0: f32[n, 6] = input<port=x>",
        "%1: f32[n, 6] = absolute(%0)  # 'last'",
        "%2: f32[n, 6] = negate(%1)  # 'last'",
        "output 'y' = %2",
    ]


def test_an_output_that_is_replaced_leaves_the_graph():
    graph = Graph()
    x = graph.add_input("x", TensorType(F32, (2,)))
    graph.add_output("y", add(x, 1))
    graph.prune()
    graph.set_output("y", add(x, 2))
    graph.prune()
    verify(graph)
    assert [*x.users] == [graph.outputs["y"]]
