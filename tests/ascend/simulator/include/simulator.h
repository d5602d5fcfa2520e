/* The simulated chip, as the headers that stand in for the toolkit's see it. It includes little, to compile quickly. */
#pragma once

#include <cstddef>
#include <cstdint>

namespace simulator {

enum class Type { f32, f16, i32, u32, u8 };
/* STORE is where the scalar unit's writes wait to land. */
enum class Pipe { S, STORE, V, M, MTE1, MTE2, MTE3, FIX, ALL };
enum class Position { VECIN, VECOUT, VECCALC, A1, B1, A2, B2, CO1 };
enum class KernelType { vector, vector_with_barriers, mixed };
enum class Op { add, sub, mul, div, min, max, abs, sqrt, exp, ln };
enum class Rounding { CAST_NONE, CAST_RINT, CAST_FLOOR, CAST_TRUNC };
enum class Comparison { LT, LE, EQ, NE };

constexpr size_t SYSTEM_WORKSPACE_BYTES = 4096;

struct Slot;
struct Queue;

struct Local {
    Slot* slot = nullptr;
    int64_t offset = 0; /* In bytes. */
    Type type = Type::u8;
};

struct Global {
    uint8_t* address = nullptr;
    Type type = Type::u8;
};

/* The fields are as narrow as the toolkit's, so that a value that does not fit goes wrong here too. */
struct Rows {
    Rows(uint16_t count, uint32_t bytes, uint32_t source_gap, uint32_t target_gap, uint32_t)
        : count(count), bytes(bytes), source_gap(source_gap), target_gap(target_gap) {}
    int64_t count, bytes, source_gap, target_gap;
};

struct Matrix {
    Matrix(uint16_t matrices, uint16_t rows, uint16_t columns, uint16_t, uint16_t stride, uint16_t strip_step,
           uint16_t row_step, uint16_t)
        : matrices(matrices),
          rows(rows),
          columns(columns),
          stride(stride),
          strip_step(strip_step),
          row_step(row_step) {}
    int64_t matrices, rows, columns, stride, strip_step, row_step;
};

struct Fractals {
    Fractals(uint16_t first, uint8_t count, uint16_t stride, uint8_t, uint16_t gap, bool transposes, uint8_t)
        : first(first), count(count), stride(stride), gap(gap), transposes(transposes) {}
    int64_t first, count, stride, gap;
    bool transposes;
};

struct Product {
    Product(uint16_t m, uint16_t n, uint16_t k, uint8_t, bool, bool starts) : m(m), n(n), k(k), starts(starts) {}
    int64_t m, n, k;
    bool starts;
};

struct Result {
    Result(uint16_t columns, uint16_t rows, uint16_t strip_rows, uint32_t stride, bool)
        : columns(columns), rows(rows), strip_rows(strip_rows), stride(stride) {}
    int64_t columns, rows, strip_rows, stride;
};

/* cores.cpp */
void launch(int64_t blocks, void (*kernel)(void*), void* arguments);
const char* fault(); /* The rule that the last launch broke, or null. */
extern int64_t cube_cores;
void declare(KernelType type);
bool is_vector_core();
int64_t block_index();
int64_t block_count();
void meet(bool only_vector_cores);
void barrier(Pipe pipe);
void set_flag(Pipe from);
void wait_flag(Pipe to);

template <class Kernel>
void launch(int64_t blocks, Kernel kernel) {
    launch(blocks, [](void* own) { (*static_cast<Kernel*>(own))(); }, &kernel);
}

/* memory.cpp */
void* allocate_global(size_t bytes);
void free_global(void* memory);

/* queues.cpp */
void open_pipe();
void close_pipe();
Queue* new_queue(Position position, int depth, int copies, int64_t bytes);
Slot* temporary(Queue* queue);
Slot* allocate(Queue* queue);
void enqueue(Queue* queue, Slot* slot);
Slot* dequeue(Queue* queue);
void release(Queue* queue, Slot* slot);

/* vector.cpp */
void copy_in(Local target, Global source, Rows rows);
void copy_out(Global target, Local source, Rows rows);
void unary(Op op, Local result, Local x, int64_t count);
void binary(Op op, Local result, Local a, Local b, int64_t count);
void with_scalar(Op op, Local result, Local x, float scalar, int64_t count);
void ramp(Local result, float first, float step, int64_t count);
void cast(Local result, Local x, Rounding rounding, int64_t count);
void compare(Local mask, Local a, Local b, Comparison comparison, int64_t count);
void select(Local result, Local mask, Local yes, Local no, int64_t count);
void gather(Local result, Local source, Local offsets, int64_t base, int64_t count);
void reduce(Op op, Local result, Local x, Local work, int64_t count);
float read_scalar(Local x);
void write_scalar(Local x, int32_t value);

/* cube.cpp */
void copy_matrix(Local target, Global source, Matrix matrix);
void load_fractals(Local target, Local source, Fractals fractals);
void multiply(Local result, Local left, Local right, Product product);
void copy_result(Global target, Local source, Result result);

}  // namespace simulator
