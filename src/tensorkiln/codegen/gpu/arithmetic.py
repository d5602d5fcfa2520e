"""Value expressions for a GPU, whose float arithmetic may fall short of a CPU's."""

import struct

from tensorkiln.codegen.values import ValuePrinter
from tensorkiln.core.dtypes import F32, F64
from tensorkiln.kernel.expr import Constant, Expr, Opcode, Operation
from tensorkiln.kernel.single_maths import in_single_precision


class DeviceArithmeticPrinter(ValuePrinter):
    """Leaves it to the prelude how to divide, and whether float64 is native or emulated. See prelude_ieee.h."""

    def _value(self, root: Expr) -> str:
        return super()._value(root if root in self._known else in_single_precision(root))

    def _compute(self, node: Expr) -> str:
        native = super()._compute(node)
        if isinstance(node, Constant) and node.dtype == F64:
            return self._define(F64.c_name, f"TK_F64({native}, bits(0x{struct.pack('>d', node.value).hex()}ul))")
        return native

    def _scalar_operation(self, node: Operation) -> str:
        operands = ", ".join(map(self._value, node.operands))
        if (node.opcode, node.dtype) == (Opcode.DIV, F32):
            return f"TK_DIVIDE({operands})"
        if F64 not in (node.dtype, node.operands[0].dtype) or node.opcode in (Opcode.SELECT, Opcode.BITCAST):
            return super()._scalar_operation(node)
        call = f"{_emulation_of(node)}({operands})"
        is_macro_for_float32 = node.opcode in (Opcode.FMA, Opcode.SQRT)
        return f"TK_F64({call if is_macro_for_float32 else super()._scalar_operation(node)}, {call})"


def _emulation_of(node: Operation) -> str:
    source = node.operands[0].dtype
    if node.opcode != Opcode.CAST:
        return node.opcode.name.lower()
    if source == F64:
        return "to_float" if node.dtype.is_float else "to_integer"
    return "from_float" if source.is_float else "from_signed" if source.is_signed else "from_unsigned"
