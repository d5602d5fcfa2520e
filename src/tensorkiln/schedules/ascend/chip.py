"""The numbers of an Atlas A2 that a schedule depends on. How many cores it has is asked at run time."""

from tensorkiln.core.errors import UnsupportedError
from tensorkiln.core.symbolic import symbol

UNIFIED_BUFFER_BYTES = 184 << 10
"""Of 192 KiB. `Select` takes the rest for itself."""
L0_OPERAND_BYTES = 64 << 10
"""Of each of L0A and L0B."""
MOST_BUFFERS = 64
BLOCK_BYTES = 32
"""What addresses in the unified buffer are aligned to."""
REPEAT = 64
"""How many floats the vector unit takes at a time. A comparison works only on whole repeats."""
FRACTAL = 16
"""The cube unit holds a matrix as fractals, each of this many rows of one block."""
LONGEST_GAP_BYTES = 2**32 - 1
"""Between two rows of a copy to or from the unified buffer."""
LONGEST_MATRIX_STRIDE = 2**16 - 1
"""In elements, between two rows of a copy to L1."""
VECTOR_CORES_PER_CUBE = 2

CUBE_CORES = symbol("cube_cores", 1, 1 << 10)
VECTOR_CORES = symbol("vector_cores", 1, 1 << 11)


class NoAscendForm(UnsupportedError):
    def __init__(self, what: str) -> None:
        super().__init__(f"{what} has no Ascend form")
