/* The part of Ascend C that tensorkiln emits, over the simulator. */
#pragma once

#include "simulator.h"

#define __global__
#define __aicore__
#define __gm__
#define __schedmode__(mode)
#define GM_ADDR uint8_t*
#define ASCEND_IS_AIV (simulator::is_vector_core())
#define ASCEND_IS_AIC (!simulator::is_vector_core())
#define KERNEL_TASK_TYPE_DEFAULT(type) simulator::declare(type)
#define REGISTER_TILING_DEFAULT(Record) using RegisteredTiling = Record
#define GET_TILING_DATA(name, address) const RegisteredTiling name = *reinterpret_cast<RegisteredTiling*>(address)

struct half {
    uint16_t bits;
};

/* Among the names that the toolkit takes for the records of its own operators. */
struct RmsNormTiling {};

constexpr auto KERNEL_TYPE_AIV_ONLY = simulator::KernelType::vector;
constexpr auto KERNEL_TYPE_MIX_AIV_1_0 = simulator::KernelType::vector_with_barriers;
constexpr auto KERNEL_TYPE_MIX_AIC_1_2 = simulator::KernelType::mixed;
constexpr auto PIPE_V = simulator::Pipe::V;
constexpr auto PIPE_M = simulator::Pipe::M;
constexpr auto PIPE_ALL = simulator::Pipe::ALL;

namespace AscendC {

using TPosition = simulator::Position;
using RoundMode = simulator::Rounding;
using CMPMODE = simulator::Comparison;
using DataCopyExtParams = simulator::Rows;
using Nd2NzParams = simulator::Matrix;
using LoadData2DParams = simulator::Fractals;
using MmadParams = simulator::Product;
using FixpipeParamsV220 = simulator::Result;
enum class SELMODE { VSEL_TENSOR_TENSOR_MODE };
enum class HardEvent { V_S, S_V };

template <class T>
struct DataCopyPadExtParams {};

constexpr simulator::Type type_of(float*) { return simulator::Type::f32; }
constexpr simulator::Type type_of(half*) { return simulator::Type::f16; }
constexpr simulator::Type type_of(int32_t*) { return simulator::Type::i32; }
constexpr simulator::Type type_of(uint32_t*) { return simulator::Type::u32; }
constexpr simulator::Type type_of(uint8_t*) { return simulator::Type::u8; }

template <class T>
struct LocalTensor : simulator::Local {
    explicit LocalTensor(simulator::Slot* slot = nullptr, int64_t offset = 0)
        : Local{slot, offset, type_of(static_cast<T*>(nullptr))} {}
    LocalTensor operator[](uint32_t start) const { return LocalTensor(slot, offset + start * sizeof(T)); }
    T GetValue(uint32_t position) const { return simulator::read_scalar((*this)[position]); }
    void SetValue(uint32_t position, T value) const { simulator::write_scalar((*this)[position], value); }
    template <class Other>
    LocalTensor<Other> ReinterpretCast() const {
        return LocalTensor<Other>(slot, offset);
    }
};

template <class T>
struct GlobalTensor : simulator::Global {
    void SetGlobalBuffer(T* start) {
        address = reinterpret_cast<uint8_t*>(start);
        type = type_of(start);
    }
    GlobalTensor operator[](uint64_t start) const { return {{address + start * sizeof(T), type}}; }
};

template <TPosition position, int depth>
struct TQue {
    simulator::Queue* queue = nullptr;
    template <class T>
    LocalTensor<T> AllocTensor() {
        return LocalTensor<T>(simulator::allocate(queue));
    }
    template <class T>
    LocalTensor<T> DeQue() {
        return LocalTensor<T>(simulator::dequeue(queue));
    }
    void EnQue(const simulator::Local& tensor) { simulator::enqueue(queue, tensor.slot); }
    void FreeTensor(simulator::Local& tensor) { simulator::release(queue, tensor.slot); }
};

template <TPosition position>
struct TBuf {
    simulator::Queue* queue = nullptr;
    template <class T>
    LocalTensor<T> Get() {
        return LocalTensor<T>(simulator::temporary(queue));
    }
};

struct TPipe {
    TPipe() { Init(); }
    ~TPipe() noexcept(false) { Destroy(); }
    void Init() { simulator::open_pipe(); }
    void Destroy() { simulator::close_pipe(); }
    int FetchEventID(HardEvent) { return 0; }
    template <TPosition position, int depth>
    void InitBuffer(TQue<position, depth>& queue, uint8_t copies, uint32_t bytes) {
        queue.queue = simulator::new_queue(position, depth, copies, bytes);
    }
    template <TPosition position>
    void InitBuffer(TBuf<position>& buffer, uint32_t bytes) {
        buffer.queue = simulator::new_queue(position, 0, 1, bytes);
    }
};

inline int64_t GetBlockIdx() { return simulator::block_index(); }
inline int64_t GetBlockNum() { return simulator::block_count(); }
inline GM_ADDR GetUserWorkspace(GM_ADDR workspace) { return workspace + simulator::SYSTEM_WORKSPACE_BYTES; }

template <simulator::Pipe pipe>
void PipeBarrier() {
    simulator::barrier(pipe);
}
template <bool only_vector_cores>
void SyncAll() {
    simulator::meet(only_vector_cores);
}
template <HardEvent event>
void SetFlag(int) {
    simulator::set_flag(event == HardEvent::V_S ? simulator::Pipe::V : simulator::Pipe::STORE);
}
template <HardEvent event>
void WaitFlag(int) {
    simulator::wait_flag(event == HardEvent::V_S ? simulator::Pipe::S : simulator::Pipe::V);
}

using Floats = const LocalTensor<float>&;
using Mask = const LocalTensor<uint8_t>&;

#define UNARY(Name, op) \
    inline void Name(Floats y, Floats x, int32_t count) { simulator::unary(simulator::Op::op, y, x, count); }
#define BINARY(Name, op)                                            \
    inline void Name(Floats y, Floats a, Floats b, int32_t count) { \
        simulator::binary(simulator::Op::op, y, a, b, count);       \
    }
#define WITH_SCALAR(Name, op)                                      \
    inline void Name(Floats y, Floats x, float s, int32_t count) { \
        simulator::with_scalar(simulator::Op::op, y, x, s, count); \
    }
#define REDUCTION(Name, op)                                            \
    inline void Name(Floats y, Floats x, Floats work, int32_t count) { \
        simulator::reduce(simulator::Op::op, y, x, work, count);       \
    }

UNARY(Abs, abs)
UNARY(Sqrt, sqrt)
UNARY(Exp, exp)
UNARY(Ln, ln)
BINARY(Add, add)
BINARY(Sub, sub)
BINARY(Mul, mul)
BINARY(Div, div)
BINARY(Min, min)
BINARY(Max, max)
WITH_SCALAR(Adds, add)
WITH_SCALAR(Muls, mul)
WITH_SCALAR(Mins, min)
WITH_SCALAR(Maxs, max)
REDUCTION(ReduceSum, add)
REDUCTION(ReduceMin, min)
REDUCTION(ReduceMax, max)

inline void Duplicate(Floats y, float value, int32_t count) { simulator::ramp(y, value, 0, count); }
inline void CreateVecIndex(Floats y, float first, uint32_t count) { simulator::ramp(y, first, 1, count); }
inline void Cast(const simulator::Local& y, const simulator::Local& x, RoundMode mode, uint32_t count) {
    simulator::cast(y, x, mode, count);
}
inline void Compare(Mask mask, Floats a, Floats b, CMPMODE mode, uint32_t count) {
    simulator::compare(mask, a, b, mode, count);
}
inline void Select(Floats y, Mask mask, Floats yes, Floats no, SELMODE, uint32_t count) {
    simulator::select(y, mask, yes, no, count);
}
inline void Gather(Floats y, Floats x, const LocalTensor<uint32_t>& offsets, uint32_t base, uint32_t count) {
    simulator::gather(y, x, offsets, base, count);
}

template <class T>
void DataCopyPad(const LocalTensor<T>& to, const GlobalTensor<T>& from, DataCopyExtParams rows,
                 DataCopyPadExtParams<T>) {
    simulator::copy_in(to, from, rows);
}
template <class T>
void DataCopyPad(const GlobalTensor<T>& to, const LocalTensor<T>& from, DataCopyExtParams rows) {
    simulator::copy_out(to, from, rows);
}
template <class T>
void DataCopy(const LocalTensor<T>& to, const GlobalTensor<T>& from, Nd2NzParams matrix) {
    simulator::copy_matrix(to, from, matrix);
}
template <class T>
void LoadData(const LocalTensor<T>& to, const LocalTensor<T>& from, LoadData2DParams fractals) {
    simulator::load_fractals(to, from, fractals);
}
template <class T>
void Mmad(Floats result, const LocalTensor<T>& left, const LocalTensor<T>& right, MmadParams product) {
    simulator::multiply(result, left, right, product);
}
inline void Fixpipe(const GlobalTensor<float>& to, Floats from, FixpipeParamsV220 result) {
    simulator::copy_result(to, from, result);
}

}  // namespace AscendC
