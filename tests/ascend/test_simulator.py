"""Each rule that the simulator enforces, broken once. Together the cases must cover every rule in its source."""

import ctypes
import re

import pytest

from ascend.simulator import FOLDER, compile_cpp

VECTOR = """
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIV_1_0);
    TPipe pipe;
    TQue<TPosition::VECIN, 1> in, spare;
    TQue<TPosition::VECOUT, 1> out;
    TBuf<TPosition::VECIN> first, second;
    TBuf<TPosition::VECCALC> third;
    pipe.InitBuffer(in, 2, 1024);
    pipe.InitBuffer(out, 2, 1024);
    pipe.InitBuffer(first, 1024);
    pipe.InitBuffer(second, 1024);
    auto a = first.Get<float>(), b = second.Get<float>();
    auto mask = b.ReinterpretCast<uint8_t>();
    const auto load = [&](auto to, int rows, int bytes) {
        DataCopyPad(to, gm, DataCopyExtParams(rows, bytes, 0, 0, 0), DataCopyPadExtParams<float>());
    };
    const auto store = [&](auto to) { DataCopyPad(to, a, DataCopyExtParams(1, 4, 0, 0, 0)); };
"""
CUBE = """
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
    if ASCEND_IS_AIV return;
    TPipe pipe;
    TQue<TPosition::A1, 1> l1;
    TQue<TPosition::A2, 1> l0a, spare;
    TQue<TPosition::B2, 1> l0b;
    TQue<TPosition::CO1, 1> l0c;
    pipe.InitBuffer(l1, 1, 1024);
    pipe.InitBuffer(l0a, 1, 1024);
    pipe.InitBuffer(l0b, 1, 1024);
    pipe.InitBuffer(l0c, 1, 1024);
    auto staged = l1.AllocTensor<float>(), a = l0a.AllocTensor<float>(), b = l0b.AllocTensor<float>();
    auto c = l0c.AllocTensor<float>();
    const auto multiply = [&](int m, int k) { Mmad(c, a, b, MmadParams(m, 16, k, 0, false, true)); };
"""
TAKE = "auto x = in.AllocTensor<float>();"
FLAG = "SetFlag<HardEvent::V_S>(0);"
FIT = "the buffers must fit their memory"
FLAGS = "the queues between two pipes have at most 8 buffers"
HELD = "a tensor may be used only while it is allocated or dequeued"
ALIGNED = "a local address must be aligned"
DEPENDENT = "dependent vector calls need a barrier between them"
PIPES = "two pipes need a queue or a flag between them"
SHARED = "what is written in global memory needs SyncAll before any other access"

BROKEN = [
    (FIT, VECTOR + "pipe.InitBuffer(third, 187 << 10);"),
    (FIT, CUBE + "pipe.InitBuffer(spare, 2, 32 << 10);"),
    (FIT, CUBE + "pipe.InitBuffer(l1, 1, 512 << 10);"),
    (FIT, CUBE + "pipe.InitBuffer(l0b, 1, 64 << 10);"),
    (FIT, CUBE + "pipe.InitBuffer(l0c, 1, 128 << 10);"),
    (FLAGS, VECTOR + "pipe.InitBuffer(spare, 7, 32);"),
    (FLAGS, CUBE + "pipe.InitBuffer(spare, 7, 512);"),
    ("a kernel has at most 64 buffers", VECTOR + "for (int n = 0; n < 59; ++n) pipe.InitBuffer(third, 32);"),
    ("a kernel has one TPipe at a time", VECTOR + "TPipe other;"),
    ("a queue needs InitBuffer before it is used", VECTOR + "spare.AllocTensor<float>();"),
    ("AllocTensor needs a free buffer", VECTOR + "for (int n = 0; n < 3; ++n) in.AllocTensor<float>();"),
    ("EnQue takes a tensor that its queue allocated", VECTOR + TAKE + "out.EnQue(x);"),
    ("a queue holds no more than its depth", VECTOR + TAKE + "in.EnQue(x); in.EnQue(in.AllocTensor<float>());"),
    ("DeQue needs a tensor in the queue", VECTOR + "in.DeQue<float>();"),
    ("FreeTensor takes a tensor that its queue has given out", VECTOR + TAKE + "in.FreeTensor(x); in.FreeTensor(x);"),
    ("every tensor must be freed", VECTOR + TAKE),
    (HELD, VECTOR + TAKE + "in.FreeTensor(x); Abs(a, x, 8);"),
    (HELD, VECTOR + TAKE + "in.EnQue(x); Abs(a, x, 8);"),
    (HELD, VECTOR + "pipe.Destroy(); pipe.Init(); Abs(a, b, 8);"),
    (ALIGNED, VECTOR + "Abs(a[4], b, 8);"),
    (ALIGNED, CUBE + "LoadData(a[8], staged, LoadData2DParams(0, 1, 1, 0, 0, false, 0));"),
    ("a call must stay inside its local buffer", VECTOR + "Abs(a, b, 257);"),
    ("a copy must stay inside its tensor in global memory", VECTOR + "store(gm[256]);"),
    ("an operand must lie in the memory that its call works on", CUBE + "a = staged; multiply(16, 8);"),
    ("a call must run on the kind of core that has its unit", CUBE + "Abs(a, b, 8);"),
    (DEPENDENT, VECTOR + "Abs(a, b, 8); Abs(b[8], a, 8);"),
    (DEPENDENT, VECTOR + "Abs(a, b, 8); Abs(b, a[8], 8);"),
    (DEPENDENT, VECTOR + "Abs(a, b, 8); Exp(a, b, 8);"),
    ("products into one result need a barrier between them", CUBE + "multiply(16, 8); multiply(16, 8);"),
    ("copies to one place need a barrier between them", VECTOR + "load(a, 1, 4); load(a, 1, 4);"),
    (PIPES, VECTOR + TAKE + "load(x, 1, 32); Abs(a, x, 8);"),
    (PIPES, VECTOR + "Abs(a, b, 8); PipeBarrier<PIPE_V>(); store(gm);"),
    (PIPES, VECTOR + "a.ReinterpretCast<int32_t>().SetValue(0, 0); Abs(b, a, 8);"),
    (PIPES, VECTOR + "Abs(b, a, 8); a.ReinterpretCast<int32_t>().SetValue(0, 0);"),
    (PIPES, CUBE + "multiply(16, 8); Fixpipe(gm, c, FixpipeParamsV220(16, 16, 16, 16, false));"),
    ("a scalar read needs a flag after the write", VECTOR + "Abs(a, b, 8); PipeBarrier<PIPE_V>(); a.GetValue(0);"),
    ("a flag must be waited for before it is set again", VECTOR + FLAG + FLAG),
    ("a flag must be set before it is waited for", VECTOR + "WaitFlag<HardEvent::V_S>(0);"),
    (SHARED, VECTOR + "store(gm);"),
    (SHARED, VECTOR + "GetBlockIdx() == 0 ? store(gm) : load(a, 1, 4);"),
    (SHARED, VECTOR + "GetBlockIdx() == 1 ? store(gm) : load(a, 1, 4);"),
    ("every core must reach SyncAll", VECTOR + "if (GetBlockIdx() == 1) SyncAll<true>();"),
    ("SyncAll must suit the kernel's type", VECTOR + "SyncAll<false>();"),
    ("SyncAll must suit the kernel's type", "KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY); SyncAll<true>();"),
    ("SyncAll needs a real core for every block", VECTOR + "SyncAll<true>();", 7),
    ("a launch needs a block", "", 0),
    ("a count must be positive", VECTOR + "Abs(a, b, 0);"),
    ("operands may coincide, but not partly overlap", VECTOR + "Abs(a, a[8], 16);"),
    ("DataCopyPad takes at most 4095 rows", VECTOR + "load(a, 4096, 4);"),
    ("DataCopyPad cannot reach VECCALC", VECTOR + "pipe.InitBuffer(third, 32); load(third.Get<float>(), 1, 4);"),
    ("DataCopyPad takes whole elements", VECTOR + "load(a, 1, 6);"),
    ("Cast needs a rounding mode that its types have", VECTOR + "Cast(a, b, RoundMode::CAST_NONE, 8);"),
    ("Compare takes whole repeats", VECTOR + "Compare(mask, a, a, CMPMODE::LT, 72);"),
    ("Select needs 8 KiB left free", VECTOR + "pipe.InitBuffer(third, 180 << 10);"
     "Select(a, mask, a, a, SELMODE::VSEL_TENSOR_TENSOR_MODE, 64);"),
    ("Gather cannot work in place", VECTOR + "Gather(a, a, b.ReinterpretCast<uint32_t>(), 0, 8);"),
    ("Gather takes offsets of whole elements", VECTOR + "Gather(a, b, b.ReinterpretCast<uint32_t>(), 0, 8);"),
    ("a reduction's work buffer must lie apart from its terms", VECTOR + "ReduceMax(a, b, b, 64);"),
    ("Nd2NzParams must be in range", CUBE + "DataCopy(staged, gm, Nd2NzParams(1, 2, 8, 0, 0, 16, 1, 0));"),
    ("LoadData transposes only 16-bit elements",
     CUBE + "LoadData(a, staged, LoadData2DParams(0, 1, 1, 0, 0, true, 0));"),
    ("Mmad takes sizes up to 4095", CUBE + "multiply(16, 4096);"),
    ("Mmad with one row does not read fractals", CUBE + "multiply(1, 8);"),
    ("Fixpipe takes whole fractals' worth of columns, and sizes in range",
     CUBE + "Fixpipe(gm, c, FixpipeParamsV220(9, 16, 16, 16, false));"),
]  # fmt: skip
# It stores what was fresh in a temporary, in a queue's buffer that has been used before, and in a copy's padding.
SOUND = f"""{VECTOR}
    if (GetBlockIdx() != 0) return;
    store(gm);
    for (int n = 0; n < 3; ++n) {{
        auto y = out.AllocTensor<float>();
        if (n < 2) Duplicate(y, 1, 8);
        out.EnQue(y);
        y = out.DeQue<float>();
        if (n == 2) DataCopyPad(gm[1], y, DataCopyExtParams(1, 4, 0, 0, 0));
        out.FreeTensor(y);
    }}
    DataCopyPad(b, gm[8], DataCopyExtParams(1, 4, 0, 0, 0), DataCopyPadExtParams<float>());
    PipeBarrier<PIPE_ALL>();
    DataCopyPad(gm[2], b, DataCopyExtParams(1, 8, 0, 0, 0));
"""


@pytest.fixture(scope="module")
def launch(machine, tmp_path_factory):
    bodies = [SOUND, *(case[1] for case in BROKEN)]
    text = '#include "kernel_operator.h"\nusing namespace AscendC;\n'
    text += "".join(f"static void kernel{n}(GlobalTensor<float> gm) {{{body}}}\n" for n, body in enumerate(bodies))
    text += f"""
        extern "C" const char* launch(int number, int blocks, float* array) {{
            void (*kernels[])(GlobalTensor<float>) = {{{", ".join(f"kernel{n}" for n in range(len(bodies)))}}};
            GlobalTensor<float> gm;
            gm.SetGlobalBuffer(static_cast<float*>(simulator::allocate_global(1024)));
            __builtin_memcpy(gm.address, array, 1024);
            simulator::launch(blocks, [&] {{ kernels[number](gm); }});
            __builtin_memcpy(array, gm.address, 1024);
            return simulator::fault();
        }}"""
    path = tmp_path_factory.mktemp("rules") / "rules.so"
    function = ctypes.CDLL(compile_cpp(text, path, "-shared", "-Wl,-Bsymbolic", "-Wno-unused", machine)).launch
    function.restype = ctypes.c_char_p

    def run(body, blocks=2):
        array = (ctypes.c_float * 256)()
        fault = function(bodies.index(body), blocks, array)
        return fault and fault.decode(), list(array)

    return run


@pytest.mark.parametrize("case", BROKEN, ids=lambda case: case[0])
def test_a_broken_rule_is_caught(launch, case):
    rule, *kernel = case
    assert launch(*kernel)[0] == rule


def test_every_rule_has_a_case():
    source = "".join(path.read_text() for path in FOLDER.glob("*.cpp"))
    assert {text for text in re.findall(r'"(.*?)"', source) if " " in text} == {case[0] for case in BROKEN}


def test_fresh_memory_holds_nan(launch):
    fault, memory = launch(SOUND)
    assert fault is None
    assert [str(value) for value in memory[:5]] == ["nan", "nan", "0.0", "nan", "0.0"]
