"""What a GPU library holds beside its plan, as C data in the structs of runtime/c/device_plan.h."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from tensorkiln.codegen.tables import print_location, print_plan
from tensorkiln.codegen.text import c_string
from tensorkiln.codegen.tiers import Tier, qualified_symbol
from tensorkiln.plan.plan import Call, HostSide, Location, Plan, Space, Subgraph, Verb
from tensorkiln.plan.weights import ALIGNMENT

_ESCAPED = [c_string(chr(byte))[1:-1] if byte < 128 else f"\\{byte:03o}" for byte in range(256)]
_BYTES_PER_LINE = 256


class Order(Enum):
    """What a command does with its number. The ports are the inputs, the outputs, and one for the checks' flags."""

    SEND = auto()
    """Start to hand a port to the device."""
    AWAIT = auto()
    """Make the later kernels wait until it has arrived."""
    LAUNCH = auto()
    """A step."""
    DUPLICATE = auto()
    """The source of an action: a COPY's to its destination, and a CHECK's to the flags."""
    FETCH = auto()
    """Start to hand a port back, once the earlier kernels have finished."""
    PERFORM = auto()
    """All the actions of a split plan, as a CPU does them."""


class Command(NamedTuple):
    order: Order
    number: int


class Code(NamedTuple):
    """The kernels in one form. device_plan.h explains the fields."""

    images: Sequence[bytes]
    architecture: int = 0
    oldest_driver: int = 0
    is_text: bool = True


def order_commands(plan: Plan) -> list[Command]:
    """Only a port's first user waits for it, and it goes back after its last, so that copies overlap the kernels.

    All the sending comes first. It shares a stream with the fetching, and must not queue behind that.
    """
    all_ports = list(range(len(plan.inputs) + len(plan.outputs)))
    work = [(Command(Order.PERFORM, 0), all_ports)] if plan.host else list(_work(plan))
    last_uses = {port: place for place, (_, ports) in enumerate(work) for port in ports}
    commands, arrived = [Command(Order.SEND, port) for port in last_uses], set[int]()
    for place, (command, ports) in enumerate(work):
        commands += [Command(Order.AWAIT, port) for port in ports if port not in arrived]
        commands += [command, *(Command(Order.FETCH, port) for port in ports if last_uses[port] == place)]
        arrived.update(ports)
    return commands


def _work(plan: Plan) -> Iterator[tuple[Command, list[int]]]:
    """Each with the ports that it uses."""
    firsts, flags = {Space.INPUT: 0, Space.OUTPUT: len(plan.inputs)}, len(plan.inputs) + len(plan.outputs)

    def ports(locations: Iterable[Location]) -> list[int]:
        return sorted({firsts[each.space] + each.index for each in locations if each.space in firsts})

    for number, action in enumerate(plan.actions):
        if action.verb == Verb.RUN:
            for step in range(action.a, action.b):
                yield Command(Order.LAUNCH, step), ports(plan.steps[step].buffers)
        else:
            used = ports([action.source, action.destination]) + [flags] * (action.verb == Verb.CHECK)
            yield Command(Order.DUPLICATE, number), used


def print_device_tables(tier: Tier, name: str, layout: bytes, codes: Sequence[Code]) -> str:
    """The definitions of NAME_compiled_plans and NAME_device_plan. `codes` start with the most preferred."""
    plan, numbers = tier.plan, {symbol: number for number, symbol in enumerate(tier.functions)}
    commands = [f"{{TK_{order.name}, {number}}}" for order, number in order_commands(plan)]
    images = [{f"tk_image_{c}_{n}": image for n, image in enumerate(code.images)} for c, code in enumerate(codes)]
    labelled = {label: image for each in images for label, image in each.items()}
    forms = [
        f"{{{code.architecture}, {code.oldest_driver}, {code.is_text:d}, {_list('char *const', list(labels))}}}"
        for code, labels in zip(codes, images, strict=True)
    ]
    kernels = [f"{{{c_string(each)}, {tier.threads[each]}, {tier.shared_bytes.get(each, 0)}}}" for each in numbers]
    fields = {
        "kernel_count": len(numbers),
        "command_count": len(commands),
        "code_count": len(codes),
        "kernels": _list("tk_device_kernel", kernels),
        "setup_kernels": _list("int32_t", [numbers[call.function] for call in plan.setup]),
        "step_kernels": _list("int32_t", [-1 if call.on_host else numbers[call.function] for call in plan.steps]),
        "commands": _list("tk_command", commands),
        "codes": _list("tk_code", forms),
        "weights_size": plan.weights.size,
        **(_host_fields(plan.host) if plan.host else {}),
    }
    symbols = {old: qualified_symbol(old, name, tier.target.host_tier) for old in tier.host_functions}
    linked = replace(plan, setup=_with_symbols(plan.setup, symbols), steps=_with_symbols(plan.steps, symbols))
    return "\n".join(
        [
            *(f"tk_kernel {symbol};" for symbol in symbols.values()),
            *(f"_Alignas(16) static const char {label}[] ={_literal(image)};\n" for label, image in labelled.items()),
            f"const tk_device_plan {name}_device_plan = {{",
            *(f"    .{field} = {value}," for field, value in fields.items()),
            "};\n",
            f"const tk_plan *const {name}_compiled_plans[] = {{",
            f"    &(const tk_plan){print_plan(linked, tier.target, layout)},",
            "    NULL,",
            "};\n",
        ]
    )


def _with_symbols(calls: Sequence[Call], on_host: Mapping[str, str]) -> tuple[Call, ...]:
    return tuple(replace(call, function=on_host[call.function] if call.on_host else "NULL") for call in calls)


def _host_fields(host: HostSide) -> dict[str, object]:
    return {
        "weights_size": host.weights_offset + ALIGNMENT,
        "is_split": 1,
        "host_arena_size": host.arena_bytes,
        "host_weights": host.weights_offset,
        "subgraph_count": len(host.subgraphs),
        "subgraphs": _list("tk_subgraph", [_subgraph(each) for each in host.subgraphs]),
    }


def _subgraph(subgraph: Subgraph) -> str:
    code = [subgraph.offset, len(subgraph.code), f"{_checksum(subgraph.code)}u"]
    buffers, sizes = _list("tk_location", [*map(print_location, subgraph.buffers)]), _list("tk_slot", subgraph.sizes)
    fields = [c_string(subgraph.provider), *code, len(subgraph.buffers), len(subgraph.sizes), buffers, sizes]
    return f"{{{', '.join(map(str, fields))}, {subgraph.result_bytes}}}"


def _checksum(code: bytes) -> int:
    """`tk_checksum`, in runtime/c/subgraphs.c."""
    words = np.frombuffer(code + bytes(-len(code) % 4), "<u4")
    return int(np.cumsum(words, dtype=np.uint64).sum())


def _list(element: str, items: Sequence[object]) -> str:
    rows = "".join(f"        {item},\n" for item in items)
    return f"(const {element}[]){{\n{rows}    }}" if items else "NULL"


def _literal(content: bytes) -> str:
    """Text keeps its lines."""
    is_text = b"\0" not in content
    starts = range(0, len(content), _BYTES_PER_LINE)
    lines = content.splitlines(keepends=True) if is_text else [content[n : n + _BYTES_PER_LINE] for n in starts]
    return "".join(f'\n    "{"".join(map(_ESCAPED.__getitem__, line))}"' for line in lines or [b""])
