/* The calls of a vector core. */
#include <algorithm>
#include <cmath>
#include <cstring>

#include "machine.h"

namespace simulator {
namespace {

constexpr int64_t REPEAT = 64;
constexpr int64_t BYTES_BESIDE_SELECT = 184 << 10;

void start_vector_call(int64_t count) {
    start_call(Pipe::V, true);
    require(count >= 1, "a count must be positive");
}

template <class T = float>
T* elements(Local tensor, int64_t count, Access access) {
    return reinterpret_cast<T*>(touch(tensor, Memory::unified, 0, count * bytes_of(tensor.type), access));
}

bool overlap(Local a, int64_t a_count, Local b, int64_t b_count) {
    return a.slot == b.slot && a.offset < b.offset + b_count * bytes_of(b.type) &&
           b.offset < a.offset + a_count * bytes_of(a.type);
}

template <class T = float>
const T* operand(Local x, Local result, int64_t count) {
    const bool coincide = x.offset == result.offset && bytes_of(x.type) == bytes_of(result.type);
    require(coincide || !overlap(x, count, result, count), "operands may coincide, but not partly overlap");
    return elements<T>(x, count, Access::read);
}

float apply(Op op, float a, float b) {
    switch (op) {
        case Op::add: return a + b;
        case Op::sub: return a - b;
        case Op::mul: return a * b;
        case Op::div: return a / b;
        case Op::min: return a < b || a != a ? a : b;
        case Op::max: return a > b || a != a ? a : b;
        case Op::abs: return std::fabs(a);
        case Op::sqrt: return std::sqrt(a);
        case Op::exp: return std::exp(a);
        case Op::ln: return std::log(a);
    }
    return NAN;
}

float tree(Op op, const float* terms, int64_t count) {
    if (count == 1) return terms[0];
    return apply(op, tree(op, terms, count / 2), tree(op, terms + count / 2, count - count / 2));
}

void check_copy(Local tensor, Rows rows) {
    require(!tensor.slot || tensor.slot->position != Position::VECCALC, "DataCopyPad cannot reach VECCALC");
    require(rows.count <= 4095, "DataCopyPad takes at most 4095 rows");
    require(rows.bytes % bytes_of(tensor.type) == 0, "DataCopyPad takes whole elements");
}

}  // namespace

/* Each row takes whole blocks locally, and what pads it is junk. */
void copy_in(Local target, Global source, Rows rows) {
    start_call(Pipe::MTE2, true);
    check_copy(target, rows);
    const int64_t padded = ceil_div(rows.bytes, BLOCK) * BLOCK;
    for (int64_t row = 0; row < rows.count; ++row) {
        uint8_t* to = touch(target, Memory::unified, row * (padded + rows.target_gap * BLOCK), padded, Access::write);
        std::memset(to, 0xFF, padded);
        std::memcpy(to, touch(source, row * (rows.bytes + rows.source_gap), rows.bytes, Access::read), rows.bytes);
    }
}

void copy_out(Global target, Local source, Rows rows) {
    start_call(Pipe::MTE3, true);
    check_copy(source, rows);
    const int64_t padded = ceil_div(rows.bytes, BLOCK) * BLOCK;
    for (int64_t row = 0; row < rows.count; ++row) {
        uint8_t* from = touch(source, Memory::unified, row * (padded + rows.source_gap * BLOCK), padded, Access::read);
        std::memcpy(touch(target, row * (rows.bytes + rows.target_gap), rows.bytes, Access::write), from, rows.bytes);
    }
}

void unary(Op op, Local result, Local x, int64_t count) { with_scalar(op, result, x, 0, count); }

void with_scalar(Op op, Local result, Local x, float scalar, int64_t count) {
    start_vector_call(count);
    const float* from = operand(x, result, count);
    float* to = elements(result, count, Access::write);
    for (int64_t n = 0; n < count; ++n) to[n] = apply(op, from[n], scalar);
}

void binary(Op op, Local result, Local a, Local b, int64_t count) {
    start_vector_call(count);
    const float *first = operand(a, result, count), *second = operand(b, result, count);
    float* to = elements(result, count, Access::write);
    for (int64_t n = 0; n < count; ++n) to[n] = apply(op, first[n], second[n]);
}

void ramp(Local result, float first, float step, int64_t count) {
    start_vector_call(count);
    float* to = elements(result, count, Access::write);
    for (int64_t n = 0; n < count; ++n) to[n] = step == 0 ? first : first + n * step;
}

void cast(Local result, Local x, Rounding rounding, int64_t count) {
    start_vector_call(count);
    const bool widens = x.type == Type::f16 && result.type == Type::f32;
    const bool narrows = x.type == Type::f32 && result.type == Type::f16;
    const bool rounds = x.type == Type::f32 && (result.type == Type::f32 || result.type == Type::i32);
    const bool has_mode = rounding != Rounding::CAST_NONE;
    require((widens && !has_mode) || (narrows && rounding == Rounding::CAST_RINT) || (rounds && has_mode),
            "Cast needs a rounding mode that its types have");
    const uint8_t* from = operand<uint8_t>(x, result, count);
    uint8_t* to = elements<uint8_t>(result, count, Access::write);
    for (int64_t n = 0; n < count; ++n) {
        float value = load(from, x.type, n);
        if (rounds && rounding == Rounding::CAST_RINT) value = std::rint(value);
        if (rounds && rounding == Rounding::CAST_FLOOR) value = std::floor(value);
        if (rounds && rounding == Rounding::CAST_TRUNC) value = std::trunc(value);
        if (result.type == Type::f16) reinterpret_cast<_Float16*>(to)[n] = value;
        if (result.type == Type::f32) reinterpret_cast<float*>(to)[n] = value;
        if (result.type == Type::i32)
            reinterpret_cast<int32_t*>(to)[n] = std::fabs(value) < 0x1p31f ? value : INT32_MIN;
    }
}

void compare(Local mask, Local a, Local b, Comparison comparison, int64_t count) {
    start_vector_call(count);
    require(count % REPEAT == 0, "Compare takes whole repeats");
    const float *x = elements(a, count, Access::read), *y = elements(b, count, Access::read);
    uint8_t* bits = elements<uint8_t>(mask, count / 8, Access::write);
    std::memset(bits, 0, count / 8);
    for (int64_t n = 0; n < count; ++n) {
        const bool outcomes[] = {x[n] < y[n], x[n] <= y[n], x[n] == y[n], x[n] != y[n]};
        bits[n / 8] |= outcomes[static_cast<int>(comparison)] << n % 8;
    }
}

void select(Local result, Local mask, Local yes, Local no, int64_t count) {
    start_vector_call(count);
    require(core().banks[static_cast<int>(Memory::unified)].used <= BYTES_BESIDE_SELECT,
            "Select needs 8 KiB left free");
    const uint8_t* bits = elements<uint8_t>(mask, ceil_div(count, 8), Access::read);
    const float *first = operand(yes, result, count), *second = operand(no, result, count);
    float* to = elements(result, count, Access::write);
    for (int64_t n = 0; n < count; ++n) to[n] = bits[n / 8] >> n % 8 & 1 ? first[n] : second[n];
}

void gather(Local result, Local source, Local offsets, int64_t base, int64_t count) {
    start_vector_call(count);
    require(result.slot != source.slot, "Gather cannot work in place");
    const uint32_t* places = elements<uint32_t>(offsets, count, Access::read);
    float* to = elements(result, count, Access::write);
    for (int64_t n = 0; n < count; ++n) {
        require((base + places[n]) % sizeof(float) == 0, "Gather takes offsets of whole elements");
        to[n] = load(touch(source, Memory::unified, base + places[n], sizeof(float), Access::read), Type::f32, 0);
    }
}

void reduce(Op op, Local result, Local x, Local work, int64_t count) {
    start_vector_call(count);
    const int64_t room = ceil_div(2 * ceil_div(count, REPEAT), 8) * 8; /* A value and a position for each repeat. */
    require(!overlap(work, room, x, count), "a reduction's work buffer must lie apart from its terms");
    /* A repeat is folded as a tree, and the repeats one after another. */
    const float* terms = elements(x, count, Access::read);
    float total = tree(op, terms, std::min(count, REPEAT));
    for (int64_t n = REPEAT; n < count; n += REPEAT) {
        total = apply(op, total, tree(op, terms + n, std::min(count - n, REPEAT)));
    }
    std::memset(elements(work, room, Access::write), 0xFF, room * sizeof(float));
    std::memcpy(touch(result, Memory::unified, 0, sizeof total, Access::write, sizeof total), &total, sizeof total);
}

float read_scalar(Local x) {
    start_call(Pipe::S, true);
    return load(touch(x, Memory::unified, 0, sizeof(float), Access::read, sizeof(float)), x.type, 0);
}

/* Such writes land in order. */
void write_scalar(Local x, int32_t value) {
    start_call(Pipe::STORE, true);
    std::memcpy(touch(x, Memory::unified, 0, sizeof value, Access::write, sizeof value), &value, sizeof value);
    barrier(Pipe::STORE);
}

}  // namespace simulator
