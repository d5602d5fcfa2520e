"""What the machine runs, and its bytes. machine/program.h is the same in C, and explains the fields."""

import struct
from collections import namedtuple
from enum import IntEnum

Kind = IntEnum(
    "Kind",
    "COMPUTE FUSED LOAD STORE ATOMIC COPY COMMIT_COPIES AWAIT_COPIES AWAIT_GRID ACTIVE_MASK JUMP BRANCH EXIT TRAP "
    "BARRIER WARP_BARRIER SHUFFLE VOTE LOAD_MATRIX MULTIPLY_MATRICES",
    start=0,
)
Space = IntEnum("Space", "GENERIC GLOBAL SHARED LOCAL PARAMETER", start=0)
Origin = IntEnum("Origin", "ZERO MODULE_DATA DYNAMIC_SHARED", start=0)
ROUNDINGS = ["rn", "rz", "rm", "rp"]
SHUFFLES = ["up", "down", "bfly", "idx"]
VOTES = ["all", "any", "uni", "ballot"]
FACTORS = ["f16", "bf16", "s8", "u8"]
SPECIAL_REGISTERS = [
    *(f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"),
    "%laneid",
    "%dynamic_smem_size",
]
WINDOW_SHIFT = 56
NARROW_BYTES = 32 * 4
MOST_OPERANDS = 14

Instruction = namedtuple(
    "Instruction",
    "kind line operands variant mode size count space address is_address_wide offset loop_depth",
    defaults=[(), *[0] * 9],
)
Constant = namedtuple("Constant", "value origin is_wide")
Kernel = namedtuple("Kernel", "name most_threads register_bytes shared_bytes local_bytes parameters constants code")
"""`parameters` are pairs of offset and size, and `constants` maps each to its register."""


def encode_module(data, kernels):
    padded = data.ljust(-(-len(data) // 8) * 8, b"\0")
    return b"".join([struct.pack("2i", len(kernels), len(padded)), padded, *map(_encode_kernel, kernels)])


def _encode_kernel(kernel):
    name, *sizes, parameters, constants, code = kernel
    parts = [struct.pack("511sx7i4x", name.encode(), *sizes, len(parameters), len(constants), len(code))]
    parts += [struct.pack("2i", *each) for each in parameters]
    parts += [struct.pack("Q3i4x", *constant, register) for constant, register in constants.items()]
    layout = struct.Struct(f"{len(Instruction._fields) - 1 + MOST_OPERANDS}i4x")
    for kind, line, operands, *fields in code:
        parts.append(layout.pack(kind, line, *fields, *operands, *[0] * (MOST_OPERANDS - len(operands))))
    return b"".join(parts)
