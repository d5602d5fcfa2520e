"""Graphs as text."""

from tensorkiln.graph.graph import Graph, Value


def value_names(graph: Graph) -> dict[Value, str]:
    return {value: f"%{number}" for number, value in enumerate(dict.fromkeys([*graph.inputs.values(), *graph.order()]))}


def format_value(value: Value, names: dict[Value, str]) -> str:
    operands = f"({', '.join(names[operand] for operand in value.operands)})" if value.operands else ""
    source = f"  # {', '.join(map(ascii, value.origins))}" if value.origins and value.operands else ""
    return f"{names[value]}: {value.type} = {value.op}{operands}{source}"


def format_graph(graph: Graph) -> str:
    names = value_names(graph)
    lines = [f"require {margin} >= 0" for margin in graph.requirements]
    for value in names:
        lines.append(format_value(value, names))
        lines += [f"  | {line}" for body in value.op.bodies for line in (*format_graph(body).splitlines(), "")]
    lines += [f"size {unknown} from {names[value]}" for unknown, value in graph.definitions.items()]
    lines += [f"check {names[value]}" for value, _ in graph.checks]
    lines += [f"output {name!a} = {names[value]}" for name, value in graph.outputs.items()]
    return "\n".join(lines) + "\n"
