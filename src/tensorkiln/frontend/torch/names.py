"""The names of a program's nodes, and of its inputs and outputs, from the Python structures that hold those."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import fx
from torch.export import ExportedProgram
from torch.utils._pytree import TreeSpec

ORIGIN = "tensorkiln_origin"
"""In a node's `meta`, where the decomposition was not PyTorch's."""

Path = tuple[str | int, ...]


def input_names(program: ExportedProgram) -> list[str]:
    """One for each of the user's inputs, flattened. Those inside an argument are `argument_key`."""
    signature = program.module_call_graph[0].signature
    assert signature
    positional, keywords = signature.in_spec.children()
    arguments = [*(signature.forward_arg_names or ())][: positional.num_children]
    arguments += [f"input_{number}" for number in range(len(arguments), positional.num_children)]
    named = zip(arguments, positional.children(), strict=True)
    paths = [*((name, *path) for name, spec in named for path in _paths(spec)), *_paths(keywords)]
    return distinct("_".join(map(str, path)) for path in paths)


def output_names(spec: TreeSpec) -> list[str]:
    """`output` for a lone tensor, `output_0` and so on for a tuple, and the keys or fields of anything else."""
    paths = (path if path and isinstance(path[0], str) else ("output", *path) for path in _paths(spec))
    return distinct("_".join(map(str, path)) for path in paths)


def origin(node: fx.Node) -> str:
    """The name, in the user's program, of the node that this one was decomposed from."""
    if ORIGIN in node.meta:
        return str(node.meta[ORIGIN])
    sources = node.meta.get("from_node")
    return str(sources[0].name) if sources and node.op == "call_function" else node.name


def distinct(names: Iterable[str]) -> list[str]:
    taken: dict[str, None] = {}
    for name in names:
        candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        taken[next(each for each in candidates if each and each not in taken)] = None
    return list(taken)


def _paths(spec: TreeSpec) -> Iterator[Path]:
    if spec.is_leaf():
        yield ()
    for key, child in zip(_keys(spec), spec.children(), strict=True):
        yield from ((key, *path) for path in _paths(child))


def _keys(spec: TreeSpec) -> Sequence[str | int]:
    # A named tuple's context is its class, a dict's is its keys, and a dataclass's starts with a list of its fields.
    keys: Any = getattr(spec.context, "_fields", spec.context)
    keys = keys[0] if isinstance(keys, list) and keys and isinstance(keys[0], list) else keys
    are_keys = isinstance(keys, list | tuple) and len(keys) == spec.num_children
    return list(keys) if are_keys and all(isinstance(key, str | int) for key in keys) else range(spec.num_children)
