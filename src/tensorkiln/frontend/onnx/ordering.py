"""Which nodes of an ONNX graph are needed, and in what order. The file's own order is not relied on."""

from collections.abc import Container, Iterable, Sequence

from tensorkiln.core.errors import DamagedModelError
from tensorkiln.frontend.onnx.proto import pb


def node_name(node: pb.NodeProto) -> str:
    """A node without a name goes by that of its result."""
    return str(node.name or next(filter(None, node.output), node.op_type))


def describe(node: pb.NodeProto) -> str:
    return f"{node.op_type} {node_name(node)!r}"


def stored_tensors(graph: pb.GraphProto) -> dict[str, pb.TensorProto | pb.SparseTensorProto]:
    return {**{t.name: t for t in graph.initializer}, **{t.values.name: t for t in graph.sparse_initializer}}


def names_read(node: pb.NodeProto) -> list[str]:
    """Its inputs, and what its subgraphs take from the scopes around them."""
    names = [name for name in node.input if name]
    for attribute in node.attribute:
        if attribute.type == pb.AttributeProto.GRAPH:
            body = attribute.g
            own = {*stored_tensors(body), *(v.name for v in body.input), *(n for i in body.node for n in i.output)}
            used = [*(name for inner in body.node for name in names_read(inner)), *(v.name for v in body.output)]
            names += [name for name in used if name not in own]
    return names


def needed_nodes(nodes: Iterable[pb.NodeProto], wanted: Sequence[str], given: Container[str]) -> list[pb.NodeProto]:
    """The nodes behind the wanted values, each after those that it reads. `given` values need no node."""
    listed = list(nodes)
    producers: dict[str, int] = {}
    for number, node in enumerate(listed):
        for name in filter(None, node.output):
            if producers.setdefault(name, number) != number:
                raise DamagedModelError(
                    f"both {describe(listed[producers[name]])} and {describe(node)} compute {name!r}"
                )

    def producers_of(names: Sequence[str], reader: pb.NodeProto | None) -> list[tuple[int, bool]]:
        for name in names:
            if name not in producers and name not in given:
                raise DamagedModelError(
                    f"{describe(reader) if reader else 'an output'} needs {name!r}, which nothing computes"
                )
        return [(producers[name], False) for name in reversed(names) if name in producers]

    entered: set[int] = set()
    done: dict[int, pb.NodeProto] = {}
    stack = producers_of(wanted, None)
    while stack:
        number, expanded = stack.pop()
        node = listed[number]
        if expanded:
            done[number] = node
        elif number not in entered:
            entered.add(number)
            stack += [(number, True), *producers_of(names_read(node), node)]
        elif number not in done:
            raise DamagedModelError(f"the graph has a cycle through {describe(node)}")
    return list(done.values())
