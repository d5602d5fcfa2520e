"""The files of a project. Those under `files/` are what surrounds a kernel, with `@word@` for what is filled in."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from tensorkiln.codegen.ascend.device import addresses, kernel_type, print_device_code
from tensorkiln.codegen.ascend.host import input_axes, print_host_code, print_tiling_fields
from tensorkiln.codegen.ascend.names import Names, in_torch, indented
from tensorkiln.codegen.ascend.reference import print_reference, sample_sizes
from tensorkiln.core.dtypes import F16, F32
from tensorkiln.schedules.ascend.printer import format_kernel
from tensorkiln.schedules.ascend.tiles import Kernel

_FILES = Path(__file__).parent / "files"
_FOR_EACH_KERNEL = ("op_kernel/NAME_tiling.h", "op_kernel/NAME_kernel.h", "op_host/NAME_host.h", "direct/NAME.asc")
_GRAPH_TYPES = {F32: "ge::DT_FLOAT", F16: "ge::DT_FLOAT16"}

Gradients = Sequence[Kernel | str]
"""For each input, its kernel or why there is none."""


def project_files(name: str, forward: Kernel, gradients: Gradients) -> dict[str, str]:
    names = Names(forward, name)
    kernels = {name: (forward, names)}
    for number, gradient in enumerate(gradients):
        if isinstance(gradient, Kernel):
            kernels[f"{name}_gradient{number}"] = gradient, Names(gradient, f"{names.stem}_gradient{number}")
    files = {"tiles.txt": "\n".join(format_kernel(kernel, own.stem) for kernel, own in kernels.values())}
    for kernel, own in kernels.values():
        files |= _filled(_FOR_EACH_KERNEL, _kernel_words(kernel, own))
    words = _kernel_words(forward, names) | _aclnn_words(forward, names) | _manual_words(forward, names, gradients)
    words |= _torch_words(name, kernels, gradients)
    paths = sorted(path.relative_to(_FILES).as_posix() for path in _FILES.rglob("*.in"))
    shared = [path.removesuffix(".in") for path in paths]
    return files | _filled([path for path in shared if path not in _FOR_EACH_KERNEL], words)


def _filled(paths: Iterable[str], words: Mapping[str, str]) -> dict[str, str]:
    return {
        path.replace("NAME", words["stem"]): re.sub(
            r"@(\w+)@", lambda word: words[word[1]], (_FILES / f"{path}.in").read_text()
        )
        for path in paths
    }


def _kernel_words(kernel: Kernel, names: Names) -> dict[str, str]:
    meets = len(kernel.rounds) > 1
    task_type, qualifier = kernel_type(kernel)
    return {
        "stem": names.stem,
        "STEM": names.stem.upper(),
        "Title": names.title,
        "Tiling": names.tiling,
        "tiling_fields": print_tiling_fields(kernel, names),
        "device_code": print_device_code(kernel, names),
        "host_code": print_host_code(kernel, names),
        "kernel_type": task_type,
        "qualifier": qualifier,
        "parameters": ", ".join(f"GM_ADDR {each}" for each in addresses(kernel, names)),
        "addresses": ", ".join(addresses(kernel, names)),
        "tensors": ", ".join(f"tensors[{number}]" for number in range(len(kernel.arguments))),
        # Cores that wait for each other must all start together, or two streams could hold each other's.
        "schedule_mode": "__schedmode__(1) " * meets,
        "set_schedule_mode": "    context->SetScheduleMode(1);\n" * meets,
        "user_workspace": "AscendC::GetUserWorkspace(workspace)" if kernel.workspace else "workspace",
    }


def _aclnn_words(kernel: Kernel, names: Names) -> dict[str, str]:
    count, declarations = len(kernel.operator.inputs), []
    for number, buffer in enumerate(kernel.arguments):
        name, is_input = names.buffers[buffer], number < count
        port = f'Input("{name}_in")' if is_input else f'Output("{name}_out")'
        format = f"DataType({{{_GRAPH_TYPES[buffer.dtype]}}}).Format({{ge::FORMAT_ND}})"
        declarations.append(f"this->{port}.ParamType(REQUIRED).{format}{'.AutoContiguous()' * is_input};")
    return {"declarations": "\n".join(indented(indented(declarations))), "reference": print_reference(kernel, names)}


def _torch_words(name: str, kernels: Mapping[str, tuple[Kernel, Names]], gradients: Gradients) -> dict[str, str]:
    schemas, bindings, rules = [], [], []
    for op, (kernel, names) in kernels.items():
        inputs = ", ".join(f"Tensor {each}" for each in names.torch_inputs)
        count = len(kernel.operator.outputs)
        returns = "Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})"
        schemas.append(f'm.def("{op}({inputs}) -> {returns}");')
        bindings.append(f'm.impl("{op}", boxed<tk_host::{names.title}Host>());')
        rules += ["", "", f'@torch.library.register_fake("tensorkiln::{op}")', "def _(*inputs):"]
        rules += indented(_fake_rule(kernel, names))
    forward = kernels[name][0]
    listed = [repr(each) if isinstance(each, str) else f'_op("{name}_gradient{n}")' for n, each in enumerate(gradients)]
    return {
        "name": name,
        "host_headers": "\n".join(f'#include "../op_host/{names.stem}_host.h"' for _, names in kernels.values()),
        "launchers": " ".join(f"../direct/{names.stem}.asc" for _, names in kernels.values()),
        "schemas": "\n".join(indented(schemas)),
        "bindings": "\n".join(indented(bindings)),
        "fake_rules": "\n".join(rules),
        "torch_types": ", ".join(f"torch.{port.stored.value}" for port in forward.operator.inputs),
        "gradients": "\n".join(indented(f"{each}," for each in listed)),
    }


def _fake_rule(kernel: Kernel, names: Names) -> Iterator[str]:
    operator, (defining, checked) = kernel.operator, input_axes(kernel)
    yield f"_check_ranks(inputs, {[len(port.tensor.shape) for port in operator.inputs]})"
    yield from (f"{names.size(size)} = inputs[{number}].shape[{axis}]" for number, axis, size in defining)
    for number, axis, size in checked:
        yield f"torch._check(inputs[{number}].shape[{axis}] == {names.size(size, in_torch)})"
    results = [
        f"inputs[0].new_empty([{', '.join(names.size(size, in_torch) for size in port.tensor.shape)}], "
        f"dtype=torch.{port.stored.value})"
        for port in operator.outputs
    ]
    yield f"return {', '.join(results)}"


def _manual_words(kernel: Kernel, names: Names, gradients: Gradients) -> dict[str, str]:
    operator = kernel.operator
    notes = [each if isinstance(each, str) else "Yes" for each in gradients] + [""] * len(operator.outputs)
    rows = [
        f"| `{port.name}` | {port.stored.value} | `[{', '.join(map(str, port.tensor.shape))}]` | {note} |"
        for port, note in zip((*operator.inputs, *operator.outputs), notes, strict=True)
    ]
    return {
        "ports": "\n".join(rows),
        "dimensions": ", ".join(f"`{each.name}`" for each in operator.dimensions) or "none",
        "sample_sizes": " ".join(map(str, sample_sizes(kernel))),
        "arguments": ", ".join(names.torch_inputs),
    }
