"""Finds a kernel's loops, and lays out its basic blocks so that the lanes of a warp meet again.

Of lanes that have parted, the machine runs those that are earliest in the code. They rejoin the others at the first
chance if each block comes after those that lead to it, and each loop before its exits. NVRTC's order is not so.
"""

from .program import Instruction, Kind


class Block:
    """It ends by going to its one successor, or by a branch to the first of two if `condition` holds, or by an exit."""

    def __init__(self):
        self.code, self.successors, self.condition = [], [], None


def lay_out(entry):
    order, back_edges = _depth_first(entry)
    rank = {block: number for number, block in enumerate(order)}
    headers = {block: [] for block in order}
    for header, body in _loops(order, rank, back_edges).items():
        for block in body:
            headers[block].append(rank[header])
    order.sort(key=lambda block: (*sorted(headers[block]), rank[block]))

    code, starts = [], {}
    for block, following in zip(order, [*order[1:], None], strict=True):
        starts[block], depth = len(code), len(headers[block])
        code += [each._replace(loop_depth=depth) for each in block.code] if depth else block.code
        if block.condition is not None:
            code.append(Instruction(Kind.BRANCH, 0, (block.condition,), offset=block.successors[0]))
        if not block.successors:
            code.append(Instruction(Kind.EXIT, 0))
        elif block.successors[-1] is not following:
            code.append(Instruction(Kind.JUMP, 0, offset=block.successors[-1]))
    return [each._replace(offset=starts[each.offset]) if isinstance(each.offset, Block) else each for each in code]


def _depth_first(entry):
    """The reachable blocks in reverse postorder, and the edges that close a cycle."""
    finished, back_edges, seen, path = [], [], {entry}, {entry: iter(entry.successors)}
    while path:
        block = next(reversed(path))
        successor = next(path[block], None)
        if successor is None:
            finished.append(path.popitem()[0])
        elif successor in path:
            back_edges.append((block, successor))
        elif successor not in seen:
            seen.add(successor)
            path[successor] = iter(successor.successors)
    return finished[::-1], back_edges


def _loops(order, rank, back_edges):
    predecessors, bodies = {block: [] for block in order}, {}
    for block in order:
        for successor in block.successors:
            predecessors[successor].append(block)
    for latch, header in back_edges:
        body, pending = bodies.setdefault(header, {header}), [latch]
        while pending:
            if (block := pending.pop()) not in body and rank[block] > rank[header]:
                body.add(block)
                pending += predecessors[block]
    return bodies
