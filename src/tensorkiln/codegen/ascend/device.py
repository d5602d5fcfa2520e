"""A tile program in Ascend C: a function for each phase, and one that runs them all."""

from __future__ import annotations

from collections.abc import Iterator
from typing import assert_never

from tensorkiln.codegen.ascend.names import Names, braced, float_literal
from tensorkiln.codegen.text import c_comment_text
from tensorkiln.core.dtypes import BOOL, F16, F32, I32
from tensorkiln.core.symbolic import Size, Symbol, ceil_div
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.kernel.statements import Buffer
from tensorkiln.schedules.ascend import tiles
from tensorkiln.schedules.ascend.chip import BLOCK_BYTES, VECTOR_CORES_PER_CUBE
from tensorkiln.schedules.ascend.tiles import Barrier, Kernel, Phase, Scope, Step, Unit, VectorOp, View, Window

_TYPES = {F32: "float", F16: "half", I32: "int32_t", BOOL: "uint8_t"}
_CALLS = {
    VectorOp.ADD: "Add",
    VectorOp.SUB: "Sub",
    VectorOp.MUL: "Mul",
    VectorOp.DIV: "Div",
    VectorOp.MIN: "Min",
    VectorOp.MAX: "Max",
    VectorOp.ABS: "Abs",
    VectorOp.SQRT: "Sqrt",
    VectorOp.EXP: "Exp",
    VectorOp.LOG: "Ln",
    VectorOp.FILL: "Duplicate",
}
_ROUNDINGS = {VectorOp.FLOOR: "FLOOR", VectorOp.ROUND: "RINT", VectorOp.TRUNCATE: "TRUNC", VectorOp.CONVERT: "RINT"}
_REDUCTIONS = {Reducer.SUM: "ReduceSum", Reducer.MAX: "ReduceMax", Reducer.MIN: "ReduceMin"}
_BARRIERS = {
    Barrier.VECTOR: "AscendC::PipeBarrier<PIPE_V>();",
    Barrier.CUBE: "AscendC::PipeBarrier<PIPE_M>();",
    Barrier.SCALAR: "set_and_wait<AscendC::HardEvent::V_S>(pipe);",
    Barrier.ASSIGNED: "set_and_wait<AscendC::HardEvent::S_V>(pipe);",
}


def kernel_type(kernel: Kernel) -> tuple[str, str]:
    """As an operator package names it, and as a direct launch does.

    Cores can meet only in a kernel of a mixed type, even if they are all vector cores.
    """
    if kernel.uses_cube:
        return "KERNEL_TYPE_MIX_AIC_1_2", "__mix__(1, 2)"
    if len(kernel.rounds) > 1:
        return "KERNEL_TYPE_MIX_AIV_1_0", "__mix__(0, 1)"
    return "KERNEL_TYPE_AIV_ONLY", "__vector__"


def addresses(kernel: Kernel, names: Names) -> list[str]:
    return [f"{names.buffers[buffer]}_gm" for buffer in kernel.arguments]


def print_device_code(kernel: Kernel, names: Names) -> str:
    lines: list[str] = []
    body = ["AscendC::TPipe pipe;"]
    for buffer in kernel.workspace:
        body.append(f"GM_ADDR {names.buffers[buffer]}_gm = workspace + tiling.{names.buffers[buffer]}_offset;")
    for round_number, phases in enumerate(kernel.rounds):
        body += [f"AscendC::SyncAll<{'false' if kernel.uses_cube else 'true'}>();"] * bool(round_number)
        for phase in phases:
            printer = _PhasePrinter(kernel, phase, names)
            lines += [*printer.function(), ""]
            body += printer.call()
    parameters = [*(f"GM_ADDR {each}" for each in (*addresses(kernel, names), "workspace")), _tiling(names)]
    return "\n".join([*lines, *braced(f"__aicore__ inline void run({', '.join(parameters)})", body)])


def _tiling(names: Names) -> str:
    return f"const {names.tiling}& tiling"


class _PhasePrinter:
    def __init__(self, kernel: Kernel, phase: Phase, names: Names) -> None:
        self._kernel, self._phase, self._names = kernel, phase, names
        self._name = f"phase{kernel.phases.index(phase)}"
        self._globals = list(dict.fromkeys(window.buffer for window in phase.reads + phase.writes))
        self._addresses = [f"{names.buffers[buffer]}_gm" for buffer in self._globals]
        self._used: set[Symbol] = set()

    def call(self) -> list[str]:
        body = [f"{self._name}({', '.join(['pipe', *self._addresses, 'tiling'])});"]
        if self._phase is not self._kernel.phases[-1]:
            # Reset would forget the flags that a cube core's TPipe has set for itself, and hand them out again.
            body += ["pipe.Destroy();", "pipe.Init();"]
        lines = braced(f"if (tiling.{self._name}_{self._phase.tasks.name} > 0)", body)
        if self._kernel.uses_cube:
            return braced(f"if ASCEND_IS_{'AIC' if self._phase.unit == Unit.CUBE else 'AIV'}", lines)
        return lines

    def function(self) -> list[str]:
        phase, task = self._phase, self._phase.task.name
        ratio = f" * {VECTOR_CORES_PER_CUBE}" * (self._kernel.uses_cube and phase.unit == Unit.VECTOR)
        loop = f"for (int64_t {task} = AscendC::GetBlockIdx(); {task} < {self._size(phase.tasks)}; {task} += cores)"
        work = [f"const int64_t cores = AscendC::GetBlockNum(){ratio};", *self._block(phase.setup)]
        work += braced(loop, self._block(phase.body))
        fields = self._names.dimensions | {each: f"{self._name}_{each.name}" for each in phase.parameters}
        sizes = [f"const int64_t {self._size(each)} = tiling.{fields[each]};" for each in fields if each in self._used]
        parameters = ["AscendC::TPipe& pipe", *(f"GM_ADDR {each}" for each in self._addresses), _tiling(self._names)]
        head = f"__aicore__ inline void {self._name}({', '.join(parameters)})"
        return [f"/* Stores {c_comment_text(phase.name)}. */", *braced(head, [*sizes, *self._memory(), "", *work])]

    def _memory(self) -> Iterator[str]:
        for buffer, address in zip(self._globals, self._addresses, strict=True):
            name, element = self._global(buffer), _TYPES[buffer.dtype]
            yield f"AscendC::GlobalTensor<{element}> {name};"
            yield f"{name}.SetGlobalBuffer(reinterpret_cast<__gm__ {element}*>({address}));"
        for local in self._phase.buffers:
            position = f"AscendC::TPosition::{local.scope.value}"
            if local.scope == Scope.VECCALC:
                yield f"AscendC::TBuf<{position}> {local.name}_buffer;"
                yield f"pipe.InitBuffer({local.name}_buffer, {local.bytes});"
            else:
                yield f"AscendC::TQue<{position}, 1> {local.name};"
                yield f"pipe.InitBuffer({local.name}, {local.copies}, {local.bytes});"
        for tile in self._phase.tiles:
            if tile.buffer.scope == Scope.VECCALC:
                yield f"auto {tile.name} = {tile.buffer.name}_buffer.Get<{_TYPES[tile.dtype]}>();"

    def _block(self, block: tiles.Block) -> Iterator[str]:
        for statement in block:
            if isinstance(statement, tiles.For):
                name, extent, step = statement.variable.name, self._size(statement.extent), self._size(statement.step)
                advance = f"++{name}" if statement.step == 1 else f"{name} += {step}"
                yield from braced(
                    f"for (int64_t {name} = 0; {name} < {extent}; {advance})", self._block(statement.body)
                )
            else:
                yield self._line(statement)

    def _line(self, it: tiles.Line) -> str:
        match it:
            case tiles.Let():
                return f"const int64_t {it.variable.name} = {self._size(it.value)};"
            case Barrier():
                return _BARRIERS[it]
            case tiles.Queue():
                return _queue_step(it.step, it.tile)
            case tiles.Vector():
                return self._vector(it)
            case tiles.Iota():
                return self._call("CreateVecIndex", it.result, 0.0, it.count)
            case tiles.Assign():
                value = f"static_cast<{_TYPES[it.result.tile.dtype]}>({self._size(it.value)})"
                return f"{it.result.tile.name}.SetValue({self._size(it.result.offset)}, {value});"
            case tiles.Gather():
                offsets = f"{self._argument(it.byte_offsets)}.ReinterpretCast<uint32_t>()"
                return self._call("Gather", it.result, it.source, offsets, "0U", it.count)
            case tiles.Reduce():
                return self._call(_REDUCTIONS[it.reducer], it.result, it.source, it.work, it.count)
            case tiles.CopyIn():
                far, near = _gaps(it.source, it.pitch)
                padding = f"AscendC::DataCopyPadExtParams<{_TYPES[it.result.tile.dtype]}>()"
                return self._call("DataCopyPad", it.result, it.source, self._rows(it.source, far, near), padding)
            case tiles.CopyOut():
                far, near = _gaps(it.target, it.pitch)
                return self._call("DataCopyPad", it.target, it.source, self._rows(it.target, near, far))
            case tiles.CopyMatrix():
                matrix = it.source
                shape = self._struct(
                    "Nd2NzParams", 1, matrix.rows, matrix.columns, 0, matrix.stride, it.strip_rows, 1, 0
                )
                return self._call("DataCopy", it.result, matrix, shape)
            case tiles.LoadFractals():
                which = self._struct("LoadData2DParams", 0, it.count, it.stride, 0, 0, str(it.transposes).lower(), 0)
                return self._call("LoadData", it.result, it.source, which)
            case tiles.Multiply():
                is_first = f"{self._size(it.earlier)} == 0"
                shape = self._struct("MmadParams", it.rows, it.columns, it.depth, 0, "false", is_first)
                return self._call("Mmad", it.result, it.left, it.right, shape)
            case tiles.CopyProduct():
                to = it.target
                shape = self._struct("FixpipeParamsV220", to.columns, to.rows, it.strip_rows, to.stride, "false")
                return self._call("Fixpipe", to, it.source, shape)
        assert_never(it)

    def _vector(self, call: tiles.Vector) -> str:
        op, first = call.op, call.operands[0]
        if op in _CALLS:
            takes_scalar = op in tiles.TAKE_A_SCALAR and not isinstance(call.operands[1], View)
            return self._call(_CALLS[op] + "s" * takes_scalar, call.result, *call.operands, call.count)
        if op in _ROUNDINGS:
            widens = isinstance(first, View) and first.tile.dtype == F16
            name, mode = "Cast", f"RoundMode::CAST_{'NONE' if widens else _ROUNDINGS[op]}"
        elif op == VectorOp.SELECT:
            name, mode = "Select", "SELMODE::VSEL_TENSOR_TENSOR_MODE"
        else:
            name, mode = "Compare", f"CMPMODE::{op.name}"
        return self._call(name, call.result, *call.operands, f"AscendC::{mode}", call.count)

    def _rows(self, window: Window, source_gap: Size, target_gap: Size) -> str:
        length = window.columns * window.buffer.dtype.bytes
        return self._struct("DataCopyExtParams", window.rows, length, source_gap, target_gap, 0)

    def _call(self, name: str, *arguments: View | Window | tiles.Scalar | Size | str) -> str:
        return f"{self._struct(name, *arguments)};"

    def _struct(self, name: str, *arguments: View | Window | tiles.Scalar | Size | str) -> str:
        return f"AscendC::{name}({', '.join(map(self._argument, arguments))})"

    def _argument(self, it: View | Window | tiles.Scalar | Size | str) -> str:
        match it:
            case str():
                return it
            case View() | Window():
                name = it.tile.name if isinstance(it, View) else self._global(it.buffer)
                return name if it.offset == 0 else f"{name}[{self._size(it.offset)}]"
            case tiles.Element():
                return f"{it.view.tile.name}.GetValue({self._size(it.view.offset)})"
            case tiles.Converted():
                return f"static_cast<float>({self._size(it.size)})"
            case float():
                return float_literal(it)
        return self._size(it)

    def _global(self, buffer: Buffer) -> str:
        return f"{self._names.buffers[buffer]}_global"

    def _size(self, size: Size) -> str:
        self._used |= set() if isinstance(size, int) else size.symbols
        return self._names.size(size)


def _queue_step(step: Step, tile: tiles.Tile) -> str:
    queue, element = tile.buffer.name, _TYPES[tile.dtype]
    return {
        Step.ALLOCATE: f"auto {tile.name} = {queue}.AllocTensor<{element}>();",
        Step.ENQUEUE: f"{queue}.EnQue({tile.name});",
        Step.DEQUEUE: f"{tile.name} = {queue}.DeQue<{element}>();",
        Step.FREE: f"{queue}.FreeTensor({tile.name});",
    }[step]


def _gaps(window: Window, pitch: Size) -> tuple[Size, Size]:
    """From the end of one row to the next: in bytes in global memory, and in whole blocks in the tile."""
    if window.rows == 1:
        return 0, 0
    element = window.buffer.dtype.bytes
    per_block = BLOCK_BYTES // element
    return (window.stride - window.columns) * element, pitch // per_block - ceil_div(window.columns, per_block)
