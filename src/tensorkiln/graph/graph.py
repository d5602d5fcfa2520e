"""The tensor graph.

Each node is the one value that it computes. Three optimisations hold by construction: adding a
node folds it if its operands are known, equal nodes are one node, and a replaced node takes with
it whatever only it used.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from tensorkiln.core.dim import LARGEST_DIMENSION
from tensorkiln.core.dtypes import BOOL, I32, I64, Array, DType
from tensorkiln.core.errors import ModelError
from tensorkiln.core.indexing import is_static, static_shape
from tensorkiln.core.mapped import Spill, release
from tensorkiln.core.symbolic import Shape, Size, Symbol, at_most, highest, sorted_symbols, symbol, typical
from tensorkiln.core.traversal import postorder
from tensorkiln.graph.leaves import Constant, Input, KnownSizes, Results
from tensorkiln.graph.types import Dimensions, Op, TensorType

FOLD_LIMIT_BYTES = 1 << 20
"""A constant is folded if it is below this size, or at most four times as large as its operands."""
_LONGEST_SIZE_LIST = 64
_TYPICAL_UNKNOWN = 256
_MOST_ORIGINS = 256
"""A node that absorbs thousands, one by one, would otherwise copy a longer list of their names each time."""


class Value:
    def __init__(self, graph: Graph, op: Op, operands: tuple[Value, ...], type: TensorType) -> None:
        self.graph, self.op, self.operands, self.type = graph, op, operands, type
        self.users: dict[Value, None] = {}
        self.origins: tuple[str, ...] = graph.origins
        """The names of the source model's nodes that this stands for."""
        self.largest: Size | None = None
        """If its maker knows that its elements are integers from 0 to this."""
        self.is_live = True

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """Those that its shape and its attributes are written with."""
        return sorted_symbols((*self.shape, *self.op.sizes))

    @property
    def data(self) -> Array | None:
        """The elements, if this is a constant."""
        return self.op.data if isinstance(self.op, Constant) else None

    @property
    def scalar(self) -> float | None:
        """The only element, if this is a constant that has one."""
        return self.op.data.item() if isinstance(self.op, Constant) and self.op.data.size == 1 else None

    @property
    def known_sizes(self) -> Array | None:
        """The elements as an object array of `Size`s, if they are few, whole and known at compile time. True is 1."""
        if isinstance(self.op, KnownSizes):
            return np.array(self.op.elements, object).reshape(static_shape(self.shape))
        if self.data is None or self.dtype.is_float or self.data.size > _LONGEST_SIZE_LIST:
            return None
        return (self.data.astype(np.int64) if self.dtype == BOOL else self.data).astype(object)

    def __repr__(self) -> str:
        return f"{self.op}: {self.type}"


@dataclass(frozen=True)
class _Check:
    message: str


class Graph:
    def __init__(self, parent: Graph | None = None, strict_math: bool = False) -> None:
        """A graph with a parent is the body of a branch or a loop, and may use its parent's symbols."""
        self.parent = parent
        self.inputs: dict[str, Value] = {}
        self.captures: dict[Value, Value] = {}
        """The parent's values that this graph uses, each with the input that stands for it."""
        self.other_dimensions: list[Symbol] = []
        """Sizes that the caller gives although no input has them."""
        self.variables: dict[str, str] = {}
        """The state pairs that the source model declares itself, from input to output."""
        self.requirements: dict[Size, str] = {}
        """Margins that valid dimensions keep from being negative, each with what to say if it is."""
        self.origins: tuple[str, ...] = parent.origins if parent else ()
        self.strict_math: bool = parent.strict_math if parent else strict_math
        """No composite may multiply by a zero that it has made up, since that turns an infinity into NaN."""
        self.created: list[Value] = []
        """The nodes added since `prune` last ran, and the outputs replaced since then."""
        self.unknowns: list[Symbol] = parent.unknowns if parent else []
        """The sizes that only a run finds out, in the whole model."""
        self.lessons: dict[Hashable, Any] = parent.lessons if parent else {}
        """What building a nested body showed. The body around it may be built again, and then starts from that."""
        self._spill: Spill = parent._spill if parent else Spill()
        self._nodes: dict[tuple[Op, tuple[Value, ...]], Value] = {}
        self._has_bodies = False
        self._order: tuple[Value, ...] | None = None
        self._roles: list[str | _Check | Symbol] = []
        self.results = Value(self, Results(), (), TensorType(BOOL, (0,)))

    def _with_roles(self) -> Iterator[tuple[str | _Check | Symbol, Value]]:
        return zip(self._roles, self.results.operands, strict=True)

    @property
    def outputs(self) -> dict[str, Value]:
        return {role: value for role, value in self._with_roles() if isinstance(role, str)}

    @property
    def checks(self) -> list[tuple[Value, str]]:
        """One-element boolean values that must be true after a run, each with what to say if it is not."""
        return [(value, role.message) for role, value in self._with_roles() if isinstance(role, _Check)]

    @property
    def definitions(self) -> dict[Symbol, Value]:
        """For each unknown that this graph finds out: the int64 that holds it, or the branch or loop that sets it."""
        return {role: value for role, value in self._with_roles() if isinstance(role, Symbol)}

    @property
    def dimensions(self) -> list[Symbol]:
        sizes = (size for value in self.inputs.values() for size in value.shape if isinstance(size, Symbol))
        return list(dict.fromkeys((*sizes, *self.other_dimensions)))

    @property
    def node_count(self) -> int:
        """With those of its branches and loops."""
        return sum(len(graph._nodes) for graph in self.family())

    @property
    def constants(self) -> list[Value]:
        return [value for value in self._nodes.values() if isinstance(value.op, Constant)]

    def add_input(self, name: str, type: TensorType) -> Value:
        """In a graph with no parent, each axis has an int or a plain symbol for its size."""
        self.inputs[name] = self.add(Input(name, type))
        return self.inputs[name]

    def adopt(self, value: Value) -> Value:
        """A value of this graph or of one around it, for use in this one."""
        if value.graph is self:
            return value
        if isinstance(value.op, Constant | KnownSizes):
            return self.add(value.op)
        assert self.parent, f"{value} is not in scope"
        if (outer := self.parent.adopt(value)) not in self.captures:
            self.captures[outer] = self.add_input(f"outer{len(self.captures)}", outer.type)
        return self.captures[outer]

    def family(self) -> list[Graph]:
        """This graph, and the bodies of its branches and loops at any depth."""
        nodes = self.order() if self._has_bodies else ()
        return [self, *(graph for value in nodes for body in value.op.bodies for graph in body.family())]

    def add_output(self, name: str, value: Value) -> None:
        self._add_result(name, value)

    def set_output(self, name: str, value: Value) -> None:
        self.created.append(self.outputs[name])  # If nothing else uses it, the next `prune` removes it.
        self.set_operands(self.results, tuple(value if role == name else old for role, old in self._with_roles()))

    def add_check(self, passed: Value, message: str) -> None:
        """Make a run fail if this one-element boolean is false."""
        if passed.scalar is None:
            self._add_result(_Check(self._located(message)), passed)
        elif not passed.scalar:
            raise ModelError(message)

    def measure(self, count: Value, hint: str, most: Size = LARGEST_DIMENSION, least: int = 0) -> Size:
        """A one-element int64 as a size. A run fails if it is below `least` or above `most`."""
        if (known := count.known_sizes) is not None:
            size: Size = known.item()
            self.require(size - least, f"a size of {size} is " + (f"below {least}" if least else "negative"))
            return size
        earlier = (
            role
            for role, value in self._with_roles()
            if value is count and isinstance(role, Symbol) and role.low == least
        )
        unknown = next(earlier, None)
        if unknown is None:
            self.define(unknown := self.unknown(hint, most, least), count)
        return unknown

    def unknown(self, hint: str, most: Size = LARGEST_DIMENSION, least: int = 0) -> Symbol:
        """A fresh size, for the caller to `define`."""
        self.unknowns.append(symbol(f"{hint}.{len(self.unknowns)}", least, most, min(typical(most), _TYPICAL_UNKNOWN)))
        return self.unknowns[-1]

    def define(self, unknown: Symbol, value: Value) -> None:
        self._add_result(unknown, value)

    def _add_result(self, role: str | _Check | Symbol, value: Value) -> None:
        self._roles.append(role)
        self._order = None
        self.results.operands += (value,)
        value.users[self.results] = None

    def require(self, margin: Size, message: str) -> None:
        """Make prepare refuse the dimensions for which `margin` is negative."""
        if at_most(margin, -1):
            raise ModelError(message)
        if not at_most(0, margin):
            self.requirements.setdefault(margin, self._located(message))

    def require_equal(self, a: Size, b: Size, message: str) -> None:
        self.require(a - b, message)
        self.require(b - a, message)

    def require_shape(self, shape: Shape, wanted: Shape, message: str) -> None:
        if len(shape) != len(wanted):
            raise ModelError(message)
        for size, other in zip(shape, wanted, strict=True):
            self.require_equal(size, other, message)

    def _located(self, message: str) -> str:
        return f"{self.origins[0]}: {message}" if self.origins else message

    @contextmanager
    def deriving_from(self, origins: Iterable[str]) -> Iterator[None]:
        """Nodes added meanwhile stand for these source nodes."""
        before, self.origins = self.origins, tuple(origins)
        try:
            yield
        finally:
            self.origins = before

    def constant(self, data: Array | float | Sequence[float], dtype: DType | None = None) -> Value:
        with np.errstate(over="ignore"):
            return self.add(Constant(self._spill.hold(np.asarray(data, dtype and dtype.numpy))))

    def weights(self, data: Array) -> Value:
        """A constant that stays apart from equal ones, so that the code does not depend on which happen to be equal."""
        return self.add(Constant(self._spill.hold(data), may_merge=False))

    def sizes(self, elements: Size | Sequence[Size] | Array, dtype: DType = I64) -> Value:
        """The integer tensor with these elements, symbolic or not."""
        array = np.array(elements, object)
        flat = tuple(array.ravel().tolist())
        if is_static(flat):
            return self.constant(np.array(flat, np.int64).astype(dtype.numpy).reshape(array.shape))
        return self.add(KnownSizes(flat, TensorType(dtype, array.shape)))

    def add(self, op: Op, *operands: Value) -> Value:
        if equal := self._nodes.get((op, operands)):
            return equal
        type = op.infer(*(operand.type for operand in operands))
        return self.fold(op, operands, type) or self._insert(op, operands, type)

    def add_unfolded(self, op: Op, *operands: Value) -> Value:
        return self._insert(op, operands, op.infer(*(operand.type for operand in operands)))

    def _insert(self, op: Op, operands: tuple[Value, ...], type: TensorType) -> Value:
        value = self._nodes[op, operands] = Value(self, op, operands, type)
        for operand in operands:
            operand.users[value] = None
        self.created.append(value)
        self._has_bodies |= bool(op.bodies)
        return value

    def fold(self, op: Op, operands: tuple[Value, ...], type: TensorType) -> Value | None:
        """The result of an operator as a leaf, if it can be worked out now and is not much larger than its operands."""
        if isinstance(op, Input | Constant | KnownSizes | Results) or op.bodies or not is_static(type.shape):
            return None
        if type.elements == 0:
            return self.constant(np.empty(static_shape(type.shape), type.dtype.numpy))
        if not op.folds:
            return None
        arrays = [operand.data for operand in operands if operand.data is not None]
        if len(arrays) == len(operands) and is_static(op.sizes):
            if highest(type.bytes) > max(FOLD_LIMIT_BYTES, 4 * sum(array.nbytes for array in arrays)):
                return None
            with np.errstate(all="ignore"):
                folded = self.constant(op.evaluate(Dimensions({}), *arrays), type.dtype)
            for array in arrays:
                release(array)
            return folded
        if type.dtype.is_float or highest(type.elements) > _LONGEST_SIZE_LIST:
            return None
        known = [sizes for operand in operands if (sizes := operand.known_sizes) is not None]
        result = op.evaluate_sizes(*known) if len(known) == len(operands) else None
        # Formulas do not wrap around as narrow integers do. A boolean is the lowest bit.
        if result is None or not (type.dtype in (BOOL, I32, I64) or is_static(result.ravel().tolist())):
            return None
        return self.sizes(result % 2 if type.dtype == BOOL else result, type.dtype)

    def replace(self, old: Value, new: Value) -> list[Value]:
        """Make every user of `old` use `new`, which must not depend on it. Returns the users that changed."""
        changed: list[Value] = []
        pending = [(old, new)]
        merged_into: dict[Value, Value] = {}
        while pending:
            old, new = pending.pop()
            while new in merged_into:
                new = merged_into[new]
            if old is new or old in merged_into:
                continue
            assert old.type == new.type, f"{old} cannot be replaced by {new}"
            merged_into[old] = new
            for user in list(old.users):
                twin = self.set_operands(user, tuple(new if operand is old else operand for operand in user.operands))
                pending += [(user, twin)] * (twin is not user)
                changed.append(user)
        for old, new in merged_into.items():
            inherited = [value.origins for value in reversed(self._remove_unused([old])) if value.op.computes]
            if new.operands:
                merged = tuple(dict.fromkeys(chain(*inherited, new.origins)))
                new.origins = merged if len(merged) <= _MOST_ORIGINS else max(*inherited, new.origins, (), key=len)
        return changed

    def set_operands(self, value: Value, operands: tuple[Value, ...]) -> Value:
        """Returns the node that stands for the changed one, which is another if an equal one exists."""
        self._unlink(value)
        value.operands, self._order = operands, None
        for operand in operands:
            operand.users[value] = None
        return value if value is self.results else self._nodes.setdefault((value.op, operands), value)

    def prune(self) -> list[Value]:
        """Remove the recently added nodes that nothing uses, and return the rest of them."""
        created, self.created = self.created, []
        self._remove_unused(created)
        return [value for value in created if value.is_live]

    def _remove_unused(self, candidates: Sequence[Value]) -> list[Value]:
        removed, stack = [], list(candidates)
        while stack:
            value = stack.pop()
            if value.is_live and not value.users and not isinstance(value.op, Input):
                value.is_live = False
                self._unlink(value)
                stack += value.operands
                if value.data is not None:
                    release(value.data)
                removed += [value] * bool(value.operands)
        return removed

    def _unlink(self, value: Value) -> None:
        if self._nodes.get((value.op, value.operands)) is value:
            del self._nodes[value.op, value.operands]
        for operand in value.operands:
            operand.users.pop(value, None)

    def order(self) -> list[Value]:
        """The values that the results need, each after its operands and after what finds out its sizes.

        Depth first, which keeps few of them alive.
        """
        if self._order is None:
            self._order = self._sorted()
        return list(self._order)

    def _sorted(self) -> tuple[Value, ...]:
        definitions = self.definitions

        def needed_first(value: Value) -> Sequence[Value]:
            sources = map(definitions.get, reversed(value.symbols)) if definitions else ()
            return (*(source for source in sources if source and source is not value), *value.operands)

        return tuple(postorder(self.results.operands, needed_first))
