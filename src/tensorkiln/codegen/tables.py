"""A plan as C data, in the structs of runtime/c/plan.h."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

from tensorkiln.codegen.text import c_string
from tensorkiln.codegen.tiers import Tier
from tensorkiln.core.dtypes import Array
from tensorkiln.core.target import Target
from tensorkiln.plan.plan import Action, Call, Dimension, Location, Plan, Port, State
from tensorkiln.plan.weights import ALIGNMENT


def print_tables(tiers: Sequence[Tier], name: str, layout: bytes) -> str:
    """The definition of NAME_compiled_plans. `layout` is the fingerprint that the weights file must carry."""
    kernels = dict.fromkeys(call.function for tier in tiers for call in (*tier.plan.setup, *tier.plan.steps))
    declarations = "".join(f"tk_kernel {symbol};\n" for symbol in kernels)
    plans = [f"&(const tk_plan){print_plan(tier.plan, tier.target, layout)}" for tier in reversed(tiers)]
    return f"{declarations}\nconst tk_plan *const {name}_compiled_plans[] = {_block([*plans, 'NULL'])};\n"


def print_weights(file: Array, name: str) -> str:
    """The weights file as an array in strict C. It is of long words, since a compiler's time goes by the element."""
    words = [f"{word:#x}" for word in file.view("<u8").tolist()]
    rows = (", ".join(words[start : start + 5]) for start in range(0, len(words), 5))
    definition = f"_Alignas({ALIGNMENT}) const uint64_t {name}_embedded_weights[] = {_block(list(rows))};"
    return f"#include <stdint.h>\n\n{definition}\n"


def print_plan(plan: Plan, target: Target, layout: bytes) -> str:
    ports = (*plan.inputs, *plan.outputs)
    axes = [slot for port in ports for slot in port.slots]
    instructions = [_braces(f"TK_{op.name}", _int64(a), b) for op, a, b in plan.sizes.instructions]
    requirements = [_braces(r.slot, c_string(r.message)) for r in plan.requirements]
    reserved_axes = [slot for port in ports for slot in port.reserved or port.slots]
    range_messages = [c_string(f"dimension {d.name!r} must be from {d.low} to {d.high}") for d in plan.dimensions]
    fields = {
        "description": _description(plan, target.tier),
        "needs": " | ".join(f"TK_{tier.upper()}" for tier in target.lineage),
        "slot_count": len(instructions),
        "requirement_count": len(requirements),
        "action_count": len(plan.actions),
        "unknown_count": plan.unknown_count,
        "axis_count": len(axes),
        "instructions": _table("tk_instruction", instructions),
        "range_messages": _table("char *const", range_messages),
        "requirements": _table("tk_requirement", requirements),
        "actions": _table("tk_action", [_action(action) for action in plan.actions]),
        "axes": _array("tk_slot", axes),
        "reserved_axes": _array("tk_slot", reserved_axes),
        "state_lengths": _array("tk_slot", [state.new_length for state in plan.states]),
        "first_axes": _array("int32_t", _starts(port.slots for port in ports)),
        "setup": _program(plan.setup),
        "steps": _program(plan.steps),
        "arena_size": plan.arena_bytes,
        "scratch_size": plan.scratch_bytes,
        "weights_size": plan.weights.size,
        "layout": _braces(*layout),
    }
    return _struct(fields)


def _description(plan: Plan, tier: str) -> str:
    return _struct(
        {
            "api_version": "TENSORKILN_API_VERSION",
            "dimension_count": len(plan.dimensions),
            "input_count": len(plan.inputs),
            "output_count": len(plan.outputs),
            "dimensions": _table("tensorkiln_dimension *const", [_dimension(d) for d in plan.dimensions]),
            "inputs": _table("tensorkiln_tensor *const", [_tensor(port) for port in plan.inputs]),
            "outputs": _table("tensorkiln_tensor *const", [_tensor(port) for port in plan.outputs]),
            # As in the weight pool, kernels may read one vector past the end.
            "derived_size": plan.derived_bytes + ALIGNMENT if plan.setup or plan.derived_bytes else 0,
            "instruction_set": c_string(tier),
            "state_count": len(plan.states),
            "states": _table("tensorkiln_state *const", [_state(state) for state in plan.states]),
        }
    )


def _dimension(dimension: Dimension) -> str:
    fields = _braces(
        c_string(dimension.name), dimension.low, dimension.high, dimension.typical, int(dimension.is_capacity)
    )
    return f"&(const tensorkiln_dimension){fields}"


def _state(state: State) -> str:
    return f"&(const tensorkiln_state){_braces(state.input, state.output, state.axis, state.length, state.room)}"


def _tensor(port: Port) -> str:
    shape = _array("int64_t", [-1 if isinstance(size, str) else size for size in port.shape])
    symbols = _array("char *const", [c_string(size) if isinstance(size, str) else "NULL" for size in port.shape])
    dtype = f"TENSORKILN_{port.dtype.value.upper()}"
    fields = _braces(c_string(port.name), dtype, port.dtype.bytes, len(port.shape), shape, symbols)
    return f"&(const tensorkiln_tensor){fields}"


def _program(calls: Sequence[Call]) -> str:
    buffers = [print_location(location) for call in calls for location in call.buffers]
    sizes = [slot for call in calls for slot in call.sizes]
    starts = zip(_starts(call.buffers for call in calls), _starts(call.sizes for call in calls), strict=True)
    rows = [_braces(call.function, *start, call.tasks) for call, start in zip(calls, starts, strict=True)]
    return _struct(
        {
            "call_count": len(rows),
            "buffer_count": len(buffers),
            "size_count": len(sizes),
            "calls": _table("tk_call", rows),
            "buffers": _table("tk_location", buffers),
            "sizes": _array("tk_slot", sizes),
        }
    )


def _action(action: Action) -> str:
    places = map(print_location, (action.source, action.destination, action.counter))
    return _braces(
        f"TK_{action.verb.name}", action.a, action.b, action.capacity, action.unknown, c_string(action.message), *places
    )


def _starts(lists: Iterable[Sequence[object]]) -> list[int]:
    """Where each list starts when they are laid end to end."""
    return list(accumulate(map(len, lists), initial=0))[:-1]


def print_location(location: Location) -> str:
    return _braces(f"TK_{location.space.name}", int(location.on_host), location.index)


def _int64(number: int) -> str:
    # Constants are folded in Python, which never overflows. Saturated, they fail in prepare or in the allocator.
    return "INT64_MIN" if number <= -(2**63) else str(min(number, 2**63 - 1))


def _braces(*items: object) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def _array(element: str, items: Sequence[object]) -> str:
    """A pointer to constant data. C has no empty arrays."""
    return f"(const {element}[]){_braces(*items)}" if items else "NULL"


def _table(element: str, rows: Sequence[str]) -> str:
    """An array with a line for each element."""
    return f"(const {element}[]){_block(rows)}" if rows else "NULL"


def _struct(fields: Mapping[str, object]) -> str:
    return _block([f".{field} = {value}" for field, value in fields.items()])


def _block(items: Sequence[str]) -> str:
    return "{\n    " + ",\n".join(items).replace("\n", "\n    ") + ",\n}"
